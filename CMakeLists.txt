cmake_minimum_required(VERSION 3.22)
project(hostverbs VERSION 0.2.0 LANGUAGES C CXX DESCRIPTION "An RDMA device in user space")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
if(PROJECT_IS_TOP_LEVEL)
  option(BUILD_TESTING "Build the tests, examples and benchmark" ON)
endif()
option(HOSTVERBS_DEVICE "Build the device and its command, beside the remote-memory library"
       ${PROJECT_IS_TOP_LEVEL})
option(HOSTVERBS_WERROR "Treat warnings as errors" OFF)
set(HOSTVERBS_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ${PROJECT_IS_TOP_LEVEL})
# Each target is one translation unit. Reading the headers is most of the compiler's and the linter's
# work, so this is several times faster.
option(HOSTVERBS_UNITY "Compile each target's sources together" ON)
set(CMAKE_UNITY_BUILD ${HOSTVERBS_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# Whether the libraries are optimized at link time. The command and the tests link their archives
# without -flto, which only GCC's driver copes with.
set(HOSTVERBS_LTO OFF)
if(CMAKE_BUILD_TYPE MATCHES ^Rel AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set(HOSTVERBS_LTO ON)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

add_compile_options(-Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion
                    -Wno-missing-field-initializers $<$<BOOL:${HOSTVERBS_WERROR}>:-Werror>)
if(HOSTVERBS_SANITIZE)
  add_compile_options(-fsanitize=${HOSTVERBS_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${HOSTVERBS_SANITIZE})
  # GCC warns that TSan does not model fences. Ours order stores against loads, and guard no data.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
endif()

include(cmake/Verbs.cmake)
if(NOT TARGET hostverbs::verbs)
  message(FATAL_ERROR "hostverbs needs the development files of libibverbs and librdmacm")
endif()

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME rpma)
add_subdirectory(src/rpma)
if(NOT HOSTVERBS_DEVICE)
  return()
endif()

# The build tree has the layout of an installation, so the command finds its libraries in both.
set(HOSTVERBS_PRIVATE_DIR lib/hostverbs)

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
include_directories(SYSTEM ${VERBS_INCLUDE_DIR})

include(cmake/Layer.cmake)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME device)
add_subdirectory(src)
if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()
add_subdirectory(packaging)

include(cmake/TargetGroup.cmake)
# Everything that `cmake --install` and cpack need.
target_group(product)

if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
  if(NOT HOSTVERBS_SANITIZE)
    add_subdirectory(bench)
  endif()
  get_property(slow_targets GLOBAL PROPERTY HOSTVERBS_SLOW_TARGETS)
  target_group(default_tests ${slow_targets})
endif()
