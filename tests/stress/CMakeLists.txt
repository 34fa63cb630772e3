hostverbs_test(stress_tests stress_test.cpp traffic.cpp worker.cpp ../promises/proc.cpp)
wire_tests_of(stress_tests *)
label_tests(slow [[\.copy$]])
