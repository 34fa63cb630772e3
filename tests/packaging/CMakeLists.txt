# The executable scripts here build the project again, and are steps of `scripts/test --all`.
if(HOSTVERBS_SANITIZE)
  return()
endif()

foreach(name manual packages)
  add_test(NAME packaging.${name}
           COMMAND ${IN_OWN_NETWORK} bash ${CMAKE_CURRENT_SOURCE_DIR}/${name}.sh)
  set_tests_properties(packaging.${name} PROPERTIES
    LABELS packaging TIMEOUT 300 SKIP_RETURN_CODE 77 ENVIRONMENT BUILD_DIR=${PROJECT_BINARY_DIR})
endforeach()
label_tests(slow packaging.packages)
