# `hostverbs link`. Each test takes addresses of its own, and runs as nobody if root starts it.
add_executable(link_tests link_test.cpp)
target_link_libraries(link_tests PRIVATE test_support_cm)
target_compile_options(link_tests PRIVATE -O0)
target_compile_definitions(link_tests PRIVATE HOSTVERBS_COMMAND="$<TARGET_FILE:hostverbs>")
add_dependencies(link_tests hostverbs)
gtest_discover_tests(link_tests TEST_PREFIX link. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     NO_PRETTY_VALUES PROPERTIES TIMEOUT 120 LABELS link)
# The CM gives up after 69 s, as Linux's does.
label_tests(slow AConnectionFailsIfTheCutOutlastsItsRetries)

shell_suites(link command clients)
label_tests(extra _on_the_wire$)
