// Who has UDP port 4791, and when; and packets for peers that share no memory with us.
#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <thread>

#include "os/fd.hpp"
#include "support/peer.hpp"
#include "wire/address.hpp"

namespace hv::test {
namespace {

const Request kLongWrite{.op = IBV_WR_RDMA_WRITE, .length = 3 * kPage};

// Empty if the port is in use.
os::Fd take_port(const os::Address& address) {
  os::Fd fd(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const sockaddr_storage name = address.with_port(4791);
  return bind(fd.get(), reinterpret_cast<const sockaddr*>(&name), sizeof name) == 0 ? std::move(fd)
                                                                                    : os::Fd();
}

TEST(Port, IsOpenOnlyWhileAQpUsesTheWire) {
  const os::Address address = move_device_to_private_address();
  Endpoint self;
  EXPECT_TRUE(take_port(address));
  self.connect(self.card());
  EXPECT_FALSE(take_port(address));
  ASSERT_EQ(set_state(self.qp(), IBV_QPS_RESET), 0);
  EXPECT_TRUE(take_port(address));
}

TEST(Port, StaysClosedForPeersOnThisHost) {
  const os::Address address = move_device_to_private_address();
  unsetenv("HOSTVERBS_WIRE");
  const Pair connected;
  Endpoint datagrams({.type = IBV_QPT_UD});
  datagrams.connect(datagrams.card());
  EXPECT_TRUE(take_port(address));
}

TEST(Port, ThatIsTakenGetsOneLine) {
  const os::Fd taken = take_port(move_device_to_private_address());
  Endpoint self;
  self.connect(self.card(), 0, IBV_QPS_INIT);
  testing::internal::CaptureStderr();
  for (int i = 0; i < 2; ++i) {
    EXPECT_EQ(self.transition(IBV_QPS_RTR, self.card()).apply(self.qp()), EADDRINUSE);
  }
  const std::string said = testing::internal::GetCapturedStderr();
  EXPECT_EQ(std::ranges::count(said, '\n'), 1);
  EXPECT_NE(said.find("UDP port 4791"), std::string::npos);
}

TEST(Port, IsSharedByProcessesThatComeAndGo) {
  move_device_to_private_address();
  std::array<Peer, 12> peers;
  Endpoint self;
  for (size_t i = 0; i < peers.size(); ++i) {
    join(peers[i], self, 0, i == 0 ? 0 : self.add_qp());
    // The earliest go, which changes the others' places among the sockets.
    if (i >= 4) i % 2 == 0 ? peers[i - 4].finish() : peers[i - 4].kill();
    for (size_t live = i < 4 ? 0 : i - 3; live <= i; ++live) {
      Request write = kLongWrite;
      write.qp = live;
      ASSERT_EQ(self.execute(write), IBV_WC_SUCCESS);
      ASSERT_EQ(peers[live].execute(kLongWrite), IBV_WC_SUCCESS);
    }
  }
}

TEST(Port, ServesTheOthersWhileOneOfItsProcessesIsStopped) {
  move_device_to_private_address();
  std::array<Peer, 6> peers;
  Endpoint self;
  join(peers[0], self);
  const Stopped stopped(peers[0]);
  for (Peer& peer : std::span(peers).subspan(1)) {
    join(peer, self, 0, self.add_qp());
    EXPECT_EQ(peer.execute(kLongWrite), IBV_WC_SUCCESS);
  }
}

// A duplicate of the process's UDP socket. Empty if the kernel gives none.
os::Fd udp_socket_of(pid_t pid) {
  const os::Fd process(static_cast<int>(syscall(SYS_pidfd_open, pid, 0)));
  for (int number = 0; number < 256; ++number) {
    os::Fd fd(static_cast<int>(syscall(SYS_pidfd_getfd, process.get(), number, 0)));
    int protocol = 0;
    socklen_t size = sizeof protocol;
    getsockopt(fd.get(), SOL_SOCKET, SO_PROTOCOL, &protocol, &size);
    if (protocol == IPPROTO_UDP) return fd;
  }
  return {};
}

void expect_service_after_a_death(bool socket_closes_late) {
  move_device_to_private_address();
  std::array<Peer, 6> peers;
  Endpoint self;
  for (size_t i = 0; i < peers.size(); ++i) join(peers[i], self, 0, i == 0 ? 0 : self.add_qp());
  os::Fd socket = socket_closes_late ? udp_socket_of(peers[0].pid()) : os::Fd();
  if (socket_closes_late && !socket) GTEST_SKIP() << "needs pidfd_getfd";
  // The last socket takes the first one's index. Whoever a stray packet reaches may be stopped.
  const std::array<Stopped, 4> stopped{Stopped(peers[1]), Stopped(peers[2]), Stopped(peers[3]),
                                       Stopped(peers[4])};
  peers[0].kill();
  // Long enough for the discovery that the death starts to end.
  if (socket) std::this_thread::sleep_for(8 * kGlance);
  socket = {};
  EXPECT_EQ(peers[5].execute(kLongWrite), IBV_WC_SUCCESS);
}

TEST(Port, ServesTheOthersWhenOneLeavesWhileAnotherIsStopped) {
  expect_service_after_a_death(false);
}

// A dying process may lose its processor between closing its Unix sockets and its UDP socket.
TEST(Port, ServesTheOthersWhenTheSocketOfOneThatDiedClosesLate) {
  expect_service_after_a_death(true);
}

// No running process has ever had an answer from the one that leaves, and our socket takes its
// index.
void expect_service_after_a_stopped_one_leaves(void (*leave)(Peer&)) {
  move_device_to_private_address();
  std::array<Peer, 8> peers;
  for (Peer& peer : peers) peer.connect(peer.card());
  for (Peer& peer : peers) peer.stop();
  Endpoint self;
  self.connect(self.card());
  std::this_thread::sleep_for(8 * kGlance);  // Long enough for our discoveries to end.
  leave(peers[0]);
  EXPECT_EQ(self.execute(kLongWrite), IBV_WC_SUCCESS);
}

TEST(Port, ServesANewProcessWhenAStoppedOneIsKilled) {
  expect_service_after_a_stopped_one_leaves([](Peer& peer) { peer.kill(); });
}

TEST(Port, ServesANewProcessWhenAStoppedOneResumesAndClosesItsSocket) {
  expect_service_after_a_stopped_one_leaves([](Peer& peer) {
    peer.launch([](Endpoint& endpoint) { return set_state(endpoint.qp(), IBV_QPS_RESET); });
    peer.resume();
    EXPECT_EQ(peer.result<int>(), 0);
  });
}

TEST(Port, OfAnotherProcessIsNoWayIn) {
  const os::Address address = move_device_to_private_address();
  Peer sender({.type = IBV_QPT_UD});
  unsetenv("HOSTVERBS_WIRE");
  Endpoint confined({.type = IBV_QPT_UD});
  confined.connect(confined.card());
  confined.receive({.id = 1});
  EXPECT_TRUE(take_port(address));
  sender.connect(confined.card());
  EXPECT_EQ(sender.execute({}), IBV_WC_SUCCESS);
  EXPECT_TRUE(stays_empty(confined.cq));
}

TEST(BothLinks, ServeOneSrqAndOneCq) {
  move_device_to_private_address();
  unsetenv("HOSTVERBS_WIRE");
  Peer neighbour;
  // A sandbox that refuses process_vm_writev leaves it only packets.
  Process sandboxed;
  auto* remote = sandboxed.call([] {
    std::array<sock_filter, 5> program{
        {{BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
         {BPF_JMP | BPF_JEQ, 2, 0, SYS_process_vm_readv},
         {BPF_JMP | BPF_JEQ, 1, 0, SYS_process_vm_writev},
         {BPF_RET, 0, 0, SECCOMP_RET_ALLOW},
         {BPF_RET, 0, 0, SECCOMP_RET_ERRNO | EPERM}}};
    const sock_fprog filter{program.size(), program.data()};
    require_zero(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "no_new_privs");
    require_zero(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), "seccomp");
    return keep(std::make_unique<Endpoint>(Options{.memory = Memory::kStack})).get();
  });
  Endpoint self({.srq_depth = 4, .memory = Memory::kHeap});
  join(neighbour, self);
  const size_t qp = self.add_qp();
  self.connect(sandboxed.call([=] { return remote->card(); }), qp);
  sandboxed.call([=, card = self.card(qp)] { remote->connect(card); });

  for (uint32_t seed = 1; seed < 20; ++seed) {
    self.receive({.id = seed});
    if (seed % 2 == 0) {
      neighbour.fill(0, 100, seed);
      ASSERT_EQ(neighbour.execute({.length = 100}), IBV_WC_SUCCESS);
    } else {
      sandboxed.call([=] {
        fill(remote->buffer.part(0, 100), seed);
        EXPECT_EQ(remote->execute({.length = 100}), IBV_WC_SUCCESS);
      });
    }
    EXPECT_EQ(self.next(), done(seed));
    EXPECT_TRUE(holds(self.buffer.part(0, 100), seed));
  }
  fill(self.buffer.all(), 7);
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_WRITE, .length = 16 * kPage, .qp = qp}),
            IBV_WC_SUCCESS);
  EXPECT_TRUE(sandboxed.call([=] {
    remote->add_qp();  // Its lock shows TSan an order that otherwise runs through the peer.
    return holds(remote->buffer.all(), 7);
  }));
}

}  // namespace
}  // namespace hv::test
