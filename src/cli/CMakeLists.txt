find_package(CLI11 REQUIRED)

add_executable(hostverbs arguments.cpp doctor.cpp environment.cpp libraries.cpp main.cpp probes.cpp)
target_link_libraries(hostverbs PRIVATE hv_os CLI11::CLI11 ${CMAKE_DL_LIBS})
set_target_properties(hostverbs PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_dependencies(hostverbs ibverbs_alias rdmacm_alias)
install(TARGETS hostverbs RUNTIME DESTINATION bin)

# The parser is most of the command's compile time, and none of its run time.
set_source_files_properties(arguments.cpp PROPERTIES COMPILE_OPTIONS -O0)

# A sanitized library works in an ordinary program only if the sanitizer's runtime is loaded first.
set(runtime "")
if(HOSTVERBS_SANITIZE MATCHES "(a)ddress|(t)hread" AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  execute_process(
    COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=lib${CMAKE_MATCH_1}${CMAKE_MATCH_2}san.so
    OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
  file(REAL_PATH ${runtime} runtime)
endif()

target_compile_definitions(hostverbs PRIVATE
  HOSTVERBS_VERSION="${PROJECT_VERSION}"
  HOSTVERBS_PRIVATE_DIR="${HOSTVERBS_PRIVATE_DIR}"
  HOSTVERBS_SANITIZER_RUNTIME="${runtime}")
