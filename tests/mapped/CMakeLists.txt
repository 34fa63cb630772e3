# Mapped memory: exports and imports between real processes, and shareable allocation.
add_executable(export_tests exports_test.cpp shareable_test.cpp ../promises/proc.cpp
                            ../support/buffer.cpp ../support/main.cpp ../support/process.cpp)
target_include_directories(export_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(export_tests PRIVATE hv_mr GTest::gtest)
target_compile_options(export_tests PRIVATE -O0)
gtest_discover_tests(export_tests TEST_PREFIX unit. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     NO_PRETTY_VALUES PROPERTIES TIMEOUT 120 LABELS unit)

# These choose HOSTVERBS_MEMORY themselves.
add_executable(mapped_tests mapped_way_test.cpp share_test.cpp ../promises/proc.cpp)
target_link_libraries(mapped_tests PRIVATE test_support)
target_compile_options(mapped_tests PRIVATE -O0)
gtest_discover_tests(mapped_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                     PROPERTIES TIMEOUT 120 LABELS mapped_tests)

# A sanitizer's allocator stands before ours, so in its build nothing of the program's is shared.
if(HOSTVERBS_SANITIZE)
  target_compile_definitions(mapped_tests PRIVATE HOSTVERBS_SANITIZED)
  return()
endif()

add_executable(aligned_program aligned_program.cpp)
add_executable(aligned_program_fixed aligned_program.cpp)
set_target_properties(aligned_program_fixed PROPERTIES POSITION_INDEPENDENT_CODE OFF)
target_compile_options(aligned_program_fixed PRIVATE -fno-pie)
target_link_options(aligned_program_fixed PRIVATE -no-pie)
add_executable(aligned_program_own_free aligned_program.cpp)
target_compile_definitions(aligned_program_own_free PRIVATE OWN_FREE)

# allocator_test(NAME PROGRAM EXPECTED PRELOADS...) runs a program under --memory=share.
function(allocator_test name program expected)
  target_link_libraries(${program} PRIVATE ${CMAKE_DL_LIBS})
  list(JOIN ARGN ":" preloads)
  add_test(NAME Allocators.${name} COMMAND ${program} $<TARGET_FILE:ibverbs> ${expected})
  set_tests_properties(Allocators.${name} PROPERTIES LABELS mapped_tests TIMEOUT 120
    ENVIRONMENT "HOSTVERBS_ADDRESS=127.0.0.1;HOSTVERBS_MEMORY=share;LD_PRELOAD=${preloads}")
endfunction()

set(ours $<TARGET_FILE:ibverbs>)
allocator_test(Glibc aligned_program shared ${ours})
allocator_test(AnExecutableAtAFixedAddress aligned_program_fixed shared ${ours})
allocator_test(AnExecutablesOwnFree aligned_program_own_free private ${ours})
allocator_test(OnlyOpenedByDlopen aligned_program private)
find_library(JEMALLOC_LIBRARY libjemalloc.so.2)
find_library(TCMALLOC_LIBRARY libtcmalloc_minimal.so.4)
foreach(name Jemalloc Tcmalloc)
  string(TOUPPER ${name}_LIBRARY library)
  if(${library})
    allocator_test(${name}BehindUs aligned_program shared ${ours} ${${library}})
    allocator_test(${name}BeforeUs aligned_program private ${${library}} ${ours})
    allocator_test(${name}WithDlopen aligned_program private ${${library}})
  endif()
endforeach()
