# What is installed beside the programs, and the packages: `cpack -G DEB` and `cpack -G TGZ`.
include(GNUInstallDirs)

set(rules_header ${PROJECT_SOURCE_DIR}/src/check/rules.hpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${rules_header})
file(STRINGS ${rules_header} rules REGEX "{\"[a-z-]+\", Level::")
list(TRANSFORM rules REPLACE "^[^\"]*\"([a-z-]+)\".*" "\\1")
list(JOIN rules " " rules)

configure_file(hostverbs.1.in hostverbs.1 @ONLY)
configure_file(completion.sh completion @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/hostverbs.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/completion RENAME hostverbs
        DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
install(FILES ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/CHANGELOG.md
              ${PROJECT_SOURCE_DIR}/CONTRIBUTING.md TYPE DOC)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs TYPE DOC)

set(CPACK_GENERATOR TGZ)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_PACKAGE_FILE_NAME hostverbs-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The hostverbs developers")
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)

# Two packages, so that the device can be installed beside the distribution's librpma.
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_DEVICE_PACKAGE_NAME hostverbs)
set(CPACK_DEBIAN_DEVICE_PACKAGE_SECTION net)
set(CPACK_DEBIAN_DEVICE_PACKAGE_SUGGESTS "ibverbs-utils, rdmacm-utils, perftest")
set(CPACK_DEBIAN_DEVICE_DESCRIPTION
    "Runs unmodified libibverbs and librdmacm programs with no adapter, kernel\nmodule, root or daemon.")
set(CPACK_DEBIAN_RPMA_PACKAGE_NAME hostverbs-rpma)
set(CPACK_DEBIAN_RPMA_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_RPMA_PACKAGE_RECOMMENDS "libibverbs-dev, librdmacm-dev")
set(CPACK_DEBIAN_RPMA_PACKAGE_CONFLICTS "librpma0, librpma-dev")
set(CPACK_DEBIAN_RPMA_PACKAGE_PROVIDES "librpma0 (= 1.3.0), librpma-dev (= 1.3.0)")
set(CPACK_DEBIAN_RPMA_DESCRIPTION
    "The library for remote durable memory, a successor of librpma, with its\nheaders.")
# CPack refreshes the loader's cache only for a package that has a list of its libraries.
set(CPACK_DEBIAN_RPMA_PACKAGE_CONTROL_EXTRA ${CMAKE_CURRENT_BINARY_DIR}/triggers)
file(CONFIGURE OUTPUT triggers CONTENT "activate-noawait ldconfig\n")
include(CPack)
