// A process that is stopped or killed, at whatever instruction, harms only its own connections.
#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <sys/ptrace.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstring>
#include <map>
#include <random>

#include "promises/controlled_peer.hpp"

namespace hv::test {
namespace {

// A message's number, in its immediate, gives its length and content.
Request message(const Endpoint& sender, uint32_t number) {
  const uint32_t length = number % 2 == 0 ? 16 : 200;
  fill(sender.buffer.part(0, length), number + 1);
  return {.op = IBV_WR_SEND_WITH_IMM, .length = length, .immediate = number};
}

void flood(const Endpoint& e, uint32_t first, uint32_t count) {
  for (uint32_t number = first; number < first + count; ++number) {
    require_zero(e.execute(message(e, number)), "a send");
    if (number % 4 != 0) continue;
    require_zero(e.execute({.op = kAdd, .offset = kPage, .compare_add = 1}), "an atomic");
    require_zero(e.execute({.op = kWrite, .length = 256, .remote_offset = kPage}), "a write");
  }
}

// A target whose connections share one SRQ and one CQ. The first is to a healthy neighbour.
struct Server {
  static constexpr uint32_t kDepth = 256;

  Server() {
    join(neighbour, self);
    for (uint64_t slot = 0; slot < kDepth; ++slot) post(slot);
  }

  size_t admit(Peer& client) {
    const size_t qp = self.add_qp();
    join(client, self, 0, qp);
    client([](Endpoint& e) { flood(e, 0, 2); });
    await(qp, 2);
    return qp;
  }

  void post(uint64_t slot) const {
    const ibv_sge sge{address_of(recv_area.data()) + 256 * slot, 256, recv_area_mr->lkey};
    require_zero(self.try_receive({.id = slot}, {sge}), "ibv_post_srq_recv");
  }

  // Each connection's messages must be whole, and in order.
  void take() {
    const ibv_wc completion = self.next();
    if (completion.wr_id == kDepth) {
      own_status = completion.status;
      return;
    }
    if (completion.status == IBV_WC_SUCCESS) {
      const uint32_t number = received[completion.qp_num]++;
      EXPECT_EQ(ntohl(completion.imm_data), number);
      EXPECT_TRUE(holds(recv_area.part(256 * completion.wr_id, completion.byte_len), number + 1));
    }
    post(completion.wr_id);
  }

  void await(size_t qp, uint32_t count) {
    while (received[self.qp(qp)->qp_num] < count) take();
  }

  ibv_wc_status write_on(size_t qp) {
    own_status.reset();
    self.post({.op = kWrite, .id = kDepth, .remote_offset = 2 * kPage, .qp = qp});
    while (!own_status) take();
    return *own_status;
  }

  // Polls, posts, and has the neighbour complete a message through the shared queues.
  void serve_the_neighbour() {
    neighbour.post(message(neighbour, sent++));
    await(0, sent);
    EXPECT_EQ(neighbour.next(), done(0));
    EXPECT_EQ(write_on(0), IBV_WC_SUCCESS);
  }

  // Calls that revoke nothing which the other clients use.
  void manage_other_objects() const {
    const Buffer pages(2 * kPage);
    register_memory(self.pd, pages.all()).reset();
    ibv_qp_init_attr initial = self.qp_init_attributes();
    EXPECT_EQ(refusal(ibv_create_qp(self.pd, &initial)), 0);
  }

