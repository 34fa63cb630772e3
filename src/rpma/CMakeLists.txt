# The remote-memory library. It links the system's libibverbs and librdmacm, and nothing of the
# device's.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# The C layer is as fast as the C++ only when inlined with it.
if(HOSTVERBS_LTO)
  set(CMAKE_INTERPROCEDURAL_OPTIMIZATION ON)
endif()
# Merging neighbouring fields into vectors makes loads wait for the narrower stores before them.
add_compile_options(-fno-tree-slp-vectorize -fno-semantic-interposition)
# The version scripts choose what is exported.
set(CMAKE_CXX_VISIBILITY_PRESET default)
include_directories(${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)

# librpma.so.0 has a hidden copy, so that it stands alone where it replaces the original.
add_library(hostverbs_rpma_core OBJECT
  connection.cpp cq.cpp errors.cpp flush.cpp operations.cpp peer.cpp region.cpp srq.cpp)
target_link_libraries(hostverbs_rpma_core PRIVATE hostverbs::verbs)

# rpma_library(NAME FILE PACKAGE VERSION LANGUAGE SOURCES...) makes hostverbs::NAME, and PACKAGE.pc.
function(rpma_library name file package version language)
  set(target hostverbs_${name})
  set(map ${CMAKE_CURRENT_SOURCE_DIR}/${name}.map)
  add_library(${target} SHARED $<TARGET_OBJECTS:hostverbs_rpma_core> ${ARGN})
  add_library(hostverbs::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${file} EXPORT_NAME ${name} VERSION ${PROJECT_VERSION} SOVERSION 0
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib LINK_DEPENDS ${map})
  target_include_directories(${target} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${target} PUBLIC hostverbs::verbs)
  target_link_options(${target} PRIVATE LINKER:--version-script=${map})
  install(TARGETS ${target} EXPORT hostverbs INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

  # Relative paths, so that the installed tree can be moved.
  file(RELATIVE_PATH to_includes ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(${PROJECT_SOURCE_DIR}/cmake/rpma.pc.in ${package}.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${package}.pc
          DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()

rpma_library(rpma hostverbs-rpma hostverbs-rpma ${PROJECT_VERSION} C++20)
target_compile_features(hostverbs_rpma INTERFACE cxx_std_20)
# librpma's users ask pkg-config for the version of its interface.
rpma_library(librpma rpma librpma 1.3.0 C c_data.cpp c_log.cpp c_setup.cpp)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/hostverbs)
write_basic_package_version_file(hostverbs-config-version.cmake COMPATIBILITY SameMajorVersion)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ TYPE INCLUDE)
install(EXPORT hostverbs NAMESPACE hostverbs:: FILE hostverbs-targets.cmake
        DESTINATION ${package_dir})
file(RELATIVE_PATH to_data ${CMAKE_INSTALL_FULL_LIBDIR}/cmake/hostverbs ${CMAKE_INSTALL_FULL_DATADIR})
configure_file(${PROJECT_SOURCE_DIR}/cmake/hostverbs-config.cmake.in hostverbs-config.cmake @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/hostverbs-config.cmake
              ${PROJECT_SOURCE_DIR}/cmake/Verbs.cmake
              ${CMAKE_CURRENT_BINARY_DIR}/hostverbs-config-version.cmake
        DESTINATION ${package_dir})
