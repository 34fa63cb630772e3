# rdma-core's own tests, from the distribution's package.
if(HOSTVERBS_SANITIZE)
  return()
endif()

foreach(link local wire)
  add_test(NAME pyverbs.${link} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/suite.sh)
  set_tests_properties(pyverbs.${link} PROPERTIES LABELS pyverbs TIMEOUT 300
    SKIP_RETURN_CODE 77 ENVIRONMENT BUILD_DIR=${PROJECT_BINARY_DIR})
endforeach()
set_property(TEST pyverbs.wire APPEND PROPERTY ENVIRONMENT HOSTVERBS_WIRE=1)
label_tests(slow pyverbs.wire)
