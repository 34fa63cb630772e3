add_executable(sysfs_tests calls_test.cpp)
target_link_libraries(sysfs_tests PRIVATE test_support)
target_compile_options(sysfs_tests PRIVATE -O0 -fno-lto)
gtest_discover_tests(sysfs_tests TEST_PREFIX sysfs. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     PROPERTIES TIMEOUT 120 LABELS sysfs)
gtest_discover_tests(sysfs_tests TEST_PREFIX sysfs. TEST_SUFFIX .wire TEST_FILTER Counters.*
                     DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     PROPERTIES TIMEOUT 120 LABELS sysfs ENVIRONMENT HOSTVERBS_WIRE=1)

shell_suites(sysfs tools)
