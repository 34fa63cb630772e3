# The device in a process that closes its descriptors, changes its namespaces, root or user, or runs
# on an older kernel.
add_executable(process_tests descriptors_test.cpp surroundings_test.cpp users_test.cpp)
target_link_libraries(process_tests PRIVATE test_support_cm promise_support)
target_compile_options(process_tests PRIVATE -O0)
string(REPLACE "," + sanitizers "${HOSTVERBS_SANITIZE}")
target_compile_definitions(process_tests PRIVATE HOSTVERBS_SANITIZED=$<BOOL:${sanitizers}>)
gtest_discover_tests(process_tests TEST_PREFIX process. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     NO_PRETTY_VALUES PROPERTIES TIMEOUT 120 LABELS process_tests)
wire_tests_of(process_tests Descriptors.*:Probes/*:In/* process.)
add_test(NAME process.Descriptors.WithTheChecker
         COMMAND hostverbs run --address 127.0.0.1 --check --
                 $<TARGET_FILE:process_tests> --gtest_filter=Descriptors.ARefusedCall*)
set_tests_properties(process.Descriptors.WithTheChecker PROPERTIES TIMEOUT 120 LABELS process_tests
  PASS_REGULAR_EXPRESSION "hostverbs: (1 error, 0 notes|0 errors, 1 note)" FAIL_REGULAR_EXPRESSION FAILED)

add_executable(as_linux as_linux.cpp)
target_include_directories(as_linux PRIVATE ..)

# A sanitizer has threads of its own.
if(NOT HOSTVERBS_SANITIZE)
  add_executable(last_thread last_thread.c)
  target_link_libraries(last_thread PRIVATE ibverbs Threads::Threads)
  foreach(order early late)
    add_test(NAME process.LastThread.${order} COMMAND last_thread ${order})
    set_tests_properties(process.LastThread.${order} PROPERTIES TIMEOUT 60 LABELS process_tests
      ENVIRONMENT HOSTVERBS_ADDRESS=127.0.0.1 PASS_REGULAR_EXPRESSION "^It has ended in time\n$")
  endforeach()
endif()
