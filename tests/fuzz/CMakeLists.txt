# For scripts/fuzz.
foreach(target packet mad responder)
  add_executable(fuzz_${target} targets.cpp)
  target_include_directories(fuzz_${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(fuzz_${target} PRIVATE HOSTVERBS_FUZZ_TARGET=${target})
  target_link_libraries(fuzz_${target} PRIVATE hv_transport hv_cm -fsanitize=fuzzer)
endforeach()
