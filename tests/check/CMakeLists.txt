add_executable(scenarios misuses.c scenarios.c workloads.c)
target_link_libraries(scenarios PRIVATE mistakes_pair Threads::Threads)
target_compile_options(scenarios PRIVATE -g -O0)

shell_suites(check rules reasons findings chaos faults profiles live)

add_executable(in_ci in_ci.cpp)
target_link_libraries(in_ci PRIVATE hostverbs::verbs GTest::gtest_main)
target_compile_options(in_ci PRIVATE -g -O0)
shell_suites(check ci)
