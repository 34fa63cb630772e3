// Past a limit of the process a call fails with the right errno, and what exists keeps working.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include "promises/proc.hpp"
#include "scale/usage.hpp"
#include "support/peer.hpp"

namespace hv::test {
namespace {

// Takes all of the process's descriptors but `left`.
class DescriptorHog {
 public:
  explicit DescriptorHog(size_t left = 0) {
    for (int fd; (fd = open("/dev/null", O_RDONLY)) >= 0;) taken_.push_back(fd);
    for (; left > 0; --left, taken_.pop_back()) close(taken_.back());
  }
  DescriptorHog(const DescriptorHog&) = delete;
  DescriptorHog& operator=(const DescriptorHog&) = delete;
  ~DescriptorHog() {
    for (const int fd : taken_) close(fd);
  }

 private:
  Limit limit_{RLIMIT_NOFILE, 128};
  std::vector<int> taken_;
};

Limit addresses_left(uint64_t bytes) {
  return {RLIMIT_AS, bytes_shown(getpid(), "status", "VmSize:") + bytes};
}

int errno_of_opening() {
  try {
    open_device();
    return 0;
  } catch (const std::system_error& error) {
    return error.code().value();
  }
}

void expect_traffic(Peer& peer, Endpoint& self, size_t qp = 0) {
  peer.receive({.id = 1});
  self.receive({.id = 2, .qp = qp});
  EXPECT_EQ(self.execute({.length = 1000, .qp = qp}), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.next(), done(1));
  EXPECT_EQ(peer.execute({.length = 1000}), IBV_WC_SUCCESS);
  EXPECT_EQ(self.next(), done(2));
}

// A peer writes into a new region, and deregistering it keeps what was written.
void expect_registration(Peer& peer, Endpoint& self, Bytes bytes) {
  auto region = register_memory(self.pd, bytes);
  peer.fill(0, kPage, 7);
  peer([mr = *region](Endpoint& end) { end.aim_at(mr); });
  EXPECT_EQ(peer.execute({.op = kWrite, .length = kPage}), IBV_WC_SUCCESS);
  region.reset();
  EXPECT_TRUE(holds(bytes.first(kPage), 7));
}

TEST(Exhaustion, OpeningTakesAFewDescriptorsOrGivesEmfile) {
  const size_t before = descriptors_of(getpid()).size();
  const auto open_with = [](size_t left) {
    const DescriptorHog hog(left);
    return errno_of_opening();
  };
  size_t left = 0;
  for (int error; left < 32 && (error = open_with(left)) != 0; ++left) {
    EXPECT_EQ(error, EMFILE) << "with " << left << " left";
  }
  EXPECT_GT(left, 0U);
  EXPECT_LT(left, 32U);
  EXPECT_LE(descriptors_of(getpid()).size(), before + left) << "the failures leaked";
}

TEST(Exhaustion, WithoutDescriptorsWhatExistsWorks) {
  auto [peer, self] = Pair();
  const Buffer fresh(size_t{4} * kPage);
  await_greetings(peer.pid());
  // Not a DescriptorHog, which would leave free any number that the background thread has for a
  // moment.
  const Limit only_standard_streams(RLIMIT_NOFILE, 3);
  EXPECT_EQ(refusal(ibv_create_comp_channel(self.context)), EMFILE);
  EXPECT_EQ(errno_of_opening(), EMFILE);
  expect_traffic(peer, self);
  expect_registration(peer, self, fresh.all());
}

TEST(Exhaustion, ConnectingToANewProcessGivesEmfileOrWorks) {
  std::array<Peer, 4> peers;
  Endpoint self;
  for (size_t left = 0; left < peers.size(); ++left) {
    SCOPED_TRACE(left);
    Peer& peer = peers[left];
    const size_t qp = self.add_qp();
    const Card card = peer.card();
    self.connect(card, qp, IBV_QPS_INIT);
    std::optional<DescriptorHog> hog(left);
    if (const int error = self.transition(IBV_QPS_RTR, card, qp).apply(self.qp(qp))) {
      EXPECT_EQ(error, EMFILE);
      EXPECT_EQ(state_of(self.qp(qp)), IBV_QPS_INIT);
      hog.reset();
    }
    join(peer, self, 0, qp);
    expect_traffic(peer, self, qp);
  }
}

TEST(Exhaustion, APeerThatCalledInVainIsHeardLater) {
  Peer peer;
  Endpoint self;
  const Card card = self.card();
  {
    const DescriptorHog hog;
    peer.connect(card);
  }
  self.connect(peer.card());
  expect_traffic(peer, self);
}

TEST(Exhaustion, OpeningWithoutAddressSpaceGivesEnomem) {
  for (const uint64_t left : {uint64_t{1} << 20, uint64_t{1} << 30}) {
    const Limit limit = addresses_left(left);
    EXPECT_EQ(errno_of_opening(), ENOMEM);
  }
  EXPECT_EQ(errno_of_opening(), 0);
}

TEST(Exhaustion, WithoutMemoryWhatExistsWorks) {
  auto [peer, self] = Pair();
  const ibv_device_attr most = limits_of(self.context);
  ibv_qp_init_attr qp = self.qp_init_attributes();
  qp.cap = {static_cast<uint32_t>(most.max_qp_wr), 1, static_cast<uint32_t>(most.max_sge), 1};
  const Buffer fresh(size_t{4} * kPage);
  std::vector<Owned<ibv_cq>> cqs;
  std::vector<Owned<ibv_qp>> qps;
  // The allocator may have room in reserve.
  const auto errno_at_last = [](auto& kept, auto create) {
    while (kept.size() < 100) {
      auto* object = create();
      if (object == nullptr) return errno;
      kept.emplace_back(object);
    }
    return 0;
  };
  const Limit limit = addresses_left(1 << 20);
  EXPECT_EQ(
      errno_at_last(
          cqs, [&, &self = self] { return ibv_create_cq(self.context, most.max_cqe, {}, {}, 0); }),
      ENOMEM);
  EXPECT_EQ(errno_at_last(qps, [&, &self = self] { return ibv_create_qp(self.pd, &qp); }), ENOMEM);
  expect_traffic(peer, self);
  expect_registration(peer, self, fresh.all());
}

TEST(Exhaustion, WithoutMappingsWhatExistsWorks) {
  const size_t most = std::stoul(read_file("/proc/sys/vm/max_map_count"));
  if (most > 1 << 20) GTEST_SKIP() << "vm.max_map_count is out of reach";
  auto [peer, self] = Pair();
  const Buffer fresh(size_t{8} * kPage);
  const Buffer old(size_t{8} * kPage);
  const Bytes middle = old.part(kPage, size_t{4} * kPage);
  auto region = register_memory(self.pd, middle);
  fill(middle, 3);

  // Each protected page splits a mapping in three.
  const Buffer hog(most * kPage);
  size_t at = kPage;
  while (at < hog.size() && mprotect(hog.data() + at, kPage, PROT_NONE) == 0) at += 2 * kPage;
  ASSERT_LT(at, hog.size());
  expect_traffic(peer, self);
  expect_registration(peer, self, fresh.part(kPage, size_t{4} * kPage));
  region.reset();
  EXPECT_TRUE(holds(middle, 3));
}

TEST(Exhaustion, WithoutQpNumbersWhatExistsWorks) {
  auto [peer, self] = Pair();
  ibv_qp_init_attr initial = self.qp_init_attributes();
  for (int left = limits_of(self.context).max_qp - 1; left > 0; --left) self.add_qp();
  EXPECT_EQ(refusal(ibv_create_qp(self.pd, &initial)), ENOMEM);
  expect_traffic(peer, self);
}

}  // namespace
}  // namespace hv::test
