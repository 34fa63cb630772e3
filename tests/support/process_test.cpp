// Every other test trusts that a failure in a child is not lost.
#include "support/process.hpp"

#include <gtest/gtest-spi.h>
#include <unistd.h>

#include <csignal>

namespace hv::test {
namespace {

TEST(Harness, AChildsFailureFailsTheTest) {
  Process child;
  EXPECT_EQ(child.call([] { return getpid(); }), child.pid());
  EXPECT_NONFATAL_FAILURE(child.call([] { ADD_FAILURE() << "on purpose"; }), "on purpose");
  EXPECT_THROW(child.call([] { throw std::logic_error("on purpose"); }), std::runtime_error);
  EXPECT_THROW(child.call([] { _exit(0); }), std::runtime_error);
}

TEST(Harness, ABusyOrStoppedChildEndsWithItsOwner) {
  pid_t pid = 0;
  {
    Process child;
    pid = child.pid();
    child.start([] { pause(); });
    child.stop();
  }
  EXPECT_EQ(kill(pid, 0), -1);
}

}  // namespace
}  // namespace hv::test
