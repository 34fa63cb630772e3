# These programs link the system's libibverbs, as any user's do, and get the device from
# `hostverbs run`. So they also run on another device, whose address is then RPMA_TEST_ADDRESS.
add_executable(rpma_tests
  c_layer_test.cpp faults_test.cpp flush_test.cpp operations_test.cpp pair.cpp queues_test.cpp)
target_include_directories(rpma_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/src)
# The archive alone, without the device that its target would bring.
target_link_libraries(rpma_tests PRIVATE $<TARGET_FILE:test_support> hostverbs::rpma
                      hostverbs::librpma GTest::gtest Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(rpma_tests PRIVATE -O0)
add_dependencies(rpma_tests hostverbs test_support)
set_property(TARGET rpma_tests PROPERTY CROSSCOMPILING_EMULATOR
             ${IN_OWN_NETWORK} ${PROJECT_BINARY_DIR}/bin/hostverbs run --address 127.0.0.1 --)
gtest_discover_tests(rpma_tests TEST_PREFIX rpma. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     PROPERTIES TIMEOUT 120 LABELS rpma)
wire_tests_of(rpma_tests -Killed* rpma.)

add_test(NAME rpma.chaos COMMAND rpma_tests --gtest_filter=-Killed*)
set_tests_properties(rpma.chaos PROPERTIES LABELS "rpma;slow" TIMEOUT 300 ENVIRONMENT HOSTVERBS_CHAOS=2)

# The full counts, which the other runs scale down.
add_test(NAME rpma.full_counts COMMAND rpma_tests --gtest_filter=KilledLog.*:*NeverJam*)
set_tests_properties(rpma.full_counts PROPERTIES LABELS "rpma;slow" TIMEOUT 300
  ENVIRONMENT "RPMA_TEST_KILLS=200;RPMA_TEST_OPERATIONS=1000000")

# Debian's librpma, which has the same SONAME as ours. The test chooses between them.
find_library(STOCK_RPMA_LIBRARY librpma.so.0 HINTS /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE} REQUIRED)
add_executable(stock_program stock_program.c)
target_link_libraries(stock_program PRIVATE ${STOCK_RPMA_LIBRARY} ${CMAKE_DL_LIBS})

# Built here only so that the compiler's warnings and clang-tidy reach it.
add_library(from_c OBJECT consumer/from_c.c)
target_link_libraries(from_c PRIVATE hostverbs::librpma)

# program_test(LABELS NAME ARGUMENT...) runs the function test_NAME of programs.sh.
function(program_test labels)
  list(JOIN ARGN . name)
  add_test(NAME rpma.${name}
           COMMAND ${IN_OWN_NETWORK} bash ${CMAKE_CURRENT_SOURCE_DIR}/programs.sh ${ARGN})
  set_tests_properties(rpma.${name} PROPERTIES LABELS "${labels}" TIMEOUT 300 SKIP_RETURN_CODE 77
    ENVIRONMENT "BUILD_DIR=${PROJECT_BINARY_DIR};CMAKE=${CMAKE_COMMAND};\
STOCK_LIBRARY=${STOCK_RPMA_LIBRARY}")
endfunction()

foreach(example hello messages durable_log)
  program_test(rpma ${example})
endforeach()
foreach(server our stock)
  foreach(client our stock)
    program_test(rpma stock ${server} ${client})
  endforeach()
endforeach()
if(NOT HOSTVERBS_SANITIZE)
  foreach(name symbols constants find_package pkg_config fetch_content)
    program_test(rpma ${name})
  endforeach()
  label_tests(slow "pkg_config|fetch_content")
endif()
