foreach(tool connect floor incast report)
  add_executable(bench_${tool} ${tool}.cpp)
  target_link_libraries(bench_${tool} PRIVATE fmt::fmt-header-only)
endforeach()
target_link_libraries(bench_connect PRIVATE rdmacm)
target_link_libraries(bench_incast PRIVATE rdmacm)

add_test(NAME bench.connect COMMAND bench_connect 50)
add_test(NAME bench.incast COMMAND bench_incast 2)
set_tests_properties(bench.connect bench.incast PROPERTIES
  PASS_REGULAR_EXPRESSION "^[1-9][0-9]*\n$" TIMEOUT 120)

add_test(NAME bench.report
  COMMAND bash -c [["$0" rows.txt samples.txt | diff report.txt -]] $<TARGET_FILE:bench_report>
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/testdata)