  Endpoint neighbour;
  Endpoint self{{.srq_depth = kDepth, .cq_size = 2 * kDepth}};
  Buffer recv_area{256 * kDepth};
  Owned<ibv_mr> recv_area_mr = register_memory(self.pd, recv_area.all(), IBV_ACCESS_LOCAL_WRITE);
  std::map<uint32_t, uint32_t> received;
  std::optional<ibv_wc_status> own_status;
  uint32_t sent = 0;
};

TEST(StoppedTarget, StillServesReadsAndWrites) {
  auto [peer, self] = Pair({.memory = Memory::kHeap});
  EXPECT_EQ(self.execute({.op = kWrite}), IBV_WC_SUCCESS);
  // A region that the requester has never used, with partial pages at both ends.
  self.aim_at(peer.expose(5, 8 * kPage));
  const Stopped stopped(peer);
  fill(self.buffer.part(0, 8 * kPage), 1);
  EXPECT_EQ(self.execute({.op = kWrite, .length = 8 * kPage}), IBV_WC_SUCCESS);
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_READ, .length = 8 * kPage, .offset = 8 * kPage}),
            IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(self.buffer.part(8 * kPage, 8 * kPage), 1));
}

TEST(StoppedTarget, ServesAFileRegisteredAfterTheConnection) {
  auto [peer, self] = Pair();
  EXPECT_EQ(self.execute({.op = kWrite}), IBV_WC_SUCCESS);
  self.aim_at(peer([](Endpoint& e) {
    const Bytes file = keep(std::make_unique<Buffer>(4 * kPage, Memory::kSharedFile))->all();
    fill(file, 1);
    return *keep(register_memory(e.pd, file));
  }));
  const Stopped stopped(peer);
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_READ, .length = 4 * kPage}), IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(self.buffer.part(0, 4 * kPage), 1));
}

TEST(StoppedTarget, FindsItsMessagesAndTheirEventWhenItResumes) {
  auto [peer, self] = Pair();
  EXPECT_EQ(self.execute({.op = kWrite}), IBV_WC_SUCCESS);
  peer.receive({.id = 1});
  ASSERT_EQ(peer([](Endpoint& e) { return ibv_req_notify_cq(e.cq, 0); }), 0);
  {
    const Stopped stopped(peer);
    EXPECT_EQ(self.execute({}), IBV_WC_SUCCESS);
  }
  EXPECT_TRUE(peer([](Endpoint& e) { return readable(e.channel->fd, kDeadline); }));
  EXPECT_EQ(peer.next(), done(1));
}

TEST(StoppedRequester, AtRandomMomentsBlocksNobody) {
  constexpr uint32_t kBurst = 100;
  Peer client;
  Server server;
  const size_t qp = server.admit(client);
  std::mt19937 random(1);
  for (uint32_t first = 2; first < 100 * kBurst; first += kBurst) {
    client.launch([first, delay = 5000 + random() % 50'000](Endpoint& e) {
      signal_myself_in(SIGSTOP, static_cast<long>(delay));
      flood(e, first, kBurst);
    });
    client.await_stop();
    for (int i = 0; i < 3; ++i) server.serve_the_neighbour();
    EXPECT_EQ(server.write_on(qp), IBV_WC_SUCCESS);
    server.manage_other_objects();
    client.resume();
    server.await(qp, first + kBurst);
    client.result();
  }
}

TEST(StoppedRequester, AtEachInstructionOfASendBlocksNobody) {
  // A rival at every instruction would keep a lock-free loop from ever getting further.
  constexpr uint32_t kStride = 8;
  constexpr uint32_t kMaxSteps = 1500;
  const Shared<std::atomic<uint32_t>> posted;
  Peer client;
  Server server;
  const size_t qp = server.admit(client);
  for (uint32_t number = 2; number < 2 + 2 * kStride; ++number) {
    if (ptrace(PTRACE_SEIZE, client.pid(), 0, 0) != 0) GTEST_SKIP() << "ptrace is not allowed";
    client.launch([number, flag = posted.get()](Endpoint& e) {
      ibv_send_wr wr = e.work_request(message(e, number));
      ibv_sge sge = e.sge(0, message(e, number).length);
      wr.sg_list = &sge;
      wr.num_sge = 1;
      ibv_send_wr* bad = nullptr;
      ibv_qp* sender = e.qp();
      raise(SIGSTOP);
      const int error = ibv_post_send(sender, &wr, &bad);
      *flag = number;
      EXPECT_EQ(error, 0);
      EXPECT_EQ(e.next(), done(0));
    });
    client.await_stop();
    for (uint32_t steps = 0; steps < kMaxSteps && *posted.get() != number; ++steps) {
      ASSERT_TRUE(step(client.pid()));
      if (steps % kStride == number / 2 % kStride) server.serve_the_neighbour();
    }
    ASSERT_EQ(ptrace(PTRACE_DETACH, client.pid(), 0, 0), 0);
    server.await(qp, number + 1);
    client.result();
  }
}

