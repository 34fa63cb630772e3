# The distribution's programs between two network namespaces. soft-roce is run by hand.
foreach(case clean lossy ipv6 partition capture)
  add_test(NAME network.${case} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/two_hosts.sh ${case})
  set_tests_properties(network.${case} PROPERTIES
    LABELS network PROCESSORS 2 TIMEOUT 300 SKIP_RETURN_CODE 77
    ENVIRONMENT BUILD_DIR=${PROJECT_BINARY_DIR})
endforeach()
set_property(TEST network.clean network.capture APPEND PROPERTY LABELS slow)
