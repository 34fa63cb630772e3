# A test is in the default run (scripts/test, and CI) unless it has one of these labels:
#
#   slow    Only `scripts/test --all` runs it, and never under a sanitizer.
#   extra   Only `scripts/test --all` runs it, under the sanitizers too.
#
# Any other label names the test's program or folder, or `on_the_wire`, for `scripts/test -L`.
#
# scripts/test runs two tests for each CPU, since many tests mostly wait. A test whose
# processes spin therefore sets PROCESSORS to 4, which gives it two CPUs.

add_library(test_support STATIC buffer.cpp endpoint.cpp main.cpp objects.cpp peer.cpp process.cpp)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_support PUBLIC ibverbs GTest::gtest Threads::Threads)
target_compile_options(test_support PRIVATE -O0)

# A prefix for the COMMAND of a test that is no GoogleTest program. main.cpp does the same for those.
set(IN_OWN_NETWORK sh ${CMAKE_CURRENT_SOURCE_DIR}/own_network.sh PARENT_SCOPE)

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
  gtest_discover_tests(${name} TEST_SUFFIX .copy TEST_LIST ${name}_COPY_TESTS ${common}
                       ENVIRONMENT HOSTVERBS_MEMORY=copy)
endfunction()

# wire_tests_of(NAME FILTER [PREFIX]) registers a program's tests once more, as TEST.wire.
function(wire_tests_of name filter)
  gtest_discover_tests(${name} TEST_PREFIX "${ARGN}" TEST_SUFFIX .wire TEST_FILTER ${filter}
    TEST_LIST ${name}_WIRE_TESTS DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES TIMEOUT 120 LABELS ${name} LABELS on_the_wire ENVIRONMENT HOSTVERBS_WIRE=1)
endfunction()

# tests_without_rseq(NAME FILTER) registers a program's tests once more, as TEST.norseq, without
# restartable sequences, as under valgrind. Requesters then reach private memory through /proc.
function(tests_without_rseq name filter)
  gtest_discover_tests(${name} TEST_SUFFIX .norseq TEST_FILTER ${filter}
    TEST_LIST ${name}_NORSEQ_TESTS DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES TIMEOUT 120 LABELS ${name} ENVIRONMENT GLIBC_TUNABLES=glibc.pthread.rseq=0)
endfunction()

# label_tests(LABEL REGEX [EXCEPT REGEX]) adds a label to the tests whose names match, among those
# that this folder has registered so far.
function(label_tests label matching)
  cmake_parse_arguments(PARSE_ARGV 2 ARG "" EXCEPT "")
  if(NOT ARG_EXCEPT)
    set(ARG_EXCEPT "^$")
  endif()

  get_directory_property(tests TESTS)
  list(FILTER tests INCLUDE REGEX "${matching}")
  list(FILTER tests EXCLUDE REGEX "${ARG_EXCEPT}")
  set_property(TEST ${tests} APPEND PROPERTY LABELS ${label})

  # A GoogleTest program's tests have no names until ctest starts, so ctest labels them.
  get_directory_property(lists BUILDSYSTEM_TARGETS)
  list(TRANSFORM lists REPLACE ".+" "\\0_TESTS \\0_COPY_TESTS \\0_WIRE_TESTS \\0_NORSEQ_TESTS")
  list(JOIN lists " " lists)
  string(MD5 id "${ARGV}")
  set(script ${CMAKE_CURRENT_BINARY_DIR}/label-${id}.cmake)
  file(CONFIGURE OUTPUT ${script} @ONLY CONTENT [[
foreach(test IN LISTS @lists@)
  if(test MATCHES [=[@matching@]=] AND NOT test MATCHES [=[@ARG_EXCEPT@]=])
    set_tests_properties("${test}" PROPERTIES LABELS @label@)
  endif()
endforeach()
]])
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${script})
endfunction()

# only_for_slow_tests(TARGET...) leaves programs out of `default_tests`, which scripts/test builds.
function(only_for_slow_tests)
  set_property(GLOBAL APPEND PROPERTY HOSTVERBS_SLOW_TARGETS ${ARGN})
endfunction()