// The client is stopped inside a long write, and the target revokes the region or the QP.
void revoke_under_a_stopped_requester(bool region, bool kill) {
  constexpr uint32_t kLength = 4 << 20;
  Peer client({.bytes = kLength});
  Server server;
  const size_t qp = server.admit(client);
  const Buffer file(kLength, Memory::kSharedFile);
  auto mr = register_memory(server.self.pd, file.all());
  client.launch([target = *mr](Endpoint& e) {
    e.aim_at(target);
    fill(e.buffer.all(), 1);
    EXPECT_EQ(e.execute({.op = kWrite, .length = kLength}), IBV_WC_SUCCESS);
    signal_myself_in(SIGSTOP, 50'000);
    e.post({.op = kWrite, .length = kLength});
  });
  client.await_stop();

  std::jthread revoker([&] {
    if (region) mr.reset();
    if (!region) require_zero(set_state(server.self.qp(qp), IBV_QPS_ERR), "entering ERR");
    fill(file.all(), 0);
  });
  std::this_thread::sleep_for(kGlance);
  server.serve_the_neighbour();
  if (kill) {
    client.kill();
  } else {
    client.resume();
    client.result();
  }
  revoker.join();
  EXPECT_TRUE(holds(file.all(), 0));
}

TEST(StoppedRequester, DelaysDeregistrationUntilItResumes) {
  revoke_under_a_stopped_requester(true, false);
}
TEST(StoppedRequester, DelaysDeregistrationUntilItDies) {
  revoke_under_a_stopped_requester(true, true);
}
TEST(StoppedRequester, DelaysQpErrorUntilItResumes) {
  revoke_under_a_stopped_requester(false, false);
}
TEST(StoppedRequester, DelaysQpErrorUntilItDies) { revoke_under_a_stopped_requester(false, true); }

TEST(StoppedRequester, DoesNotLetAResizeHoldUpOtherConnections) {
  constexpr uint32_t kLength = 4 << 20;
  Peer client({.bytes = kLength});
  Server server;
  server.admit(client);
  const Buffer file(kLength, Memory::kSharedFile);
  const auto mr = register_memory(server.self.pd, file.all());
  client.launch([target = *mr](Endpoint& e) {
    e.aim_at(target);
    signal_myself_in(SIGSTOP, 50'000);
    e.post({.op = kWrite, .length = kLength});
  });
  client.await_stop();
  const std::jthread resizer([&] { EXPECT_EQ(ibv_resize_cq(server.self.cq, 4096), 0); });
  std::this_thread::sleep_for(kGlance);
  server.serve_the_neighbour();
  client.kill();
}

TEST(StoppedRequester, DelaysNothingWhileItIsIdle) {
  auto [peer, self] = Pair();
  EXPECT_EQ(peer.execute({.op = kWrite}), IBV_WC_SUCCESS);
  const Stopped stopped(peer);
  EXPECT_EQ(ibv_dereg_mr(self.mr.release()), 0);
  EXPECT_EQ(set_state(self.qp(), IBV_QPS_ERR), 0);
  EXPECT_EQ(ibv_destroy_qp(self.links[0].qp.release()), 0);
}

TEST(KilledRequester, AtRandomMomentsHarmsOnlyItsOwnConnection) {
  std::array<Peer, 30> clients;
  Server server;
  std::mt19937 random(2);
  for (Peer& client : clients) {
    const size_t qp = server.admit(client);
    client.launch([delay = 5000 + random() % 50'000](Endpoint& e) {
      signal_myself_in(SIGKILL, static_cast<long>(delay));
      flood(e, 2, Server::kDepth / 2);
    });
    client.await_kill();
    server.serve_the_neighbour();
    // It may have died in the middle of an atomic on this word.
    EXPECT_EQ(server.neighbour.execute({.op = kAdd, .offset = kPage}), IBV_WC_SUCCESS);
    EXPECT_EQ(server.write_on(qp), IBV_WC_RETRY_EXC_ERR);
    server.serve_the_neighbour();
    server.self.links[qp].qp.reset();
  }

  // No SRQ entry or CQ slot went down with them.
  for (uint32_t i = 0; i < Server::kDepth && server.self.try_receive({}) == 0; ++i) continue;
  for (uint32_t i = 0; i < Server::kDepth; ++i) {
    ASSERT_EQ(server.neighbour.execute({}), IBV_WC_SUCCESS) << "entry " << i;
  }
  for (uint32_t i = 0; i < Server::kDepth; ++i)
    ASSERT_EQ(server.self.next().status, IBV_WC_SUCCESS);
}

TEST(KilledTarget, FailsEveryKindOfRequest) {
  constexpr std::array kOps{IBV_WR_SEND, kWrite, IBV_WR_RDMA_READ, kAdd};
  auto [peer, self] = Pair({.timeout = 14});
  for (size_t qp = 0; qp < kOps.size(); ++qp) {
    join(peer, self, peer.add_qp(), self.add_qp());
    for (int i = 0; i < 2; ++i) peer.receive({.qp = qp});
    EXPECT_EQ(self.execute({.op = kOps[qp], .qp = qp}), IBV_WC_SUCCESS);
  }
  peer.kill();
  for (size_t qp = 0; qp < kOps.size(); ++qp) {
    self.post({.op = kOps[qp], .id = 1, .qp = qp});
    self.post({.op = kOps[qp], .id = 2, .qp = qp});
    EXPECT_EQ(self.next(), failed(1, IBV_WC_RETRY_EXC_ERR));
    EXPECT_EQ(self.next(), flushed(2));
  }
}

TEST(KilledTarget, InTheMiddleOfAStreamGivesRetryExceeded) {
  std::array<Peer, 10> targets;
  Endpoint self;
  for (Peer& target : targets) {
    const size_t qp = self.add_qp();
    join(target, self, 0, qp);
    target.start([] { signal_myself_in(SIGKILL, 1'000'000); });
    ibv_wc_status status = IBV_WC_SUCCESS;
    for (const auto end = Clock::now() + kDeadline;
         status == IBV_WC_SUCCESS && Clock::now() < end;) {
      status = self.execute({.op = kWrite, .length = 2 * kPage, .qp = qp});
    }
    EXPECT_EQ(status, IBV_WC_RETRY_EXC_ERR);
    target.await_kill();
  }
}

TEST(KilledTarget, WakesARequesterThatWaitsForAReceive) {
  auto [peer, self] = Pair();
  ASSERT_EQ(ibv_req_notify_cq(self.cq, 0), 0);
  self.post({.id = 1});
  EXPECT_TRUE(stays_empty(self.cq));
  peer.kill();
  EXPECT_TRUE(readable(self.channel->fd, kDeadline));
  EXPECT_EQ(self.next(), failed(1, IBV_WC_RETRY_EXC_ERR));
}

TEST(KilledTarget, IsNotMistakenForAThreadThatEnded) {
  Process peer;
  Endpoint* remote = peer.call([] {
    std::unique_ptr<Endpoint> made;
    std::jthread([&] { made = std::make_unique<Endpoint>(); }).join();
    return keep(std::move(made)).get();
  });
  Endpoint self;
  self.connect(peer.call([=] { return remote->card(); }));
  peer.call([remote, card = self.card()] { remote->connect(card); });
  EXPECT_EQ(self.execute({.op = kWrite}), IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace hv::test
