hostverbs_test(promise_tests
  footprint_test.cpp
  interruption_test.cpp
  isolation_test.cpp
  ordering_test.cpp
  proc.cpp
  registration_test.cpp)
