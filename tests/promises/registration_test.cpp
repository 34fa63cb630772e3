// Registration leaves the program's pages as they are.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstring>

#include "promises/proc.hpp"
#include "support/peer.hpp"

namespace hv::test {
namespace {

const uint32_t kSize = 16 * kPage;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;

// The test's own buffer, full of pattern 1, which the peer has already reached once.
struct Exposed : Pair {
  explicit Exposed(Memory memory = Memory::kPages) : Pair({}, {.memory = memory}) {
    peer.fill(0, kSize, 1);
    EXPECT_EQ(peer.execute({.op = IBV_WR_RDMA_WRITE, .length = kSize}), IBV_WC_SUCCESS);
  }

  void write(size_t offset, uint32_t length, uint32_t seed) {
    peer.fill(0, length, seed);
    EXPECT_EQ(peer.execute({.op = IBV_WR_RDMA_WRITE, .length = length, .remote_offset = offset}),
              IBV_WC_SUCCESS);
  }

  bool peer_reads(size_t offset, uint32_t length, uint32_t seed) {
    peer.fill(0, length, 99);
    EXPECT_EQ(peer.execute({.op = IBV_WR_RDMA_READ, .length = length, .remote_offset = offset}),
              IBV_WC_SUCCESS);
    return peer.holds(0, length, seed);
  }

  uint8_t* start() const { return self.buffer.data(); }
  Bytes all() const { return self.buffer.all(); }
};

TEST(Registration, LeavesThePagesPrivate) {
  const Exposed exposed;
  EXPECT_FALSE(is_memfd(mapping_at(exposed.start() + kPage).name));
}

TEST(Registration, KeepsTheContentsAndTheNeighbours) {
  const Endpoint self;
  for (const Memory memory : {Memory::kPages, Memory::kHeap, Memory::kStack, Memory::kSharedFile}) {
    const Buffer buffer(kSize, memory);
    fill(buffer.all(), 1);
    auto mr = register_memory(self.pd, buffer.part(kPage + 100, 8 * kPage));
    EXPECT_TRUE(holds(buffer.all(), 1));
    fill(buffer.all(), 2);
    mr.reset();
    EXPECT_TRUE(holds(buffer.all(), 2));
  }
}

constexpr size_t kFrame = 16 << 10;

// The kernel maps a stack only as far as it has been used.
[[gnu::noinline]] void grow_stack() {
  std::array<uint8_t, 4 * kFrame> deep;
  fill(deep, 0);
}

TEST(Registration, WorksOnTheStackThatIsInUse) {
  Exposed exposed;
  std::array<uint8_t, kFrame> local{};
  grow_stack();
  // The range reaches far below this frame, over those of the calls that register it.
  const auto mr = register_memory(exposed.self.pd, {local.data() - 2 * kFrame, 3 * kFrame});
  exposed.peer([region = *mr](Endpoint& e) { e.aim_at(region); });
  exposed.write(2 * kFrame, local.size(), 2);
  EXPECT_TRUE(holds(local, 2));
}

TEST(Registration, DestroyingAQpLeavesItsUnpolledBuffersAlone) {
  auto [peer, self] = Pair({.mr_access = IBV_ACCESS_LOCAL_WRITE});
  self.receive({});
  peer.fill(0, 16, 1);
  ASSERT_EQ(peer.execute({.length = 16}), IBV_WC_SUCCESS);
  fill(self.buffer.all(), 2);
  self.links[0].qp.reset();
  self.mr.reset();
  EXPECT_TRUE(holds(self.buffer.all(), 2));
}

TEST(Registration, KeepsProtections) {
  const Endpoint self;
  const Buffer pages(kSize);
  ASSERT_EQ(mprotect(pages.data(), 4 * kPage, PROT_READ), 0);
  auto mr = register_memory(self.pd, pages.all(), IBV_ACCESS_REMOTE_READ);
  const auto protection = [&](size_t page) {
    return mapping_at(pages.data() + page * kPage).permissions.substr(0, 3);
  };
  EXPECT_EQ(protection(1), "r--");
  ASSERT_EQ(mprotect(pages.data() + 8 * kPage, kPage, PROT_NONE), 0);
  mr.reset();
  EXPECT_EQ(protection(1), "r--");
  EXPECT_EQ(protection(5), "rw-");
  EXPECT_EQ(protection(8), "---");
}

// Adds one to the first word of each page. The race with the library's copy is the point.
__attribute__((no_sanitize("thread"))) void count_in_each_page(uint8_t* start, size_t size) {
  for (size_t offset = 0; offset < size; offset += kPage) {
    auto* counter = reinterpret_cast<volatile uint64_t*>(start + offset);
    *counter = *counter + 1;
  }
}

void expect_counts(const Buffer& pages, uint64_t count) {
  for (size_t offset = 0; offset < pages.size(); offset += kPage) {
    ASSERT_EQ(pages.word(offset), count) << "page " << offset / kPage;
  }
}

TEST(NoStoreIsLost, FromAnotherThread) {
  const Endpoint self;
  const Buffer pages(64 * kPage);
  std::atomic<uint64_t> passes = 0;
  std::jthread storer([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); ++passes) count_in_each_page(pages.data(), pages.size());
  });
  ASSERT_TRUE(eventually([&] { return passes > 0; }));
  for (int round = 0; round < 100; ++round) register_memory(self.pd, pages.all());
  storer = {};
  expect_counts(pages, passes);
}

