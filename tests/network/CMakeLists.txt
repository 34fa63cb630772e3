# The distribution's programs between two network namespaces. `scripts/test --all` adds soft-roce.
foreach(case clean lossy briefly_lossy ipv6 partition capture)
  add_test(NAME network.${case} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/two_hosts.sh ${case})
  set_tests_properties(network.${case} PROPERTIES
    LABELS network PROCESSORS 4 TIMEOUT 300 SKIP_RETURN_CODE 77
    ENVIRONMENT BUILD_DIR=${PROJECT_BINARY_DIR})
endforeach()
label_tests(slow "network.(clean|capture)")
label_tests(extra network.lossy)
