if(NOT HOSTVERBS_SANITIZE)
  add_executable(asan_program asan_program.cpp)
  target_compile_options(asan_program PRIVATE -fsanitize=address)
  target_link_options(asan_program PRIVATE -fsanitize=address)
endif()

# shell_suites(LABEL SUITE...): each function test_NAME of SUITE.sh is the test LABEL.SUITE.NAME.
function(shell_suites label)
  foreach(suite IN LISTS ARGN)
    set(script ${CMAKE_CURRENT_SOURCE_DIR}/${suite}.sh)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script})
    file(STRINGS ${script} functions REGEX "^test_[a-z0-9_]+\\(\\)")
    string(REGEX MATCHALL "test_[a-z0-9_]+\\(" functions "${functions}")
    list(TRANSFORM functions REPLACE "^test_([a-z0-9_]+).*" "\\1")
    foreach(name IN LISTS functions)
      add_test(NAME ${label}.${suite}.${name} COMMAND ${IN_OWN_NETWORK} bash ${script} ${name})
      set_tests_properties(${label}.${suite}.${name} PROPERTIES
        LABELS ${label} TIMEOUT 120 SKIP_RETURN_CODE 77
        ENVIRONMENT "BUILD_DIR=${PROJECT_BINARY_DIR};VERSION=${PROJECT_VERSION};\
CMAKE=${CMAKE_COMMAND};SANITIZE=${HOSTVERBS_SANITIZE}")
    endforeach()
  endforeach()
endfunction()

shell_suites(cli usage run env doctor install)
