add_library(promise_support STATIC controlled_peer.cpp mirror.cpp proc.cpp)
target_link_libraries(promise_support PUBLIC test_support)
target_compile_options(promise_support PRIVATE -O0)

hostverbs_test(promise_tests
  footprint_test.cpp
  interruption_test.cpp
  isolation_test.cpp
  ordering_test.cpp)
target_link_libraries(promise_tests PRIVATE promise_support)

# The others are about shared memory, a killed peer, or two users at one address.
wire_tests_of(promise_tests -Stopped*:Killed*:Garbage.*:Users.*)
tests_without_rseq(promise_tests StoppedTarget.*:KilledTarget.*:Order.*:LastByte.LandsLastInPages)
# HOSTVERBS_MEMORY=copy changes the path only for memory that a peer could map.
label_tests(slow [[\.copy$]] EXCEPT "File|Loopback|^Garbage|Resize")
label_tests(slow [[^Atomicity.HoldsAcrossTheWaysTo.*\.(copy|wire)$]])

# What only the local link promises, or has a way of its own for. Nearly all use private memory, so
# they do not run again with HOSTVERBS_MEMORY=copy.
add_executable(local_link_tests
  breakpoint_test.cpp
  payload_order_test.cpp
  request_ring_test.cpp
  restricted_test.cpp
  starvation_test.cpp
  straggler_test.cpp
  wake_up_test.cpp
  without_rseq_test.cpp
  write_with_immediate_test.cpp)
target_link_libraries(local_link_tests PRIVATE promise_support)
target_compile_options(local_link_tests PRIVATE -O0)
gtest_discover_tests(local_link_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                     TEST_FILTER -WithoutRseq.* PROPERTIES TIMEOUT 120 LABELS local_link_tests)
tests_without_rseq(local_link_tests
  WithoutRseq.*:*Straggler.OutlastsDeregistration/Write:*AWriteStays*Stopped*:*Restricted.ATarget*/Sandbox:*Restricted.Req*/ChangeOfUser)
label_tests(extra "Straggler.Outlasts(TheQpsError|AReset).*ToAnSrq$")

include(memory.cmake)
