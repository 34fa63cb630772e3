# Several devices, GID tables, and ports that follow their interface. Each test sets its own
# variables, so each runs once, in a process of its own.
add_executable(devices_tests cm_test.cpp interface_test.cpp profile_test.cpp separation_test.cpp)
target_link_libraries(devices_tests PRIVATE test_support_cm)
target_compile_options(devices_tests PRIVATE -O0)
gtest_discover_tests(devices_tests TEST_PREFIX devices. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     NO_PRETTY_VALUES PROPERTIES TIMEOUT 120 LABELS devices)

shell_suites(devices command)
