// What the library does when the program releases or protects registered memory: it places the
// payloads that wait for a poll, and stays out of the way otherwise.
#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>

#include "promises/region_scene.hpp"
#include "promises/restrictions.hpp"

namespace hv::test::memory_events {
namespace {

using namespace region_scene;

// The peer's send has completed, and its receive is not polled yet. A payload may wait in a CQE or
// in a ring, or be placed at once, depending on its length.
struct UnpolledPayload : testing::TestWithParam<uint32_t>, Scene {
  void send_to(Bytes bytes) {
    expose(bytes);
    send_again(bytes);
  }

  void send_again(Bytes bytes, size_t qp = 0) {
    require_zero(self.try_receive({.qp = qp}, {{address_of(bytes.data()), length, mr->lkey}}),
                 "ibv_post_recv");
    deliver(qp);
  }

  void deliver(size_t qp = 0) {
    peer.fill(0, length, 2);
    EXPECT_EQ(peer.execute({.length = length, .qp = qp}), IBV_WC_SUCCESS);
  }

  Bytes map_room(int kind = MAP_PRIVATE, void* at = nullptr) const {
    return map_pages((length + kPage - 1) / kPage, kind, at);
  }

  // Frees the block, and returns the next allocation, which lies in its place and holds pattern 3.
  static Bytes free_and_reuse(Bytes block) {
    const uint64_t address = address_of(block.data());
    free(block.data());
    const Bytes again = allocate(block.size());
    EXPECT_EQ(address_of(again.data()), address);
    fill(again, 3);
    return again;
  }

  // A block that malloc will hand out again, as it has no free neighbour to merge with.
  Bytes allocate_apart() const {
    std::array<Bytes, 32> blocks;
    for (Bytes& block : blocks) block = allocate(length);
    return blocks[blocks.size() - 2];
  }

  void expect_untouched_to_the_end(Bytes successor) {
    EXPECT_EQ(self.next_receive(), done(0));
    mr.reset();
    EXPECT_TRUE(holds(successor, 3));
  }

  bool placed(Bytes bytes) const { return holds(bytes.first(length), 2); }

