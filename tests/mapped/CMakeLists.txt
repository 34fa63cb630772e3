# Mapped memory: exports and imports between real processes, and shareable allocation.
add_executable(export_tests exports_test.cpp shareable_test.cpp ../promises/proc.cpp
                            ../support/buffer.cpp ../support/main.cpp ../support/process.cpp)
target_include_directories(export_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(export_tests PRIVATE hv_mr GTest::gtest)
target_compile_options(export_tests PRIVATE -O0)
gtest_discover_tests(export_tests TEST_PREFIX unit. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     NO_PRETTY_VALUES PROPERTIES TIMEOUT 120 LABELS unit)