TEST(NoStoreIsLost, ToAPageThatWasNeverTouched) {
  const Endpoint self;
  for (int round = 0; round < 20; ++round) {
    const Buffer pages(512 * kPage);
    std::atomic<int> phase = 0;
    std::jthread storer([&] {
      phase = 1;
      count_in_each_page(pages.data(), pages.size());
      phase = 2;
    });
    while (phase == 0) std::this_thread::yield();
    for (int i = 0; i < 20 && phase == 1; ++i) register_memory(self.pd, pages.all());
    storer.join();
    expect_counts(pages, 1);
  }
}

TEST(NoStoreIsLost, FromASignalHandler) {
  const Endpoint self;
  static const Buffer pages(64 * kPage);
  static std::atomic<uint64_t> passes = 0;
  signal(SIGALRM, [](int) {
    count_in_each_page(pages.data(), pages.size());
    ++passes;
  });
  const itimerval often{{0, 500}, {0, 500}};
  const itimerval never{};
  ASSERT_EQ(setitimer(ITIMER_REAL, &often, nullptr), 0);
  EXPECT_TRUE(eventually([&] { return register_memory(self.pd, pages.all()) && passes > 100; }));
  setitimer(ITIMER_REAL, &never, nullptr);
  signal(SIGALRM, SIG_IGN);
  expect_counts(pages, passes);
}

TEST(NoStoreIsLost, FromAPeerThroughAnOverlappingRegion) {
  constexpr uint64_t kStores = 5000;
  auto [peer, self] = Pair();
  // The word's page is only partly in the peer's region, but wholly in those that come and go.
  self.mr = register_memory(self.pd, self.buffer.part(kPage + 8, 64));
  peer([region = *self.mr](Endpoint& e) { e.aim_at(region); });
  self.receive({.length = 0});
  peer.launch([](Endpoint& e) {
    for (uint64_t n = 0; n < kStores; ++n) {
      ASSERT_EQ(e.execute({.op = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 1}), IBV_WC_SUCCESS);
    }
    e.post({.length = 0});
  });
  ibv_wc last{};
  EXPECT_TRUE(eventually([&, &e = self] {
    return register_memory(e.pd, e.buffer.all()) && ibv_poll_cq(e.cq, 1, &last) == 1;
  }));
  peer.result();
  EXPECT_EQ(self.buffer.word(kPage + 8), kStores);
}

void expect_own_copy_in_a_child(Memory memory) {
  Exposed exposed(memory);
  const Bytes bytes = exposed.all();
  Process child;
  // Neither a store right after the fork nor a peer's write may show in the child.
  fill(bytes, 2);
  exposed.write(0, kSize, 3);
  child.call([=] {
    EXPECT_TRUE(holds(bytes, 1));
    fill(bytes, 4);
  });
  EXPECT_TRUE(holds(bytes, 3));
  child.finish();
  EXPECT_TRUE(exposed.peer_reads(0, kSize, 3));
}

