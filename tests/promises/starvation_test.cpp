// No thread starves another. A starved call takes about a second, so these tests make so many that
// they could not end before the deadline.
#include <gtest/gtest.h>
#include <sched.h>

#include <atomic>

#include "promises/controlled_peer.hpp"
#include "promises/mirror.hpp"
#include "promises/proc.hpp"

namespace hv::test {
namespace {

TEST(AStreamingThread, StarvesNoOtherOnItsCq) {
  constexpr uint32_t kCalls = 300;
  constexpr uint32_t kLength = 64 << 10;
  Pair pair({.send_depth = 2 * kCalls, .recv_depth = kCalls, .cq_size = 1024, .bytes = kLength});
  Endpoint& self = pair.self;
  join(pair.peer, self, pair.peer.add_qp(), self.add_qp());
  std::atomic<uint64_t> streamed = 0;
  const auto end = Clock::now() + kDeadline;
  const std::jthread streamer([&](const std::stop_token& stop) {
    for (; !stop.stop_requested() && Clock::now() < end; ++streamed)
      ASSERT_EQ(self.execute({.op = kWrite, .length = kLength}), IBV_WC_SUCCESS);
  });
  for (uint32_t call = 0; call < kCalls; ++call) {
    // Each call meets the stream in full flow.
    ASSERT_TRUE(eventually([&, before = streamed.load()] { return streamed > before; }));
    self.receive({.qp = 1});
    self.post({.op = kWrite, .flags = 0, .qp = 1});
    ASSERT_EQ(ibv_req_notify_cq(self.cq, 1), 0);
    ASSERT_LT(Clock::now(), end) << "after " << call << " calls";
  }
}

void pin_process(int processor) {
  cpu_set_t only;
  CPU_ZERO(&only);
  CPU_SET(processor, &only);
  for (const std::string& thread : threads_of(getpid())) {
    const pid_t id = std::stoi(thread.substr(thread.rfind('/') + 1));
    require_zero(sched_setaffinity(id, sizeof only, &only), "sched_setaffinity");
  }
}

// The poller leaves its own background thread no time, so it must do all that a requester needs.
TEST(ARealTimePoller, StarvesNoRequest) {
  cpu_set_t allowed;
  require_zero(sched_getaffinity(0, sizeof allowed, &allowed), "sched_getaffinity");
  if (CPU_COUNT(&allowed) < 2) GTEST_SKIP() << "the requester needs a processor too";
  std::vector<int> processors;
  for (int i = 0; i < CPU_SETSIZE; ++i) {
    if (CPU_ISSET(i, &allowed)) processors.push_back(i);
  }
  const bool ran = Process().call([first = processors.front(), last = processors.back()] {
    constexpr uint32_t kMessages = 200;
    ControlledPeer target(Mirror::kOptions);
    Endpoint self(Mirror::kOptions);
    join(target, self);
    Mirror mirror(self);
    mirror.post_receives(target, kMessages, 0);
    pin_process(first);
    const bool real_time = target.call([last] {
      pin_process(last);
      const sched_param lowest{.sched_priority = 1};
      return sched_setscheduler(0, SCHED_FIFO, &lowest) == 0;
    });
    if (!real_time) return false;
    Occupied polling(target, Activity::kPolling);
    const auto end = Clock::now() + kDeadline;
    while (mirror.messages() < kMessages && Clock::now() < end) {
      mirror.send(8);
      mirror.add(mirror.send(mirror.any_length()));
      mirror.any_copy();
    }
    EXPECT_EQ(mirror.messages(), kMessages);
    polling.finish(mirror.messages());
    mirror.expect_same(target);
    return true;
  });
  if (!ran) GTEST_SKIP() << "SCHED_FIFO is not allowed";
}

}  // namespace
}  // namespace hv::test
