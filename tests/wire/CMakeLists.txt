# What only the wire has. Each test takes loopback addresses of its own.
add_executable(wire_tests load_test.cpp packets_test.cpp ports_test.cpp steering_test.cpp)
target_link_libraries(wire_tests PRIVATE test_support hv_transport)
target_compile_options(wire_tests PRIVATE -O0)
string(REPLACE "," + sanitizers "${HOSTVERBS_SANITIZE}")
target_compile_definitions(wire_tests PRIVATE HOSTVERBS_SANITIZED=$<BOOL:${sanitizers}>)
gtest_discover_tests(wire_tests TEST_PREFIX wire. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     NO_PRETTY_VALUES
                     PROPERTIES TIMEOUT 120 LABELS wire_tests ENVIRONMENT HOSTVERBS_WIRE=1)
