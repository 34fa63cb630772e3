hostverbs_test(promise_tests
  footprint_test.cpp
  interruption_test.cpp
  isolation_test.cpp
  ordering_test.cpp
  proc.cpp)

# The others are about shared memory, a killed peer, or two users at one address.
wire_tests_of(promise_tests -Stopped*:Killed*:Garbage.*:Users.*)

include(memory.cmake)
