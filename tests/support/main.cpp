#include <gtest/gtest.h>

#include <array>
#include <cstdlib>

#include "support/buffer.hpp"
#include "support/failure.hpp"
#include "support/namespaces.hpp"

// Some tests open the device in the child of a process that has threads.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_options() {
  return "die_after_fork=0:atexit_sleep_ms=0";
}

// ASan misses the unwinding of a cancelled thread, and then trips over its own sigaltstack call.
// In the asan preset UBSan traps, which raises SIGILL.
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "use_sigaltstack=0:handle_sigill=1";
}

void hv::test::add_failure(const std::string& message) { ADD_FAILURE() << message; }

// Visible, for a program that loads the tests by dlopen.
[[gnu::visibility("default")]] int main(int argc, char** argv) {
  // Tests that run at the same time would share the CM's ports and UDP port 4791, so each takes a
  // network of its own if it has the privilege. A user namespace would change what the tests may
  // do. A caller that names an address has chosen the network.
  const bool has_address = getenv("HOSTVERBS_ADDRESS") || getenv("RPMA_TEST_ADDRESS");
  if (!has_address && unshare(CLONE_NEWNET) == 0) hv::test::bring_loopback_up();

  // No test may send anything beyond this host.
  setenv("HOSTVERBS_ADDRESS", "127.0.0.1", 1);

  std::array<uint8_t, 3 << 20> stack;
  hv::test::Buffer::lend_stack(stack);

  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
