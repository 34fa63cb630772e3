# The layers below the device, each against a simple model.
find_package(rapidcheck REQUIRED)

add_executable(unit_tests memory_test.cpp queue_test.cpp)
target_link_libraries(unit_tests PRIVATE hv_queue hv_memory hv_os rapidcheck GTest::gtest_main)
# Optimising the frameworks' templates costs far more time than it saves.
target_compile_options(unit_tests PRIVATE -O0)
gtest_discover_tests(unit_tests TEST_PREFIX unit. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     PROPERTIES TIMEOUT 120 LABELS unit)
