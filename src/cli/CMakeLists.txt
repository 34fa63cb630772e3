find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
# As headers, so that the command has one library fewer to load.
find_path(TOML_INCLUDE_DIR toml++/toml.h REQUIRED)
find_library(DW_LIBRARY dw REQUIRED)

# Parsers are most of these programs' compile time, and none of their run time.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
add_compile_options(-O0)

add_executable(hostverbs arguments.cpp cluster_commands.cpp doctor.cpp environment.cpp libraries.cpp
                         live_view.cpp main.cpp probes.cpp profile_file.cpp run.cpp snapshot.cpp
                         collector/suppressions.cpp)
target_sources(hostverbs PRIVATE link.cpp link_words.cpp proc.cpp runs.cpp)
target_include_directories(hostverbs SYSTEM PRIVATE ${TOML_INCLUDE_DIR})
target_link_libraries(hostverbs PRIVATE hv_terms hv_cluster CLI11::CLI11 nlohmann_json::nlohmann_json)
set_target_properties(hostverbs PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
if(NOT HOSTVERBS_SANITIZE)
  # Loading the C++ runtime would take longer than all else that `run` does.
  target_link_options(hostverbs PRIVATE -static-libstdc++ -static-libgcc
                                        LINKER:--gc-sections,--as-needed)
endif()
add_dependencies(hostverbs ibverbs_alias rdmacm_alias hostverbs-check hostverbs-cluster
                           hostverbs-trial)
install(TARGETS hostverbs EXPORT command RUNTIME DESTINATION bin)

# What find_package(hostverbs) gives, and add_subdirectory too.
add_executable(hostverbs::hostverbs ALIAS hostverbs)
include(${PROJECT_SOURCE_DIR}/cmake/AddTest.cmake)
include(GNUInstallDirs)
set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/hostverbs)
install(EXPORT command NAMESPACE hostverbs:: FILE command-targets.cmake DESTINATION ${package_dir})
install(FILES ${PROJECT_SOURCE_DIR}/cmake/command-config.cmake RENAME hostverbs-config.cmake
        DESTINATION ${package_dir})
install(FILES ${PROJECT_SOURCE_DIR}/cmake/AddTest.cmake
              ${PROJECT_BINARY_DIR}/src/rpma/hostverbs-config-version.cmake
        DESTINATION ${package_dir})

# A program of its own, since loading libdw would delay every start of the command.
file(GLOB collector_sources CONFIGURE_DEPENDS collector/*.cpp)
add_executable(hostverbs-check ${collector_sources})
# A full trace has several hundred thousand JSON objects.
target_compile_options(hostverbs-check PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O1>)
target_include_directories(hostverbs-check PRIVATE .)
target_link_libraries(hostverbs-check PRIVATE hv_terms nlohmann_json::nlohmann_json ${DW_LIBRARY})
set_target_properties(hostverbs-check PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${HOSTVERBS_PRIVATE_DIR})
install(TARGETS hostverbs-check RUNTIME DESTINATION ${HOSTVERBS_PRIVATE_DIR})

# Likewise for libnl.
add_executable(hostverbs-cluster cluster/main.cpp)
target_include_directories(hostverbs-cluster PRIVATE .)
target_link_libraries(hostverbs-cluster PRIVATE hv_terms hv_cluster_setup)
set_target_properties(hostverbs-cluster PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${HOSTVERBS_PRIVATE_DIR})
install(TARGETS hostverbs-cluster RUNTIME DESTINATION ${HOSTVERBS_PRIVATE_DIR})

# An ordinary program, which `doctor` runs on the device.
add_executable(hostverbs-trial trial.cpp)
target_link_libraries(hostverbs-trial PRIVATE rdmacm)
set_target_properties(hostverbs-trial PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${HOSTVERBS_PRIVATE_DIR})
install(TARGETS hostverbs-trial RUNTIME DESTINATION ${HOSTVERBS_PRIVATE_DIR})

# A sanitized library works in an ordinary program only if the sanitizer's runtime is loaded first.
set(runtime "")
if(HOSTVERBS_SANITIZE MATCHES "(a)ddress|(t)hread" AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  execute_process(
    COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=lib${CMAKE_MATCH_1}${CMAKE_MATCH_2}san.so
    OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
  file(REAL_PATH ${runtime} runtime)
endif()

target_compile_definitions(hostverbs PRIVATE
  TOML_MAX_NESTED_VALUES=8 # See refuse_deep_keys() in profile_file.cpp.
  HOSTVERBS_VERSION="${PROJECT_VERSION}"
  HOSTVERBS_PRIVATE_DIR="${HOSTVERBS_PRIVATE_DIR}"
  HOSTVERBS_SANITIZER_RUNTIME="${runtime}")