TEST(ForkedChild, HasItsOwnPages) { expect_own_copy_in_a_child(Memory::kPages); }
TEST(ForkedChild, HasItsOwnHeap) { expect_own_copy_in_a_child(Memory::kHeap); }
TEST(ForkedChild, HasItsOwnStack) { expect_own_copy_in_a_child(Memory::kStack); }

TEST(ForkedChild, KeepsItsCopyWhenTheParentDeregistersAndMayDiscardIt) {
  Exposed exposed;
  Process child;
  exposed.self.mr.reset();
  child.call([bytes = exposed.all()] {
    EXPECT_TRUE(holds(bytes, 1));
    EXPECT_EQ(madvise(bytes.data(), kSize, MADV_DONTNEED), 0);
    EXPECT_TRUE(holds(bytes, 0));
  });
  EXPECT_TRUE(holds(exposed.all(), 1));
}

TEST(ForkedChild, StillSharesASharedMapping) {
  Exposed exposed(Memory::kSharedFile);
  Process().call([bytes = exposed.all()] { fill(bytes, 2); });
  EXPECT_TRUE(exposed.peer_reads(0, kSize, 2));
}

TEST(WhileRegistered, DiscardedPagesReadAsZeroAndOthersStay) {
  Exposed exposed;
  const Buffer& buffer = exposed.self.buffer;
  fill(buffer.part(4 * kPage, kPage), 2);
  ASSERT_EQ(madvise(exposed.start() + 2 * kPage, 2 * kPage, MADV_DONTNEED), 0);
  EXPECT_TRUE(holds(buffer.part(0, 2 * kPage), 1));
  EXPECT_TRUE(holds(buffer.part(2 * kPage, 2 * kPage), 0));
  EXPECT_TRUE(holds(buffer.part(4 * kPage, kPage), 2));
  exposed.self.mr.reset();
  EXPECT_TRUE(holds(buffer.part(2 * kPage, 2 * kPage), 0));
}

TEST(WhileRegistered, AdviceMayCoverRegisteredAndOtherPages) {
  const Endpoint self;
  const Buffer pages(kSize);
  const auto mr = register_memory(self.pd, pages.part(4 * kPage, 4 * kPage));
  fill(pages.all(), 1);
  EXPECT_EQ(madvise(pages.data() + 4 * kPage + 1, kPage, MADV_DONTNEED), -1);
  EXPECT_EQ(errno, EINVAL);
  EXPECT_EQ(madvise(pages.data(), kSize, MADV_WILLNEED), 0);
  EXPECT_TRUE(holds(pages.all(), 1));
  EXPECT_EQ(madvise(pages.data(), kSize - 1, MADV_DONTNEED), 0);
  EXPECT_TRUE(holds(pages.all(), 0));

  EXPECT_EQ(madvise(pages.data(), kSize, MADV_FREE), 0);
  fill(pages.all(), 2);
  EXPECT_TRUE(holds(pages.all(), 2));
}

// Grows a mapping of pattern 1, and expects what private anonymous memory does.
void expect_growth(uint8_t* start) {
  void* moved = mremap(start, kSize, 4 * kSize, MREMAP_MAYMOVE);
  ASSERT_NE(moved, MAP_FAILED) << strerror(errno);
  const Bytes grown(static_cast<uint8_t*>(moved), 4 * kSize);
  EXPECT_TRUE(holds(grown.first(kSize), 1));
  EXPECT_TRUE(holds(grown.subspan(kSize), 0));
  Process().call([=] { fill(grown, 2); });
  EXPECT_TRUE(holds(grown.first(kSize), 1));
  EXPECT_EQ(madvise(moved, grown.size(), MADV_DONTNEED), 0);
  EXPECT_TRUE(holds(grown, 0));
  munmap(moved, grown.size());
}

