foreach(tool floor report)
  add_executable(bench_${tool} ${tool}.cpp)
  target_link_libraries(bench_${tool} PRIVATE fmt::fmt-header-only)
endforeach()

add_test(NAME bench.report
  COMMAND bash -c [["$0" rows.txt samples.txt | diff report.txt -]] $<TARGET_FILE:bench_report>
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/testdata)
