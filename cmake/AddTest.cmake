# hostverbs_add_test(NAME name [OPTIONS option...] [WORKING_DIRECTORY folder] COMMAND program [arg...])
#
# Adds a CTest test that runs the program under `hostverbs run --check` with those options. As for
# add_test, the program may be an executable target. Findings carry the test's name.
function(hostverbs_add_test)
  cmake_parse_arguments(PARSE_ARGV 0 ARG "" "NAME;WORKING_DIRECTORY" "OPTIONS;COMMAND")
  if(NOT DEFINED ARG_NAME OR NOT DEFINED ARG_COMMAND OR DEFINED ARG_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "usage: hostverbs_add_test(NAME name [OPTIONS option...] "
                        "[WORKING_DIRECTORY folder] COMMAND program [arg...])")
  endif()
  if(NOT DEFINED ARG_WORKING_DIRECTORY)
    set(ARG_WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  endif()
  # By text, since list() would drop the escapes from arguments that hold a semicolon.
  list(GET ARG_COMMAND 0 program)
  if(TARGET "${program}")
    string(LENGTH "${program}" length)
    string(SUBSTRING "${ARG_COMMAND}" ${length} -1 arguments)
    set(ARG_COMMAND "$<TARGET_FILE:${program}>${arguments}")
  endif()
  # Through env, so that the test's ENVIRONMENT property stays the caller's to set.
  add_test(NAME "${ARG_NAME}" WORKING_DIRECTORY "${ARG_WORKING_DIRECTORY}"
           COMMAND env "HOSTVERBS_TEST=${ARG_NAME}" $<TARGET_FILE:hostverbs::hostverbs> run --check
                   ${ARG_OPTIONS} -- ${ARG_COMMAND})
endfunction()
