# `from_clone` and `aarch64` build the project again, and are run by hand.
if(HOSTVERBS_SANITIZE)
  return()
endif()

foreach(name manual packages)
  add_test(NAME packaging.${name} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/${name}.sh)
  set_tests_properties(packaging.${name} PROPERTIES
    LABELS packaging TIMEOUT 300 SKIP_RETURN_CODE 77 ENVIRONMENT BUILD_DIR=${PROJECT_BINARY_DIR})
endforeach()
