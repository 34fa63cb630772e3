# A verbs program under the tools that people develop with. A sanitized library excludes them all.
if(HOSTVERBS_SANITIZE)
  return()
endif()

# The programs are built as a user's are: against the system's libraries.
function(workload name)
  add_executable(${name} workload.cpp)
  target_link_libraries(${name} PRIVATE hostverbs::verbs Threads::Threads)
  target_compile_options(${name} PRIVATE -O0 -g1 ${ARGN})
  target_link_options(${name} PRIVATE ${ARGN})
endfunction()

workload(workload)
workload(workload_asan -fsanitize=address)
workload(workload_tsan -fsanitize=thread)
# The linter has read the same source once already.
set_target_properties(workload_asan workload_tsan PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_executable(sandbox sandbox.cpp)
only_for_slow_tests(workload workload_asan workload_tsan sandbox)

foreach(tool asan tsan valgrind gdb jemalloc tcmalloc sandbox)
  add_test(NAME tools.${tool}
           COMMAND ${IN_OWN_NETWORK} bash ${CMAKE_CURRENT_SOURCE_DIR}/tools.sh ${tool})
  set_tests_properties(tools.${tool} PROPERTIES
    LABELS "tools;slow" TIMEOUT 300 SKIP_RETURN_CODE 77 ENVIRONMENT BUILD_DIR=${PROJECT_BINARY_DIR})
endforeach()
