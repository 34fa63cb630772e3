# A sanitizer's own memory and mappings would be all that these measure.
if(HOSTVERBS_SANITIZE)
  return()
endif()

hostverbs_test(scale_tests exhaustion_test.cpp scale_test.cpp ../promises/proc.cpp)
wire_tests_of(scale_tests Scale.*:Exhaustion.*)
tests_without_rseq(scale_tests Exhaustion.WithoutDescriptors*)
label_tests(slow [[\.copy$]])
label_tests(slow [[^Scale.(AHundredThousandRegions|SixtyFourProcesses).*\.wire$]])
