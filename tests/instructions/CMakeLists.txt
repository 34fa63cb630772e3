if(HOSTVERBS_SANITIZE OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  return()
endif()

add_executable(count_instructions count.cpp listing.cpp tracer.cpp)
add_executable(count_teardown teardown.cpp tracer.cpp)
foreach(counter count_instructions count_teardown)
  target_include_directories(${counter} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${counter} PRIVATE ibverbs fmt::fmt ${CMAKE_DL_LIBS})
  # Its own instructions are not counted.
  target_compile_options(${counter} PRIVATE -O0)
endforeach()

if(HOSTVERBS_LTO)
  add_test(NAME instructions.warm_send COMMAND count_instructions)
  add_test(NAME instructions.teardown COMMAND count_teardown)
  set_tests_properties(instructions.warm_send instructions.teardown
                       PROPERTIES TIMEOUT 120 SKIP_RETURN_CODE 77)
  label_tests(slow warm_send)
endif()
only_for_slow_tests(count_instructions)
