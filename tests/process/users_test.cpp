// Who is sent a process's segment. The library would not take a stranger's, so these tests stand in
// for the peer, and look at the messages themselves.
#include <gtest/gtest.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "promises/proc.hpp"
#include "promises/restrictions.hpp"
#include "support/peer.hpp"

namespace hv::test {
namespace {

constexpr unsigned kQpIndexBits = 14;

// -1 on failure. `attach` is bind or connect.
template <class Attach>
int socket_of_block(uint32_t block, Attach attach) {
  sockaddr_un name{.sun_family = AF_UNIX};
  const size_t length = ("hostverbs/qp/" + std::to_string(block)).copy(name.sun_path + 1, 32);
  const int made = socket(AF_UNIX, SOCK_SEQPACKET, 0);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  if (attach(made, reinterpret_cast<sockaddr*>(&name), size) == 0) return made;
  close(made);
  return -1;
}

// Answers the Hello with a copy of it. True if that, or the message after it, has a descriptor.
bool is_sent_a_segment(int peer) {
  const int on = 1;
  std::array<char, 256> bytes{};
  iovec data{bytes.data(), bytes.size()};
  msghdr hello{.msg_iov = &data, .msg_iovlen = 1};
  msghdr next = hello;
  const ssize_t size = recvmsg(peer, &hello, 0);
  // With this option the kernel says who sends.
  require_zero(setsockopt(peer, SOL_SOCKET, SO_PASSCRED, &on, sizeof on), "SO_PASSCRED");
  require(size > 0 && send(peer, bytes.data(), size, 0) == size, "answering the Hello");
  const int off = 0;
  require_zero(setsockopt(peer, SOL_SOCKET, SO_PASSCRED, &off, sizeof off), "SO_PASSCRED");
  require(recvmsg(peer, &next, 0) > 0, "recvmsg");
  close(peer);
  return ((hello.msg_flags | next.msg_flags) & MSG_CTRUNC) != 0;
}

bool a_listener_is_sent_a_segment(void (*after_listening)()) {
  Process holder;
  const auto [listener, block] = holder.call([] {
    for (int free = 1; free < 1000; ++free) {
      const int made = socket_of_block(free, bind);
      if (made >= 0 && listen(made, 1) == 0) return std::array{made, free};
    }
    throw std::runtime_error("no block is free");
  });
  holder.call(after_listening);
  holder.start([fd = listener] { return is_sent_a_segment(accept(fd, nullptr, nullptr)); });
  Endpoint self;
  Card remote = self.card();
  remote.qpn = block << kQpIndexBits;
  self.connect(remote, 0, IBV_QPS_RTR);
  return holder.result<bool>();
}

struct ChangeOfUser : testing::Test {
  void SetUp() override {
    if (geteuid() != 0) GTEST_SKIP() << "only root can become another user";
  }
};

TEST_F(ChangeOfUser, AListenerGetsTheSegmentOnlyWhileItIsOfOurUser) {
  EXPECT_TRUE(a_listener_is_sent_a_segment([] {}));
  EXPECT_FALSE(a_listener_is_sent_a_segment(become_nobody));
}

// In a new user namespace every user has the same id.
TEST_F(ChangeOfUser, OneThatLooksLikeOursInANamespaceGetsNoSegment) {
  Process stranger;
  stranger.call(&become_nobody);
  if (stranger.call([] { return unshare(CLONE_NEWUSER); }) != 0) GTEST_SKIP() << "no namespaces";
  const uint32_t qpn = stranger.call([] { return keep(std::make_unique<Endpoint>())->card().qpn; });
  EXPECT_FALSE(is_sent_a_segment(socket_of_block(qpn >> kQpIndexBits, connect)));
}

TEST_F(ChangeOfUser, AfterOpeningLeavesAPeerThatTalksByPackets) {
  Peer peer;
  Endpoint self;
  peer.call(&become_nobody);
  join(self, peer);
  fill(self.buffer.all(), 1);
  EXPECT_EQ(self.execute({.op = kWrite, .length = 16 * kPage}), IBV_WC_SUCCESS);
  EXPECT_TRUE(peer.holds(0, 16 * kPage, 1));
  EXPECT_EQ(peer.execute({.op = IBV_WR_RDMA_READ}), IBV_WC_SUCCESS);
  EXPECT_TRUE(disjoint(memfds_of(getpid()), memfds_of(peer.pid())));
}

// Until its Hello comes, the QP cannot know which link it is on.
TEST_F(ChangeOfUser, ByAPeerThatIsLateChangesNoResult) {
  Peer peer;
  Endpoint self;
  peer.call(&become_nobody);
  const Card card = peer.card();
  {
    const Stopped stopped(peer);
    self.connect(card);
    fill(self.buffer.all(), 1);
    self.post({.op = kWrite, .id = 1});
  }
  peer.connect(self.card());
  EXPECT_EQ(self.next(), done(1));
  EXPECT_TRUE(peer.holds(0, 8, 1));
}

TEST_F(ChangeOfUser, ByBothToTheSameOneLetsThemShareMemory) {
  Peer one;
  Peer other;
  one.call(&become_nobody);
  other.call(&become_nobody);
  join(one, other);
  EXPECT_EQ(one.execute(kSmallWrite), IBV_WC_SUCCESS);
  EXPECT_FALSE(disjoint(memfds_of(one.pid()), memfds_of(other.pid())));
}

}  // namespace
}  // namespace hv::test