  const uint32_t length = GetParam();
};

TEST_P(UnpolledPayload, IsNotPlacedAfterFree) {
  REQUIRE_GLIBC_HEAP();
  const Bytes block = allocate_apart();
  send_to(block);
  expect_untouched_to_the_end(free_and_reuse(block));
}

// A registration cache keeps its MR while the block is freed and allocated again and again.
TEST_P(UnpolledPayload, IsNotPlacedAfterASecondFree) {
  REQUIRE_GLIBC_HEAP();
  const Bytes block = allocate_apart();
  expose(block);
  const Bytes again = free_and_reuse(block);
  send_again(again);
  expect_untouched_to_the_end(free_and_reuse(again));
}

TEST_P(UnpolledPayload, IsNotPlacedInWhatFollowsMunmap) {
  for (const int kind : {MAP_PRIVATE, MAP_SHARED}) {
    const Bytes pages = map_room(kind);
    send_to(pages);
    ASSERT_EQ(munmap(pages.data(), pages.size()), 0);
    fill(map_room(kind, pages.data()), 3);
    expect_untouched_to_the_end(pages);
  }
}

TEST_P(UnpolledPayload, IsNotPlacedInWhatIsMappedOverIt) {
  const Bytes pages = map_room();
  send_to(pages);
  fill(map_room(MAP_PRIVATE, pages.data()), 3);
  expect_untouched_to_the_end(pages);
}

TEST_P(UnpolledPayload, IsNotPlacedInPagesThatWereDropped) {
  const Bytes pages = map_room();
  send_to(pages);
  ASSERT_EQ(madvise(pages.data(), pages.size(), MADV_DONTNEED), 0);
  fill(pages, 3);
  expect_untouched_to_the_end(pages);
}

TEST_P(UnpolledPayload, CrashesNobodyAfterMunmap) {
  const Bytes pages = map_room();
  send_to(pages);
  ASSERT_EQ(munmap(pages.data(), pages.size()), 0);
  EXPECT_EQ(self.next_receive(), done(0));
}

// The kernel keeps a file's pages, so they show that the payload was placed and not dropped.
TEST_P(UnpolledPayload, ReachesAFileThatIsUnmapped) {
  const Buffer file(length, Memory::kSharedFile);
  const Bytes second(static_cast<uint8_t*>(mremap(file.data(), 0, length, MREMAP_MAYMOVE)), length);
  send_to(second);
  ASSERT_EQ(munmap(second.data(), length), 0);
  EXPECT_TRUE(placed(file.all()));
}

TEST_P(UnpolledPayload, MovesWithRealloc) {
  REQUIRE_GLIBC_HEAP();
  const Bytes block = allocate_apart();
  send_to(block);
  auto* moved = static_cast<uint8_t*>(reallocarray(block.data(), 1 << 10, 1 << 10));
  EXPECT_EQ(self.next_receive(), done(0));
  EXPECT_TRUE(placed({moved, length}));
  free(moved);
}

TEST_P(UnpolledPayload, MovesWithMremap) {
  const Bytes from = map_room();
  const Bytes to = map_room();
  send_to(from);
  ASSERT_EQ(mremap(from.data(), from.size(), to.size(), MREMAP_MAYMOVE | MREMAP_FIXED, to.data()),
            to.data());
  EXPECT_EQ(self.next_receive(), done(0));
  EXPECT_TRUE(placed(to));
}

TEST_P(UnpolledPayload, IsPlacedThoughItsPagesAreClosed) {
  const Bytes pages = map_room();
  send_to(pages);
  protect(pages, PROT_NONE);
  EXPECT_EQ(self.next_receive(), done(0));
  protect(pages, PROT_READ);
  EXPECT_TRUE(placed(pages));
}

TEST_P(UnpolledPayload, IsPlacedByDeregistrationAndNotAgain) {
  const Bytes pages = map_room();
  send_to(pages);
  mr.reset();
  EXPECT_TRUE(placed(pages));
  fill(pages, 3);
  expect_untouched_to_the_end(pages);
}

// The MR of the receive's second SGE is the one that loses its pages.
TEST_P(UnpolledPayload, IsNotPlacedInALaterSgeThatWasReplaced) {
  const Bytes pages = map_room();
  expose(pages);
  ASSERT_EQ(self.try_receive({}, {self.sge(0, 8), {address_of(pages.data()), length, mr->lkey}}),
            0);
  deliver();
  fill(map_room(MAP_PRIVATE, pages.data()), 3);
  expect_untouched_to_the_end(pages);
  EXPECT_TRUE(holds(self.buffer.part(0, 8), 2));
}

// The pages that go are in two MRs, and the receive names the older one.
TEST_P(UnpolledPayload, IsNotPlacedThroughAnOverlappingRegion) {
  const Bytes pages = map_room();
  send_to(pages);
  const auto overlapping = register_memory(self.pd, pages);
  fill(map_room(MAP_PRIVATE, pages.data()), 3);
  expect_untouched_to_the_end(pages);
}

TEST_P(UnpolledPayload, IsPlacedFromEveryCqThatHoldsOne) {
  const Bytes pages = map_room();
  send_to(pages);
  const Owned<ibv_cq> first_cq = std::move(self.separate_cq);
  const size_t qp = self.add_qp();
  join(peer, self, peer.add_qp(), qp);
  send_again(pages, qp);
  fill(map_room(MAP_PRIVATE, pages.data()), 3);
  EXPECT_EQ(next_completion(first_cq), done(0));
  expect_untouched_to_the_end(pages);
  self.links.clear();
}

INSTANTIATE_TEST_SUITE_P(, UnpolledPayload, testing::Values(24, 1000, 48 << 10),
                         testing::PrintToStringParamName());

// A memory event blocks signals before it takes its lock, so this filter catches any slow path.
TEST(MemoryEvents, PassOverCallsBetweenTwoRegions) {
  REQUIRE_GLIBC_HEAP();
  Process process;
  process.call([] {
    const Endpoint& self = *keep(std::make_unique<Endpoint>());
    const Bytes pages = map_pages(3);
    const std::array blocks{allocate(kLength), allocate(kLength), allocate(kLength)};
    for (const Bytes bytes : {page(pages, 0), page(pages, 2), blocks[0], blocks[2]})
      keep(register_memory(self.pd, bytes));
    kill_at_system_call(SYS_rt_sigprocmask);
    protect(page(pages, 1), PROT_NONE);
    map_pages(1, MAP_PRIVATE, page(pages, 1).data());
    EXPECT_EQ(munmap(page(pages, 1).data(), kPage), 0);
    free(realloc(blocks[1].data(), 2 * kLength));
  });
  process.kill();
}

TEST(AForkedChild, UnmapsOnlyItsOwnCopyOfARegion) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "the sanitizer cannot start a thread in the child of a process with threads";
#endif
  Scene scene;
  const Bytes bytes = map_pages(1);
  scene.expose(bytes);
  Process().call([=] {
    const Endpoint own;
    const auto mr = register_memory(own.pd, bytes);
    EXPECT_EQ(munmap(bytes.data(), kPage), 0);
  });
  EXPECT_TRUE(scene.works(Access::kWritten, bytes));
}

// The library's own blocks then lie in a region, and it frees them with its locks held.
TEST(AStaleRegion, MayCoverTheWholeHeap) {
  REQUIRE_GLIBC_HEAP();
  Scene scene;
  const Bytes block = allocate(kLength);
  auto* top = static_cast<uint8_t*>(sbrk(0));
  scene.expose({top - mallinfo2().arena / 2, top});
  for (int i = 0; i < 100; ++i) register_memory(scene.self.pd, block);
  scene.expose({std::min(block.data(), top - kPage), top});
  EXPECT_TRUE(scene.works(Access::kWritten, block));
}

#ifdef __x86_64__
// Overwrites the start of the library's munmap with a jump, as a registration cache does that
// stands behind libc in the loader's order.
class MunmapHook {
 public:
  MunmapHook() {
    void* entry = dlsym(dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD), "munmap");
    // movabs $hook, %r11; jmp *%r11
    std::array<uint8_t, 13> jump{0x49, 0xbb, 0, 0, 0, 0, 0, 0, 0, 0, 0x41, 0xff, 0xe3};
    const auto target = &hook;
    memcpy(&jump[2], static_cast<const void*>(&target), sizeof target);
    const int memory = open("/proc/self/mem", O_WRONLY | O_CLOEXEC);
    require(pwrite(memory, jump.data(), jump.size(), reinterpret_cast<off_t>(entry)) > 0, "pwrite");
    close(memory);
  }

