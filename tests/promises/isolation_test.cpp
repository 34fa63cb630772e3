// Who shares memory with a process: not another user, not its own child, and nobody on trust.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <random>
#include <vector>

#include "promises/proc.hpp"
#include "promises/restrictions.hpp"
#include "support/peer.hpp"

namespace hv::test {
namespace {

const Options kImpatient{.timeout = 8, .retry_cnt = 1, .rnr_retry = 1, .min_rnr_timer = 1};

Endpoint* open_in(Process& process, const Options& options) {
  return process.call([=] { return keep(std::make_unique<Endpoint>(options)).get(); });
}

void make_nobody(Process& process) {
  process.call([] {
    become_nobody();
    prctl(PR_SET_DUMPABLE, 1);  // As exec would.
  });
}

TEST(Users, TwoDifferentOnesTalkButShareNoMemory) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can become another user";
  Process stranger;
  make_nobody(stranger);
  Endpoint* remote = open_in(stranger, {});
  Endpoint* datagrams = open_in(stranger, {.type = IBV_QPT_UD});
  Endpoint self;
  self.connect(stranger.call([=] { return remote->card(); }));
  stranger.call([=, card = self.card()] { remote->connect(card); });
  fill(self.buffer.all(), 1);
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_WRITE, .length = 16 * kPage}), IBV_WC_SUCCESS);
  stranger.call([=] {
    EXPECT_TRUE(holds(remote->buffer.all(), 1));
    EXPECT_EQ(remote->execute({.op = IBV_WR_RDMA_READ, .rkey = 0}), IBV_WC_REM_ACCESS_ERR);
  });

  Endpoint receiver({.type = IBV_QPT_UD});
  receiver.connect(receiver.card());
  receiver.receive({.id = 1});
  stranger.call([=, card = receiver.card()] {
    datagrams->connect(card);
    EXPECT_EQ(datagrams->execute({}), IBV_WC_SUCCESS);
  });
  EXPECT_EQ(receiver.next(), done(1));
  EXPECT_TRUE(disjoint(memfds_of(getpid()), memfds_of(stranger.pid())));
}

TEST(Users, TwoProcessesOfAnUnprivilegedOneTalk) {
  std::array<Process, 2> processes;
  std::array<Endpoint*, 2> ends{};
  std::array<Card, 2> cards{};
  for (const size_t i : {0, 1}) {
    if (geteuid() == 0) make_nobody(processes[i]);
    ends[i] = open_in(processes[i], {.memory = Memory::kHeap});
    cards[i] = processes[i].call([=] { return ends[i]->card(); });
  }
  for (const size_t i : {0, 1}) processes[i].call([=] { ends[i]->connect(cards[1 - i]); });
  processes[0].call([=] {
    fill(ends[0]->buffer.all(), 1);
    EXPECT_EQ(ends[0]->execute({.op = IBV_WR_RDMA_WRITE, .length = 16 * kPage}), IBV_WC_SUCCESS);
  });
  EXPECT_TRUE(processes[1].call([=] { return holds(ends[1]->buffer.all(), 1); }));
}

TEST(Fork, AChildHoldsNoneOfItsParentsSegmentsOrNames) {
  auto [peer, self] = Pair();
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
  await_greetings(peer.pid());
  Process child;
  child.call([] {});
  EXPECT_FALSE(socket_names_of(getpid()).empty());
  EXPECT_TRUE(socket_names_of(child.pid()).empty());
  for (const Mapping& mapping : mappings_of(child.pid())) {
    EXPECT_FALSE(is_memfd(mapping.name) && mapping.permissions.ends_with('s')) << mapping.name;
  }
}

TEST(Fork, AChildCannotUseOrHarmItsParentsObjects) {
  Pair pair;
  Endpoint& self = pair.self;
  fill(self.buffer.part(kPage, 8), 1);
  self.receive({.id = 1});
  EXPECT_EQ(pair.peer.execute({}), IBV_WC_SUCCESS);
  Process().call([&self] {
    ibv_wc completion{};
    EXPECT_NE(self.try_post({.op = IBV_WR_RDMA_WRITE, .offset = kPage}), 0);
    EXPECT_NE(self.try_receive({}), 0);
    EXPECT_LE(ibv_poll_cq(self.cq, 1, &completion), 0);
    EXPECT_NE(set_state(self.qp(), IBV_QPS_ERR), 0);
    EXPECT_EQ(ibv_reg_mr(self.pd, self.buffer.data(), kPage, 0), nullptr);
    // Exit handlers do this; whatever these return, they must not reach the parent.
    ibv_destroy_qp(self.qp());
    ibv_destroy_cq(self.cq);
    ibv_destroy_comp_channel(self.channel);
    ibv_dereg_mr(self.mr);
    ibv_dealloc_pd(self.pd);
    ibv_close_device(self.context);
  });
  EXPECT_TRUE(pair.peer.untouched());
  EXPECT_EQ(self.next(), done(1));
  EXPECT_EQ(pair.peer.execute({.op = IBV_WR_RDMA_READ, .remote_offset = kPage}), IBV_WC_SUCCESS);
  EXPECT_TRUE(pair.peer.holds(0, 8, 1));
}

