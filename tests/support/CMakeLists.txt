add_library(test_support STATIC buffer.cpp endpoint.cpp main.cpp objects.cpp peer.cpp process.cpp)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_support PUBLIC ibverbs GTest::gtest Threads::Threads)
target_compile_options(test_support PRIVATE -O0)

# hostverbs_test(NAME SOURCES...) builds a test program and registers each of its tests twice: as it
# is, and as TEST.copy with HOSTVERBS_MEMORY=copy. Each gets a process to itself, since the
# library reads its settings once and treats a process without threads specially.
function(hostverbs_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_support)
  # Optimising GoogleTest's macros costs far more time than it saves.
  target_compile_options(${name} PRIVATE -O0)
  set(common DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
             PROPERTIES TIMEOUT 120 LABELS ${name})
  gtest_discover_tests(${name} ${common} ENVIRONMENT HOSTVERBS_MEMORY=map)
  gtest_discover_tests(${name} TEST_SUFFIX .copy ${common} ENVIRONMENT HOSTVERBS_MEMORY=copy)
endfunction()

# wire_tests_of(NAME FILTER [PREFIX]) registers a program's tests once more, as TEST.wire.
function(wire_tests_of name filter)
  gtest_discover_tests(${name} TEST_PREFIX "${ARGN}" TEST_SUFFIX .wire TEST_FILTER ${filter}
    DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES TIMEOUT 120 LABELS on_the_wire ENVIRONMENT HOSTVERBS_WIRE=1)
endfunction()