  static void watch(const uint8_t* byte) {
    watched_ = address_of(byte);
    heard = false;
  }

  static inline bool heard = false;

 private:
  static int hook(void* address, size_t length) {
    if (watched_ - address_of(address) < length) heard = true;
    return static_cast<int>(syscall(SYS_munmap, address, length));
  }

  static inline uint64_t watched_ = 0;
};

TEST(AHookOnTheMunmapWrapper, HearsOfRegisteredPagesThatTheAllocatorUnmaps) {
  REQUIRE_GLIBC_HEAP();
  Process process;
  process.call([] {
    constexpr size_t kSize = 4 << 20;
    const Endpoint& self = *keep(std::make_unique<Endpoint>());
    const MunmapHook hook;
    const auto hears_of = [&](auto release) {
      const Bytes block = allocate(kSize);
      const auto mr = register_memory(self.pd, block);
      MunmapHook::watch(&block[kSize / 2]);
      release(block.data());
      return MunmapHook::heard;
    };
    mallopt(M_MMAP_THRESHOLD, kSize / 2);
    EXPECT_TRUE(hears_of([](void* block) { free(block); })) << "a block with a mapping of its own";
    EXPECT_TRUE(hears_of([](void* block) { EXPECT_NE(realloc(block, kPage), nullptr); }))
        << "realloc";
    mallopt(M_MMAP_MAX, 0);
    EXPECT_TRUE(hears_of([](void* block) {
      free(block);
      malloc_trim(0);
    })) << "the top of the heap";
  });
  process.kill();
}
#endif

TEST(MemoryEvents, MayRaceWithDeregistrationAndClosing) {
  for (int round = 0; round < 50; ++round) {
    const Bytes bytes = map_pages(1);
    auto self = std::make_unique<Endpoint>();
    auto mr = register_memory(self->pd, bytes);
    std::atomic<int> passes = 0;
    const std::jthread protector([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++passes) {
        EXPECT_EQ(mprotect(bytes.data(), kPage, passes % 2 ? kReadWrite : PROT_READ), 0);
      }
    });
    ASSERT_TRUE(eventually([&] { return passes > 0; }));
    mr.reset();
    self.reset();
  }
}

}  // namespace
}  // namespace hv::test::memory_events
