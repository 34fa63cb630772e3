# The tests of registered memory. They also run with the library behind libc, where the loader binds
# no call to its wrappers.
add_library(memory_test_objects OBJECT
  changed_pages_test.cpp
  memory_events_test.cpp
  proc.cpp
  registration_test.cpp)
target_link_libraries(memory_test_objects PRIVATE test_support)
target_compile_options(memory_test_objects PRIVATE -O0)
add_library(test_plugin MODULE plugin.c)
add_dependencies(memory_test_objects test_plugin)
target_compile_definitions(memory_test_objects PRIVATE TEST_PLUGIN="$<TARGET_FILE:test_plugin>")

hostverbs_test(memory_tests $<TARGET_OBJECTS:memory_test_objects>)
wire_tests_of(memory_tests *)
label_tests(slow [[^(WhileInARegion|UnpolledPayload).*\.copy$]] EXCEPT "File|Shared|Segment")
# The wire has one path, whichever thread of the target takes a packet.
label_tests(extra [[^WhileInARegion.*Polling\.wire$]])

# A sanitizer's interceptors pass their calls straight on to libc then.
if(HOSTVERBS_SANITIZE)
  return()
endif()

set(behind_libc DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                PROPERTIES TIMEOUT 120 LABELS memory_tests)

# The module's GOT is bound and read-only.
add_library(memory_test_module MODULE $<TARGET_OBJECTS:memory_test_objects>)
target_link_libraries(memory_test_module PRIVATE test_support)
target_link_options(memory_test_module PRIVATE LINKER:-z,now,-z,relro,--undefined=main)
add_executable(dlopened_memory_tests dlopen_main.cpp)
target_compile_definitions(dlopened_memory_tests PRIVATE
  TEST_MODULE="$<TARGET_FILE:memory_test_module>")
add_dependencies(dlopened_memory_tests memory_test_module)
gtest_discover_tests(dlopened_memory_tests TEST_SUFFIX .dlopen ${behind_libc})
# How the library hears of a change of pages does not depend on the kind of request.
label_tests(slow [[^WhileInARegion.*\.dlopen$]] EXCEPT [[/(Written|ReceivedPolling)\.]])

# The program's GOT is bound lazily.
target_link_options(memory_tests PRIVATE LINKER:-z,lazy)
gtest_discover_tests(memory_tests TEST_SUFFIX .lazy TEST_FILTER */Written:*/24 ${behind_libc}
                     ENVIRONMENT LD_PRELOAD=libc.so.6)
