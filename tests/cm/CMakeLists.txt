add_library(test_support_cm STATIC ../support/cm.cpp)
target_link_libraries(test_support_cm PUBLIC test_support rdmacm)
target_compile_options(test_support_cm PRIVATE -O0)

# Not a hostverbs_test: how memory is reached makes no difference to these, so each runs once.
add_executable(cm_tests connection_test.cpp id_test.cpp network_test.cpp survival_test.cpp)
target_link_libraries(cm_tests PRIVATE test_support_cm)
target_compile_options(cm_tests PRIVATE -O0)
string(REPLACE "," + sanitizers "${HOSTVERBS_SANITIZE}")
target_compile_definitions(cm_tests PRIVATE HOSTVERBS_SANITIZED=$<BOOL:${sanitizers}>)
gtest_discover_tests(cm_tests TEST_PREFIX cm. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     PROPERTIES TIMEOUT 120 LABELS cm_tests)
# The others are about a killed peer, or about what only the local link does.
wire_tests_of(cm_tests -Killed*:Multicast.* cm.)
label_tests(slow Scale.DescriptorsAndMemoryStayFlatOverManyCycles)
label_tests(extra [[^cm.Scale.OneServer.*\.wire$]])

find_library(SYSTEM_RDMACM librdmacm.so.1 REQUIRED)
add_test(NAME cm.Symbols.MatchRdmaCore
         COMMAND ${CMAKE_COMMAND} -DNM=nm -DOURS=$<TARGET_FILE:rdmacm>
                 -DTHEIRS=${SYSTEM_RDMACM}
                 -P ${PROJECT_SOURCE_DIR}/tests/verbs/compare_symbols.cmake)
