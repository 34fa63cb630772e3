// Several contexts, threads and processes at once.
#include <arpa/inet.h>
#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <functional>

#include "support/peer.hpp"

namespace hv::test {
namespace {

constexpr uint32_t kThreads = 3;

void in_threads(const std::function<void(uint32_t)>& work) {
  std::array<std::jthread, kThreads> threads;
  for (uint32_t index = 0; index < kThreads; ++index) {
    threads[index] = std::jthread([&work, index] { EXPECT_NO_THROW(work(index)); });
  }
}

void exchange(const Endpoint& from, const Endpoint& to, size_t to_qp = 0) {
  for (const uint32_t length : {8U, 2 * kPage}) {
    fill(from.buffer.part(0, length), length);
    to.receive({.id = 1, .length = length, .offset = 2 * kPage, .qp = to_qp});
    from.post({.op = IBV_WR_RDMA_WRITE, .length = length, .remote_offset = 4 * kPage, .flags = 0});
    from.post({.op = IBV_WR_RDMA_READ,
               .length = length,
               .offset = 6 * kPage,
               .remote_offset = 4 * kPage,
               .flags = 0});
    EXPECT_EQ(from.execute({.length = length}), IBV_WC_SUCCESS);
    EXPECT_EQ(to.next_receive(), done(1));
    EXPECT_TRUE(holds(to.buffer.part(2 * kPage, length), length));
    EXPECT_TRUE(holds(from.buffer.part(6 * kPage, length), length));
  }
}

TEST(OneProcess, TwoContextsTalk) {
  Endpoint first;
  Endpoint second({.memory = Memory::kHeap});
  join(first, second);
  exchange(first, second);
  exchange(second, first);
}

TEST(OneProcess, TwoQpsOfAContextTalk) {
  Endpoint self({.recv_cq_size = 4});
  join(self, self, 0, self.add_qp());
  exchange(self, self, 1);
}

TEST(OneProcess, AQpTalksToItself) {
  Endpoint self({.recv_cq_size = 4});
  self.connect(self.card());
  exchange(self, self);
  // On the wire it has failed as the responder before its own NAK comes.
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_WRITE, .rkey = 0}),
            on_the_wire() ? IBV_WC_WR_FLUSH_ERR : IBV_WC_REM_ACCESS_ERR);
}

TEST(OneProcess, AKeyIsWorthNothingInAnotherContext) {
  Endpoint first;
  Endpoint second;
  join(first, second);
  first.aim_at(*first.mr);
  EXPECT_EQ(first.execute({.op = IBV_WR_RDMA_WRITE}), IBV_WC_REM_ACCESS_ERR);
}

TEST(OneProcess, ClosingOneContextLeavesTheOthersAndTheDeviceReopens) {
  Peer peer;
  for (int round = 0; round < 3; ++round) {
    auto earlier = std::make_unique<Endpoint>();
    Endpoint self;
    const size_t qp = peer.add_qp();
    join(peer, self, qp);
    earlier.reset();
    self.receive({.id = 1});
    EXPECT_EQ(peer.execute({.qp = qp}), IBV_WC_SUCCESS);
    EXPECT_EQ(self.next(), done(1));
  }
}

TEST(Threads, ShareAQpAndItsCq) {
  constexpr uint32_t kEach = 2000;
  Pair pair;
  const Endpoint& self = pair.self;
  std::vector<std::atomic<int>> seen(kThreads * kEach);
  std::atomic<uint32_t> completed = 0;
  const auto poll = [&] {
    std::array<ibv_wc, 4> entries{};
    const int count = ibv_poll_cq(self.cq, entries.size(), entries.data());
    for (int i = 0; i < count; ++i)
      seen.at(entries[i].wr_id) += entries[i].status == IBV_WC_SUCCESS;
    completed += count;
  };
  in_threads([&](uint32_t thread) {
    for (uint64_t id = thread * kEach; id < (thread + 1) * kEach; ++id) {
      const Request add{
          .op = IBV_WR_ATOMIC_FETCH_AND_ADD, .id = id, .offset = 8 * id, .compare_add = 1};
      ASSERT_TRUE(eventually([&] { return self.try_post(add) == 0 || (poll(), false); }));
    }
    EXPECT_TRUE(eventually([&] { return poll(), completed == seen.size(); }));
  });
  for (const auto& count : seen) ASSERT_EQ(count, 1);
  EXPECT_EQ(pair.peer.word(0), seen.size());
}

constexpr uint32_t kMessages = 1500;

// Sends kMessages of varying length. The immediate gives the number, and the number the content.
uint32_t length_of(uint32_t number) { return 1 + number * 37 % 200; }

