# A project of its own, which uses an installed hostverbs, or fetches it from FETCH_FROM.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES C CXX)

if(FETCH_FROM)
  include(FetchContent)
  FetchContent_Declare(hostverbs GIT_REPOSITORY ${FETCH_FROM} GIT_TAG main)
  FetchContent_MakeAvailable(hostverbs)
else()
  find_package(hostverbs 0.1 REQUIRED)
endif()

add_executable(hello ../../../examples/hello.cpp)
target_link_libraries(hello PRIVATE hostverbs::rpma)
add_executable(from_c from_c.c)
target_link_libraries(from_c PRIVATE hostverbs::librpma)
