# The layers below the device, each against a simple model; and the cores of the CM and the wire.
find_package(rapidcheck REQUIRED)

add_executable(unit_tests cm_test.cpp memory_test.cpp queue_test.cpp roce_load_test.cpp
                          roce_test.cpp ../fuzz/targets.cpp)
target_include_directories(unit_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(unit_tests PRIVATE
  HOSTVERBS_CAPTURES="${PROJECT_SOURCE_DIR}/tests/data/captures")
target_link_libraries(unit_tests PRIVATE hv_cm hv_transport rapidcheck GTest::gtest_main)
# Optimising the frameworks' templates costs far more time than it saves.
target_compile_options(unit_tests PRIVATE -O0)
gtest_discover_tests(unit_tests TEST_PREFIX unit. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     PROPERTIES TIMEOUT 120 LABELS unit)