TEST(Fork, AChildOpensTheDeviceAfreshAndTalksToItsParent) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "the sanitizer cannot start a thread in the child of a process with threads";
#endif
  EXPECT_EQ(ibv_fork_init(), 0);
  Endpoint self;
  Process child;
  Endpoint* remote = open_in(child, {});
  const Card card = child.call([=] { return remote->card(); });
  EXPECT_NE(card.qpn, self.card().qpn);
  self.connect(card);
  self.receive({.id = 1});
  child.call([remote, parent = self.card()] {
    remote->connect(parent);
    EXPECT_EQ(remote->execute({}), IBV_WC_SUCCESS);
  });
  EXPECT_EQ(self.next(), done(1));
}

// Overwrites about one in `rarity` of the words in use, as a wild pointer in its owner might.
void scribble(const std::string& path, std::mt19937& random, uint32_t rarity) {
  const int file = open(path.c_str(), O_RDWR);
  require(file >= 0, "opening a segment");
  std::vector<uint32_t> page(kPage / 4);
  for (off_t at = lseek(file, 0, SEEK_DATA); at >= 0; at = lseek(file, at + kPage, SEEK_DATA)) {
    if (pread(file, page.data(), kPage, at) != kPage) break;
    for (size_t i = 0; i < page.size(); ++i) {
      const bool in_use = (page[i] | page[i ^ 1] | page[i ^ 2]) != 0;
      if (!in_use || random() % rarity != 0) continue;
      const auto any = static_cast<uint32_t>(random());
      page[i] =
          std::array{any, UINT32_MAX, 0U, page[i] ^ 1U << any % 32, any % 70'000}[any / 32 % 5];
    }
    require(pwrite(file, page.data(), kPage, at) == kPage, "writing to a segment");
  }
  close(file);
}

TEST(Garbage, InASegmentDoesNotHarmItsOwnersPeer) {
  constexpr std::array kOps{IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ,
                            IBV_WR_ATOMIC_FETCH_AND_ADD};
  constexpr uint32_t kRounds = 24;
  std::vector<std::unique_ptr<Peer>> victims;
  std::vector<std::vector<Descriptor>> segments;
  for (uint32_t round = 0; round < kRounds; ++round) {
    victims.push_back(std::make_unique<Peer>(Options{.srq_depth = round % 2 * 64}));
    // Listed before it connects, so that all of these are its own.
    segments.push_back(descriptors_of(victims.back()->pid()));
    std::erase_if(segments.back(), [](auto& d) { return !is_memfd(d.target); });
    ASSERT_FALSE(segments.back().empty());
  }
  Endpoint neighbour;
  Endpoint self;
  join(self, neighbour);
  self.options = kImpatient;

  for (uint32_t round = 0; round < kRounds; ++round) {
    SCOPED_TRACE("round " + std::to_string(round));
    Peer& victim = *victims[round];
    for (size_t qp = 1; qp <= 2 * kOps.size(); ++qp) {
      join(victim, self, victim.add_qp(), self.add_qp());
      for (int i = 0; i < 3; ++i) victim.receive({.qp = qp});
      ASSERT_EQ(self.execute({.qp = qp}), IBV_WC_SUCCESS);
    }
    victim.stop();
    std::mt19937 random(round);
    for (const Descriptor& segment : segments[round])
      scribble(segment.path, random, 1 << round / 4);

    // Any status will do, and so will none, but only the kPage bytes named here may change.
    for (size_t qp = 1; qp <= 2 * kOps.size(); ++qp) {
      const ibv_wr_opcode op = kOps[qp % kOps.size()];
      const uint32_t length = qp <= kOps.size() || op == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : kPage;
      for (int i = 0; i < 2; ++i) self.post({.op = op, .length = length, .qp = qp});
    }
    victim.kill();
    self.links.resize(1);
    EXPECT_TRUE(holds(self.buffer.part(kPage, 15 * kPage), 0));
    ASSERT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
  }
}

}  // namespace
}  // namespace hv::test
