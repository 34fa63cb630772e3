if(NOT HOSTVERBS_SANITIZE)
  add_executable(asan_program asan_program.cpp)
  target_compile_options(asan_program PRIVATE -fsanitize=address)
  target_link_options(asan_program PRIVATE -fsanitize=address)
endif()

# Each function test_NAME of a suite is the test cli.SUITE.NAME.
foreach(suite usage run env doctor install)
  set(script ${CMAKE_CURRENT_SOURCE_DIR}/${suite}.sh)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script})
  file(STRINGS ${script} functions REGEX "^test_[a-z0-9_]+\\(\\)")
  list(TRANSFORM functions REPLACE "^test_([a-z0-9_]+).*" "\\1")
  foreach(name IN LISTS functions)
    add_test(NAME cli.${suite}.${name} COMMAND bash ${script} ${name})
    set_tests_properties(cli.${suite}.${name} PROPERTIES
      LABELS cli TIMEOUT 60 SKIP_RETURN_CODE 77
      ENVIRONMENT "BUILD_DIR=${PROJECT_BINARY_DIR};VERSION=${PROJECT_VERSION};\
CMAKE=${CMAKE_COMMAND};SANITIZE=${HOSTVERBS_SANITIZE}")
  endforeach()
endforeach()
