if(HOSTVERBS_SANITIZE OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  return()
endif()

add_executable(count_instructions count.cpp listing.cpp tracer.cpp)
target_include_directories(count_instructions PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(count_instructions PRIVATE ibverbs fmt::fmt ${CMAKE_DL_LIBS})
# Its own instructions are not counted.
target_compile_options(count_instructions PRIVATE -O0)

if(CMAKE_BUILD_TYPE MATCHES ^Rel)
  add_test(NAME instructions.warm_send COMMAND count_instructions)
  set_tests_properties(instructions.warm_send PROPERTIES TIMEOUT 120 SKIP_RETURN_CODE 77)
endif()
