hostverbs_test(verbs_tests
  # The five queue mechanisms.
  selective_signaling_test.cpp
  direct_push_test.cpp
  prelinked_receives_test.cpp
  completion_ring_test.cpp
  separate_receive_cq_test.cpp
  # The rest of the interface.
  concurrency_test.cpp
  device_memory_test.cpp
  device_test.cpp
  domains_test.cpp
  errors_test.cpp
  events_test.cpp
  extended_test.cpp
  flush_test.cpp
  handles_test.cpp
  on_demand_test.cpp
  qp_state_test.cpp
  region_test.cpp
  repeated_requests_test.cpp
  srq_resize_test.cpp
  timestamp_test.cpp
  transfer_test.cpp
  unreliable_test.cpp
  window_test.cpp
  xrc_test.cpp
  ../support/process_test.cpp)
wire_tests_of(verbs_tests -Limits.*)
tests_without_rseq(verbs_tests OnDemand.*)

find_library(SYSTEM_IBVERBS libibverbs.so.1 REQUIRED)
add_test(NAME Symbols.MatchRdmaCore
         COMMAND ${CMAKE_COMMAND} -DNM=nm -DOURS=$<TARGET_FILE:ibverbs>
                 -DTHEIRS=${SYSTEM_IBVERBS}
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/compare_symbols.cmake)

# HOSTVERBS_MEMORY=copy changes the path only for memory that a peer could map.
label_tests(slow [[\.copy$]] EXCEPT "File|^Flush|^DeviceMemory|BadLkey")
label_tests(slow "^Limits.OfTheNumberOf(Mrs|PdsAndAhs)")