void send_numbered(Endpoint& e, uint32_t first) {
  for (uint32_t n = 0; n < kMessages + 8; ++n) {
    if (n >= 8) require_zero(e.next().status, "sending");
    if (n >= kMessages) continue;
    const uint32_t number = first + n;
    fill(e.buffer.part(n % 8 * 256, length_of(number)), number + 1);
    e.post({.op = IBV_WR_SEND_WITH_IMM,
            .length = length_of(number),
            .offset = n % 8 * 256,
            .immediate = number});
  }
}

void post_slot(const Endpoint& self, uint64_t slot) {
  self.receive({.id = slot, .length = 256, .offset = 256 * slot});
}

// Checks one message, posts its buffer again and returns its number.
uint32_t take_numbered(const Endpoint& self) {
  const ibv_wc completion = self.next();
  require_zero(completion.status, "receiving");
  const uint32_t number = ntohl(completion.imm_data);
  EXPECT_EQ(completion.byte_len, length_of(number));
  EXPECT_TRUE(holds(self.buffer.part(256 * completion.wr_id, length_of(number)), number + 1));
  post_slot(self, completion.wr_id);
  return number;
}

void receive_in_threads(const Options& options) {
  Pair pair({}, options);
  for (uint64_t slot = 0; slot < 16; ++slot) post_slot(pair.self, slot);
  pair.peer.launch([](Endpoint& e) { send_numbered(e, 0); });
  std::vector<std::atomic<int>> seen(kMessages);
  in_threads([&](uint32_t) {
    for (uint32_t n = 0; n < kMessages / kThreads; ++n) ++seen.at(take_numbered(pair.self));
  });
  pair.peer.result();
  for (const auto& count : seen) ASSERT_EQ(count, 1);
}

TEST(Threads, ShareAReceiveQueue) { receive_in_threads({.mr_access = IBV_ACCESS_LOCAL_WRITE}); }
TEST(Threads, ShareAnSrq) { receive_in_threads({.srq_depth = 16}); }

TEST(Threads, OpenConnectAndCloseAtOnce) {
  in_threads([](uint32_t) {
    for (int round = 0; round < 10; ++round) {
      Endpoint first;
      Endpoint second;
      join(first, second);
      exchange(first, second);
    }
  });
}

TEST(Threads, CreateAndDestroyOnACqThatIsInUse) {
  Pair pair({}, {.srq_depth = 16});
  const Endpoint& self = pair.self;
  for (uint64_t slot = 0; slot < 16; ++slot) post_slot(self, slot);
  pair.peer.launch([](Endpoint& e) { send_numbered(e, 0); });
  in_threads([&](uint32_t thread) {
    for (uint32_t n = 0; thread == 0 && n < kMessages; ++n) ASSERT_EQ(take_numbered(self), n);
    for (int round = 0; thread != 0 && round < 50; ++round) {
      ibv_qp_init_attr initial = self.qp_init_attributes();
      const auto qp = own(ibv_create_qp(self.pd, &initial));
      const auto mr = register_memory(self.pd, self.buffer.all());
      EXPECT_EQ(ibv_resize_cq(self.cq, 32 << round % 4), 0);
    }
  });
  pair.peer.result();
}

void gather_from_many_senders(unsigned access) {
  std::array<Peer, 4> senders;
  Endpoint self({.srq_depth = 8, .cq_size = 8, .mr_access = access});
  for (uint64_t slot = 0; slot < 8; ++slot) post_slot(self, slot);
  for (Peer& sender : senders) join(sender, self, 0, self.add_qp());
  std::array<uint32_t, senders.size()> expected{};
  for (uint32_t i = 0; i < senders.size(); ++i) {
    expected[i] = i * kMessages;
    senders[i].launch([=](Endpoint& e) { send_numbered(e, i * kMessages); });
  }
  for (uint32_t n = 0; n < senders.size() * kMessages; ++n) {
    const uint32_t number = take_numbered(self);
    ASSERT_EQ(number, expected.at(number / kMessages)++);
  }
  for (Peer& sender : senders) sender.result();
}

TEST(Processes, ManySendIntoOneSrq) { gather_from_many_senders(kFullAccess); }
TEST(Processes, ManySendIntoOneLocalOnlySrq) { gather_from_many_senders(IBV_ACCESS_LOCAL_WRITE); }

TEST(Processes, ManyQpsBetweenTwoKeepTheirOwnMessages) {
  constexpr size_t kQps = 200;
  auto [peer, self] = Pair();
  for (size_t qp = 1; qp < kQps; ++qp) join(peer, self, peer.add_qp(), self.add_qp());
  for (size_t qp = 0; qp < kQps; ++qp) self.receive({.id = qp, .qp = qp});
  for (size_t qp = kQps; qp-- > 0;) {
    ASSERT_EQ(peer.execute({.qp = qp}), IBV_WC_SUCCESS);
    const ibv_wc completion = self.next();
    ASSERT_EQ(completion, done(qp));
    ASSERT_EQ(completion.qp_num, self.qp(qp)->qp_num);
  }
}

}  // namespace
}  // namespace hv::test
