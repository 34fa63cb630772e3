foreach(tool connect floor incast ordinary plot registration report scale writev)
  add_executable(bench_${tool} ${tool}.cpp)
  target_link_libraries(bench_${tool} PRIVATE fmt::fmt)
  only_for_slow_tests(bench_${tool})
endforeach()
target_link_libraries(bench_connect PRIVATE rdmacm)
target_link_libraries(bench_incast PRIVATE rdmacm)
target_link_libraries(bench_ordinary PRIVATE ibverbs Threads::Threads)
target_link_libraries(bench_registration PRIVATE ibverbs)
target_link_libraries(bench_scale PRIVATE ibverbs)
# These two time nothing.
target_compile_options(bench_plot PRIVATE -O0)
target_compile_options(bench_report PRIVATE -O0)

add_test(NAME bench.connect COMMAND bench_connect 50)
add_test(NAME bench.incast COMMAND bench_incast 2)
set_tests_properties(bench.connect bench.incast PROPERTIES
  PASS_REGULAR_EXPRESSION "^[1-9][0-9]*\n$" TIMEOUT 120)

add_test(NAME bench.ordinary COMMAND bench_ordinary sleep 256 1)
set_tests_properties(bench.ordinary PROPERTIES PASS_REGULAR_EXPRESSION "^[1-9][0-9.]*\n$" TIMEOUT 120)

add_test(NAME bench.report
  COMMAND bash -c [["$0" rows.txt headlines.txt samples.txt | diff report.txt -]]
          $<TARGET_FILE:bench_report>
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/testdata)

label_tests(slow "^bench")

add_test(NAME bench.figures
  COMMAND bash -c [[awk -f ../figures.awk values.txt ../figures.txt | diff medians.txt -]]
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/testdata)

add_test(NAME bench.ucx COMMAND awk -f ../ucx.awk ucx.txt
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/testdata)
set_tests_properties(bench.ucx PROPERTIES PASS_REGULAR_EXPRESSION "^277624\n$")

# `cmake --build build --target run_bench_rpma` builds it and runs it.
add_executable(bench_rpma EXCLUDE_FROM_ALL rpma.cpp)
target_link_libraries(bench_rpma PRIVATE hostverbs::rpma ${CMAKE_DL_LIBS})
add_custom_target(run_bench_rpma USES_TERMINAL
  COMMAND hostverbs run --address 127.0.0.1 -- $<TARGET_FILE:bench_rpma>
          $<TARGET_FILE:hostverbs_librpma> ${STOCK_RPMA_LIBRARY}
  DEPENDS bench_rpma hostverbs_librpma)
