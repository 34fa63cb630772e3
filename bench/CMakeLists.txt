foreach(tool connect floor report)
  add_executable(bench_${tool} ${tool}.cpp)
  target_link_libraries(bench_${tool} PRIVATE fmt::fmt-header-only)
endforeach()
target_link_libraries(bench_connect PRIVATE rdmacm)

add_test(NAME bench.connect COMMAND bench_connect 50)
set_tests_properties(bench.connect PROPERTIES PASS_REGULAR_EXPRESSION "^[1-9][0-9]*\n$" TIMEOUT 120)

add_test(NAME bench.report
  COMMAND bash -c [["$0" rows.txt samples.txt | diff report.txt -]] $<TARGET_FILE:bench_report>
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/testdata)