// A mapping that mremap may take away, so no Buffer can own it.
uint8_t* map_pattern() {
  void* start = mmap(nullptr, kSize, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(start != MAP_FAILED, "mmap");
  fill({static_cast<uint8_t*>(start), kSize}, 1);
  return static_cast<uint8_t*>(start);
}

TEST(WhileRegistered, AMappingCanGrow) {
  const Endpoint self;
  for (const size_t margin : {size_t{0}, size_t{kPage + 8}}) {
    uint8_t* start = map_pattern();
    const auto mr = register_memory(self.pd, {start + margin, kSize - 2 * margin});
    expect_growth(start);
  }
}

TEST(WhileRegistered, MallocMayResizeOrFreeTheBlock) {
  const Endpoint self;
  // Blocks this large have mappings of their own, which libc resizes without its exported mremap.
  for (const size_t size : {kSize, 64 * kSize}) {
    auto* block = static_cast<uint8_t*>(malloc(size));
    fill({block, size}, 1);
    const auto mr = register_memory(self.pd, {block, size});
    block = static_cast<uint8_t*>(realloc(block, 4 * size));  // NOLINT(bugprone-*-realloc-usage)
    ASSERT_NE(block, nullptr);
    EXPECT_TRUE(holds({block, size}, 1));
    fill({block, 4 * size}, 2);
    EXPECT_TRUE(holds({block, 4 * size}, 2));
    free(block);
  }
}

TEST(AfterDeregistration, DiscardingWorks) {
  Exposed exposed;
  exposed.self.mr.reset();
  EXPECT_TRUE(holds(exposed.all(), 1));
  EXPECT_EQ(mapping_at(exposed.start()).permissions, "rw-p");
  // Allocators inside libc, and other runtimes, make the system call themselves.
  EXPECT_EQ(syscall(SYS_madvise, exposed.start(), kSize, MADV_DONTNEED), 0);
  EXPECT_TRUE(holds(exposed.all(), 0));
  EXPECT_EQ(madvise(exposed.start(), kSize, MADV_FREE), 0);
}

TEST(AfterDeregistration, AMappingCanGrow) {
  const Endpoint self;
  for (const size_t margin : {size_t{0}, size_t{kPage + 8}}) {
    uint8_t* start = map_pattern();
    register_memory(self.pd, {start + margin, kSize - 2 * margin}).reset();
    expect_growth(start);
  }
}

TEST(AfterDeregistration, TheMemoryIsNotTiedToALaterRegion) {
  Exposed exposed;
  exposed.self.mr.reset();
  ASSERT_EQ(madvise(exposed.start(), kSize, MADV_DONTNEED), 0);
  const Buffer later(kSize);
  const auto mr = register_memory(exposed.self.pd, later.all());
  fill(later.all(), 2);
  EXPECT_TRUE(holds(exposed.all(), 0));
}

TEST(AfterDeregistration, UntouchedPagesStillTakeNoMemory) {
  const Endpoint self;
  const Buffer pages(16384 * kPage);
  register_memory(self.pd, pages.all()).reset();
  std::vector<uint8_t> resident(16384);
  ASSERT_EQ(mincore(pages.data(), pages.size(), resident.data()), 0);
  EXPECT_GT(std::count(resident.begin(), resident.end(), 0), 8192);
}

bool file_holds(const std::string& path, uint32_t seed) {
  std::string text = read_file(path);
  return holds({reinterpret_cast<uint8_t*>(text.data()), text.size()}, seed) && !text.empty();
}

TEST(Files, ASharedMappingStillReachesItsFile) {
  Exposed exposed(Memory::kSharedFile);
  const std::string& path = exposed.self.buffer.path();
  EXPECT_TRUE(file_holds(path, 1));
  fill(exposed.all(), 2);
  EXPECT_TRUE(file_holds(path, 2));
  EXPECT_EQ(madvise(exposed.start(), kSize, MADV_DONTNEED), 0);
  EXPECT_TRUE(exposed.peer_reads(0, kSize, 2));
  exposed.self.mr.reset();
  fill(exposed.all(), 3);
  EXPECT_TRUE(file_holds(path, 3));
}

TEST(Files, APrivateMappingNeitherReachesNorForgetsItsFile) {
  Exposed exposed;
  const Buffer file(kSize, Memory::kSharedFile);
  fill(file.all(), 2);
  const int descriptor = open(file.path().c_str(), O_RDONLY);
  exposed.self.mr.reset();
  ASSERT_NE(mmap(exposed.start(), kSize, kReadWrite, MAP_PRIVATE | MAP_FIXED, descriptor, 0),
            MAP_FAILED);
  close(descriptor);
  auto mr = register_memory(exposed.self.pd, exposed.all());
  exposed.peer([region = *mr](Endpoint& e) { e.aim_at(region); });
  EXPECT_TRUE(exposed.peer_reads(0, kSize, 2));
  exposed.write(0, kSize, 3);
  mr.reset();
  EXPECT_TRUE(holds(exposed.all(), 3));
  EXPECT_EQ(madvise(exposed.start(), kSize, MADV_DONTNEED), 0);
  EXPECT_TRUE(holds(exposed.all(), 2));
}

TEST(Files, TheProgramKeepsItsLocks) {
  Exposed exposed;
  const Buffer file(kSize, Memory::kSharedFile);
  const int descriptor = open(file.path().c_str(), O_RDWR);
  struct flock lock {
    .l_type = F_WRLCK
  };
  ASSERT_EQ(fcntl(descriptor, F_SETLK, &lock), 0);
  auto mr = register_memory(exposed.self.pd, file.all());
  exposed.peer([region = *mr](Endpoint& e) { e.aim_at(region); });
  exposed.write(0, kSize, 2);
  mr.reset();
  // This kind of query also sees the locks of its own process.
  ASSERT_EQ(fcntl(descriptor, F_OFD_GETLK, &lock), 0);
  EXPECT_EQ(lock.l_type, F_WRLCK);
  close(descriptor);
}

// Replaces pages 4 to 7 of the registered buffer by a new mapping, of pattern 2.
Bytes replace_middle(const Exposed& exposed, int kind) {
  const Bytes middle = exposed.self.buffer.part(4 * kPage, 4 * kPage);
  require(mmap(middle.data(), middle.size(), kReadWrite, kind | MAP_ANONYMOUS | MAP_FIXED, -1, 0) !=
              MAP_FAILED,
          "mmap");
  fill(middle, 2);
  return middle;
}

TEST(Successor, IsLeftAloneByDeregistration) {
  Exposed exposed;
  const Bytes middle = replace_middle(exposed, MAP_PRIVATE);
  exposed.self.mr.reset();
  EXPECT_TRUE(holds(middle, 2));
  EXPECT_TRUE(holds(exposed.all().first(4 * kPage), 1));
  EXPECT_EQ(mapping_at(exposed.start()).permissions, "rw-p");
}

TEST(Successor, StaysSharedThroughAForkAndDeregistration) {
  Exposed exposed;
  const Bytes middle = replace_middle(exposed, MAP_SHARED);
  Process child;
  exposed.self.mr.reset();
  child.call([=] {
    EXPECT_TRUE(holds(middle, 2));
    fill(middle, 3);
  });
  EXPECT_TRUE(holds(middle, 3));
}

TEST(Successor, TakesAdviceAsItsOwnKindOfMemory) {
  Exposed exposed;
  const Bytes middle = replace_middle(exposed, MAP_SHARED);
  EXPECT_EQ(madvise(middle.data(), middle.size(), MADV_DONTNEED), 0);
  EXPECT_TRUE(holds(middle, 2));
}

TEST(Successor, CanBeRegisteredBeforeTheOldRegionGoes) {
  Exposed exposed;
  const Bytes middle = replace_middle(exposed, MAP_PRIVATE);
  const auto mr = register_memory(exposed.self.pd, middle);
  exposed.peer([region = *mr](Endpoint& e) { e.aim_at(region); });
  EXPECT_TRUE(exposed.peer_reads(0, 4 * kPage, 2));
  exposed.self.mr.reset();
  exposed.write(0, 4 * kPage, 3);
  EXPECT_TRUE(holds(middle, 3));
}

TEST(Successor, AHoleStaysAHole) {
  Exposed exposed;
  uint8_t* hole = exposed.start() + 4 * kPage;
  ASSERT_EQ(munmap(hole, kPage), 0);
  exposed.self.mr.reset();
  EXPECT_EQ(msync(hole, kPage, MS_ASYNC), -1);
  EXPECT_TRUE(holds(exposed.all().first(4 * kPage), 1));
}

}  // namespace
}  // namespace hv::test
