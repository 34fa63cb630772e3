# The layers below the device, each against a simple model; and the cores of the CM and the wire.
find_package(rapidcheck REQUIRED)

include_directories(${PROJECT_SOURCE_DIR}/tests)
add_compile_definitions(HOSTVERBS_CAPTURES="${PROJECT_SOURCE_DIR}/tests/data/captures")
link_libraries(hv_cm hv_transport rapidcheck GTest::gtest_main)
# Optimising the frameworks' templates costs far more time than it saves.
add_compile_options(-O0)

add_executable(unit_tests cm_test.cpp memory_test.cpp queue_test.cpp roce_load_test.cpp
                          roce_test.cpp)
gtest_discover_tests(unit_tests TEST_PREFIX unit. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     PROPERTIES TIMEOUT 120 LABELS unit)

add_executable(fuzz_test fuzz_test.cpp ../fuzz/targets.cpp)
add_test(NAME unit.Fuzzing COMMAND fuzz_test)
set_tests_properties(unit.Fuzzing PROPERTIES TIMEOUT 120 LABELS unit)
# It is the sanitizers that find something here, and its link would optimize the whole device again.
if(HOSTVERBS_LTO)
  only_for_slow_tests(fuzz_test)
  label_tests(slow ^unit.Fuzzing)
endif()
