add_executable(scenarios misuses.c scenarios.c stalls.c workloads.c)
target_link_libraries(scenarios PRIVATE mistakes_pair Threads::Threads)
target_compile_options(scenarios PRIVATE -g -O0)

shell_suites(check rules reasons causes findings chaos faults profiles live)

add_executable(in_ci in_ci.cpp)
target_link_libraries(in_ci PRIVATE hostverbs::verbs GTest::gtest_main)
target_compile_options(in_ci PRIVATE -g -O0)
add_executable(one_sided one_sided.c)
target_link_libraries(one_sided PRIVATE mistakes_pair)
shell_suites(check ci trace peer_traffic)

# memory_program(NAME SOURCE [SANITIZER]) makes a program for memory.sh.
function(memory_program name source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE mistakes_pair Threads::Threads)
  target_compile_options(${name} PRIVATE -g -O0 ${ARGN})
  target_link_options(${name} PRIVATE ${ARGN})
  if(ARGN)
    # The linter has read the same source once already.
    set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  endif()
endfunction()

memory_program(memory_bugs memory_bugs.c)
if(NOT HOSTVERBS_SANITIZE)
  memory_program(memory_bugs_asan memory_bugs.c -fsanitize=address)
  memory_program(memory_bugs_tsan memory_bugs.c -fsanitize=thread)
  memory_program(unaddressable_asan ${PROJECT_SOURCE_DIR}/examples/mistakes/unaddressable-buffer.c
                 -fsanitize=address)
endif()
shell_suites(check memory)
set_property(TEST check.memory.valgrind_sees_a_peers_write APPEND PROPERTY LABELS slow)
