// Requests on memory that the program has unmapped, replaced, freed or protected. An adapter goes
// on using the pinned pages. Here a request on pages that are gone may fail instead.
#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include <csignal>
#include <tuple>

#include "promises/proc.hpp"
#include "promises/region_scene.hpp"
#include "promises/restrictions.hpp"

namespace hv::test::changed_pages {
namespace {

using namespace region_scene;

struct WhileInARegion : testing::TestWithParam<std::tuple<Access, bool>>, Scene {
  WhileInARegion() {
    target_polls = std::get<bool>(GetParam());
    // Connecting wakes the background thread, whose first malloc maps an arena. That could take the
    // addresses that a test has just given up, and wants again. The peer does the waiting, which
    // would otherwise leave our heap different in each run.
    peer.call([pid = getpid()] { await_greetings(pid); });
  }

  // Three pages, of which the middle one is prepared, and has been reached once already.
  Bytes expose_pages(int kind = MAP_PRIVATE) {
    const Bytes pages = map_pages(3, kind);
    expose(pages);
    EXPECT_TRUE(works(access, page(pages, 1)));
    prepare(page(pages, 1));
    return pages;
  }

  void expect_protection_ignored(int kind, int protection) {
    const Bytes middle = page(expose_pages(kind), 1);
    protect(middle, protection);
    EXPECT_TRUE(run(access, middle));
    protect(middle, kReadWrite);
    EXPECT_TRUE(took_effect(access, middle));
    EXPECT_TRUE(works(access, middle));
  }

  const Access access = std::get<Access>(GetParam());
};

TEST_P(WhileInARegion, AnUnmappedPageCrashesNobody) {
  const Bytes pages = expose_pages();
  ASSERT_EQ(munmap(page(pages, 1).data(), kPage), 0);
  expect_old_pages_or_failure(access, page(pages, 1));
}

TEST_P(WhileInARegion, WhatIsMappedOverAPageIsNotReached) {
  const Bytes middle = page(expose_pages(), 1);
  expect_successor_untouched(access, map_pages(1, MAP_PRIVATE, middle.data()));
}

TEST_P(WhileInARegion, CallsByTheirNumbersAreHeardToo) {
  const Bytes pages = expose_pages();
  ASSERT_EQ(syscall(SYS_mprotect, page(pages, 1).data(), kPage, PROT_NONE), 0);
  EXPECT_TRUE(run(access, page(pages, 1)));
  ASSERT_EQ(syscall(SYS_mprotect, page(pages, 1).data(), kPage, kReadWrite), 0);
  EXPECT_TRUE(took_effect(access, page(pages, 1)));

  prepare(page(pages, 0));
  ASSERT_EQ(syscall(SYS_munmap, pages.data(), kPage), 0);
  expect_old_pages_or_failure(access, page(pages, 0));

  prepare(page(pages, 2));
  ASSERT_NE(syscall(SYS_mmap, page(pages, 2).data(), kPage, kReadWrite,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0L),
            -1);
  expect_successor_untouched(access, page(pages, 2));
}

TEST_P(WhileInARegion, WhatIsMappedOverASharedPageIsNotReached) {
  const Bytes middle = page(expose_pages(MAP_SHARED), 1);
  expect_successor_untouched(access, map_pages(1, MAP_SHARED, middle.data()));
}

TEST_P(WhileInARegion, APageBetweenTwoHolesKeepsWorking) {
  const Bytes pages = expose_pages();
  ASSERT_EQ(munmap(page(pages, 0).data(), kPage), 0);
  ASSERT_EQ(munmap(page(pages, 2).data(), kPage), 0);
  EXPECT_TRUE(works(access, page(pages, 1)));
}

TEST_P(WhileInARegion, WhatMremapMovesOverAPageIsNotReached) {
  const Bytes middle = page(expose_pages(), 1);
  ASSERT_EQ(mremap(map_pages(1).data(), kPage, kPage, MREMAP_MAYMOVE | MREMAP_FIXED, middle.data()),
            middle.data());
  expect_successor_untouched(access, middle);
}

TEST_P(WhileInARegion, ShrinkingLosesOnlyTheTail) {
  const Bytes pages = expose_pages();
  ASSERT_EQ(mremap(pages.data(), 3 * kPage, kPage, 0), pages.data());
  ASSERT_EQ(mremap(pages.data(), kPage, 3 * kPage, 0), pages.data());
  EXPECT_TRUE(works(access, page(pages, 0)));
  expect_successor_untouched(access, page(pages, 1));
}

TEST_P(WhileInARegion, GrowingInPlaceAndFailedCallsChangeNothing) {
  const Bytes pages = map_pages(4);
  expose(pages.first(2 * kPage));
  ASSERT_EQ(munmap(page(pages, 2).data(), 2 * kPage), 0);
  ASSERT_EQ(mremap(pages.data(), 2 * kPage, 4 * kPage, 0), pages.data());
  EXPECT_EQ(munmap(pages.data() + 1, kPage), -1);
  EXPECT_EQ(mmap(pages.data(), 2 * kPage, kReadWrite, MAP_SHARED | MAP_FIXED, -1, 0), MAP_FAILED);
  EXPECT_EQ(errno, EBADF);
  EXPECT_TRUE(works(access, page(pages, 1)));
}

TEST_P(WhileInARegion, WhatFollowsADetachedSegmentIsNotReached) {
  const int id = shmget(IPC_PRIVATE, 2 * kPage, 0600);
  ASSERT_GE(id, 0);
  const Bytes pages(static_cast<uint8_t*>(shmat(id, nullptr, 0)), 2 * kPage);
  ASSERT_EQ(shmctl(id, IPC_RMID, nullptr), 0);
  expose(pages);
  prepare(page(pages, 1));
  protect(page(pages, 0), PROT_READ);  // Splits the mapping.
  ASSERT_EQ(shmdt(pages.data()), 0);
  ASSERT_EQ(mmap(pages.data(), pages.size(), kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
            pages.data());
  expect_successor_untouched(access, page(pages, 1));
}

TEST_P(WhileInARegion, ATruncatedFileCrashesNobody) {
  const Buffer file(kPage, Memory::kSharedFile);
  expose(file.all());
  EXPECT_TRUE(works(access, file.all()));
  prepare(file.all());
  ASSERT_EQ(truncate(file.path().c_str(), 0), 0);
  expect_old_pages_or_failure(access, file.all());
  mr.reset();
}

TEST_P(WhileInARegion, ATruncatedFileThatIsMappedPrivatelyCrashesNobody) {
  const Buffer file(kPage, Memory::kSharedFile);
  const int fd = open(file.path().c_str(), O_RDWR | O_CLOEXEC);
  const Bytes bytes(static_cast<uint8_t*>(mmap(nullptr, kPage, kReadWrite, MAP_PRIVATE, fd, 0)),
                    kPage);
  expose(bytes);
  EXPECT_TRUE(works(access, bytes));
  prepare(bytes);
  ASSERT_EQ(ftruncate(fd, 0) | close(fd), 0);
  expect_old_pages_or_failure(access, bytes);
}

TEST_P(WhileInARegion, TheStackOfAThreadThatHasEndedCrashesNobody) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 64 << 20);  // Too large for glibc to keep.
  const auto body = [](void* scene) -> void* {
    // A variable of the frame could be moved to the heap by a sanitizer.
    const Bytes bytes(static_cast<uint8_t*>(__builtin_frame_address(0)) - (1 << 20), kPage);
    prepare(bytes);
    static_cast<Scene*>(scene)->expose(bytes);
    return bytes.data();
  };
  pthread_t thread{};
  void* address = nullptr;
  ASSERT_EQ(pthread_create(&thread, &attributes, body, static_cast<Scene*>(this)), 0);
  ASSERT_EQ(pthread_join(thread, &address) | pthread_attr_destroy(&attributes), 0);
  expect_old_pages_or_failure(access, {static_cast<uint8_t*>(address), kPage});
}

TEST_P(WhileInARegion, ALibraryThatWasClosedCrashesNobody) {
  void* plugin = dlopen(TEST_PLUGIN, RTLD_NOW);
  ASSERT_NE(plugin, nullptr);
  // Past the part of it that is mapped from the file.
  const Bytes bytes(static_cast<uint8_t*>(dlsym(plugin, "plugin_buffer")) + (64 << 10), kPage);
  expose(bytes);
  EXPECT_TRUE(works(access, bytes));
  prepare(bytes);
  ASSERT_EQ(dlclose(plugin), 0);
  expect_old_pages_or_failure(access, bytes);
}

TEST_P(WhileInARegion, PrivatePagesMayBeClosed) {
  expect_protection_ignored(MAP_PRIVATE, PROT_NONE);
}
TEST_P(WhileInARegion, PrivatePagesMayBeReadOnly) {
  expect_protection_ignored(MAP_PRIVATE, PROT_READ);
}
TEST_P(WhileInARegion, SharedPagesMayBeClosed) { expect_protection_ignored(MAP_SHARED, PROT_NONE); }
TEST_P(WhileInARegion, SharedPagesMayBeReadOnly) {
  expect_protection_ignored(MAP_SHARED, PROT_READ);
}

TEST_P(WhileInARegion, ProtectionIsIgnoredInASandbox) {
  refuse_process_vm();
  expect_protection_ignored(MAP_PRIVATE, PROT_NONE);
  expect_protection_ignored(MAP_SHARED, PROT_NONE);
}

TEST_P(WhileInARegion, ProtectionIsIgnoredAfterPrivilegesAreDropped) {
  const Bytes middle = page(expose_pages(), 1);
  ASSERT_EQ(prctl(PR_SET_DUMPABLE, 0), 0);
  drop_capabilities();
  protect(middle, PROT_NONE);
  EXPECT_TRUE(run(access, middle));
  protect(middle, kReadWrite);
  EXPECT_TRUE(took_effect(access, middle));
}

// Registration caches count on this.
TEST_P(WhileInARegion, ABlockThatMallocHandsOutAgainStillWorks) {
  REQUIRE_GLIBC_HEAP();
  const Bytes block = allocate(1000);
  const uint64_t address = address_of(block.data());
  expose(block);
  // This empties glibc's tcache for the size, so the freed block goes there, and comes back first.
  for (int i = 0; i < 7; ++i) allocate(1000);
  free(block.data());
  const Bytes again = allocate(1000);
  ASSERT_EQ(address_of(again.data()), address);
  EXPECT_TRUE(works(access, again));
  refuse_process_vm();
  EXPECT_TRUE(works(access, again));
}

TEST_P(WhileInARegion, WhatFollowsAFreedLargeBlockIsNotReached) {
  REQUIRE_GLIBC_HEAP();
  constexpr size_t kLarge = 64 << 20;  // Above the highest threshold for a mapping of its own.
  const Bytes block = allocate(kLarge);
  const uint64_t address = address_of(block.data());
  expose(block);
  prepare(block);
  free(block.data());
  const Bytes again = allocate(kLarge);
  ASSERT_EQ(address_of(again.data()), address);
  expect_successor_untouched(access, again);
}

TEST_P(WhileInARegion, ReallocOfALargeBlockLosesOnlyWhatItUnmaps) {
  REQUIRE_GLIBC_HEAP();
  constexpr size_t kLarge = 64 << 20;
  const Bytes block = allocate(kLarge);
  const Bytes tail = block.subspan(kLarge / 2);
  const uint64_t address = address_of(block.data());
  expose(block);
  prepare(tail);
  void* shrunk = realloc(block.data(), kLarge / 4);
  ASSERT_EQ(address_of(shrunk), address);
  void* regrown = realloc(shrunk, kLarge);
  ASSERT_EQ(address_of(regrown), address);
  const Bytes again(static_cast<uint8_t*>(regrown), kLarge);
  EXPECT_TRUE(works(access, again));
  expect_successor_untouched(access, again.subspan(kLarge / 2));
}

TEST_P(WhileInARegion, WhatFollowsATrimmedHeapIsNotReached) {
  REQUIRE_GLIBC_HEAP();
  constexpr size_t kLarge = 8 << 20;
  mallopt(M_MMAP_THRESHOLD, 2 * kLarge);
  mallopt(M_TRIM_THRESHOLD, kLarge / 8);
  // A small block above this one would keep the heap from falling, so the heap gets holes for them.
  for (void* spare : {malloc(kLarge / 16), malloc(kPage)}) {
    if (malloc_usable_size(spare) > 2 * kPage) free(spare);
  }
  const Bytes block = allocate(kLarge);
  const uint64_t address = address_of(block.data()) + kLarge / 2;
  expose(block);
  prepare(block.subspan(kLarge / 2));
  free(block.data());
  ASSERT_LT(address_of(sbrk(0)), address);
  const Bytes again = allocate(kLarge);
  ASSERT_LT(address - address_of(again.data()), kLarge - kLength);
  expect_successor_untouched(access, again.subspan(address - address_of(again.data())));
}

std::string name_of(const testing::TestParamInfo<WhileInARegion::ParamType>& info) {
  constexpr std::array kNames{"Written", "Read",        "Added",   "Received",
                              "Sent",    "WrittenFrom", "ReadInto"};
  const auto [access, target_polls] = info.param;
  return kNames.at(static_cast<size_t>(access)) + std::string(target_polls ? "Polling" : "");
}

INSTANTIATE_TEST_SUITE_P(, WhileInARegion,
                         testing::Combine(testing::Values(Access::kWritten, Access::kRead,
                                                          Access::kAdded, Access::kReceived,
                                                          Access::kSent, Access::kWrittenFrom,
                                                          Access::kReadInto),
                                          testing::Bool()),
                         name_of);

// The request was posted, and its key checked, while its pages were still there.
struct WhilePosted : testing::Test, Scene {
  WhilePosted() {
    expose(bytes);
    prepare(bytes);
  }

  void replace_page() const { fill(map_pages(1, MAP_PRIVATE, bytes.data()), 3); }
  ibv_sge sge() const { return {address_of(bytes.data()), kLength, mr->lkey}; }

  const Bytes bytes = map_pages(1);
};

TEST_F(WhilePosted, AReceiveDoesNotReachWhatReplacesItsPage) {
  ASSERT_EQ(self.try_receive({}, {sge()}), 0);
  replace_page();
  peer.fill(0, kLength, 2);
  peer.execute({.length = kLength});
  self.next_receive();
  EXPECT_TRUE(holds(bytes, 3));
}

TEST_F(WhilePosted, ASendThatAwaitsAReceiveDoesNotReachWhatReplacesItsPage) {
  ASSERT_EQ(self.try_post({}, {sge()}), 0);
  replace_page();
  peer.receive({});
  if (self.next().status == IBV_WC_SUCCESS) {
    EXPECT_EQ(peer.next_receive(), done(0));
    EXPECT_TRUE(peer.holds(0, kLength, 1));
  }
  EXPECT_FALSE(peer.holds(0, kLength, 3));
}

TEST_F(WhilePosted, ASendThatAwaitsAReceiveIgnoresProtection) {
  ASSERT_EQ(self.try_post({}, {sge()}), 0);
  protect(bytes, PROT_NONE);
  peer.receive({});
  EXPECT_EQ(self.next(), done(0));
  EXPECT_EQ(peer.next_receive(), done(0));
  EXPECT_TRUE(peer.holds(0, kLength, 1));
}

// A write that began before the mmap must have ended before the page is replaced.
TEST(AStreamOfWrites, NeverReachesWhatReplacesItsPage) {
  Scene scene;
  scene.peer.fill(0, kLength, 2);
  std::atomic<uint64_t>* writes = scene.progress.get();
  for (int round = 0; round < 20; ++round) {
    const Bytes bytes = map_pages(1);
    const size_t qp = scene.self.add_qp();
    join(scene.peer, scene.self, scene.peer.add_qp(), qp);
    const auto mr = register_memory(scene.self.pd, bytes);
    *writes = 0;
    scene.peer.launch([=, region = *mr](Endpoint& e) {
      e.aim_at(region, qp);
      const Request write{.op = kWrite, .length = kLength, .qp = qp};
      while (*writes < 5000 && e.execute(write) == IBV_WC_SUCCESS) ++*writes;
    });
    const std::jthread poller([&](const std::stop_token& stop) {
      for (ibv_wc none{}; round % 2 && !stop.stop_requested(); std::this_thread::yield())
        ASSERT_EQ(ibv_poll_cq(scene.self.cq, 1, &none), 0);
    });
    EXPECT_TRUE(eventually([&] { return *writes > 0; }));
    map_pages(1, MAP_PRIVATE, bytes.data());
    scene.peer.result();
    ASSERT_TRUE(holds(bytes, 0));
  }
}

// The test changes its memory again and again while the peer adds to the first word.
struct UnderAtomics : testing::Test, Scene {
  static constexpr uint64_t kAdds = 2000;

  template <class Change>
  void expect_every_add(Bytes bytes, Change change) {
    expose(bytes);
    self.receive({.length = 0});
    peer.launch([adds = progress.get()](Endpoint& e) {
      const Request add{.op = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 1};
      while (*adds < kAdds && e.execute(add) == IBV_WC_SUCCESS) ++*adds;
      *adds = kAdds;
      e.execute({.length = 0});
    });
    std::atomic_ref word(*reinterpret_cast<uint64_t*>(bytes.data()));
    uint64_t own_adds = 0;
    ibv_wc last{};
    EXPECT_TRUE(eventually([&] {
      change();
      ++word, ++own_adds;
      return ibv_poll_cq(self.recv_cq(), 1, &last) == 1;
    }));
    peer.result();
    EXPECT_EQ(word.load(), kAdds + own_adds);
  }
};

TEST_F(UnderAtomics, ProtectionMayComeAndGo) {
  const Bytes bytes = map_pages(1);
  expect_every_add(bytes, [&] {
    protect(bytes, PROT_NONE);
    // The second add from now runs wholly while the page is closed.
    const uint64_t goal = std::min(*progress.get() + 2, kAdds);
    EXPECT_TRUE(eventually([&] { return *progress.get() >= goal; }));
    protect(bytes, kReadWrite);
  });
}

TEST_F(UnderAtomics, AMappingMayGrowAndShrinkInPlace) {
  const Bytes pages = map_pages(3);
  ASSERT_EQ(munmap(page(pages, 1).data(), kPage), 0);
  expect_every_add(page(pages, 0), [&] {
    // Another thread's mapping may have taken the room.
    if (mremap(pages.data(), kPage, 2 * kPage, 0) == MAP_FAILED) return;
    EXPECT_EQ(mremap(pages.data(), 2 * kPage, kPage, 0), pages.data());
  });
}

// The handler of Ctrl-C often cleans up, or calls exit and with it destructors.
TEST(AHandlerThatInterruptsAVerb, MayReleaseItsBufferAndLeave) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "the sanitizer runs a handler later, from its own frames";
#endif
  constexpr int kRounds = 8;
  std::array<Peer, kRounds> busy;
  for (int round = 0; round < kRounds; ++round) {
    busy[round].launch([round](Endpoint& e) {
      static Endpoint& end = e;
      static const bool deregisters = round % 2 == 1;
      e.connect(e.card());
      signal(SIGALRM, [](int) {
        deregisters ? ibv_dereg_mr(end.mr) : munmap(end.buffer.data(), kPage);
        raise(SIGKILL);
      });
      for (int sent = 0;; ++sent) {
        if (sent == 1000) ualarm(100 + 37 * round, 0);
        e.receive({});
        e.post({.offset = kPage, .flags = IBV_SEND_SIGNALED});
        e.next(), e.next();
      }
    });
    busy[round].await_kill();
  }
}

TEST(AThread, MayBeCancelledInACallByItsNumber) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer does not follow an asynchronous cancellation";
#endif
  // As an asynchronous cancellation does, the handler unwinds through the library's wrapper.
  pthread_t thread{};
  const auto body = [](void*) -> void* {
    signal(SIGUSR1, [](int) { pthread_exit(PTHREAD_CANCELED); });
    syscall(SYS_tgkill, getpid(), gettid(), SIGUSR1);
    return nullptr;
  };
  ASSERT_EQ(pthread_create(&thread, nullptr, body, nullptr), 0);
  void* result = nullptr;
  ASSERT_EQ(pthread_join(thread, &result), 0);
  EXPECT_EQ(result, PTHREAD_CANCELED);
}

// Page-based distributed shared memory works like this.
TEST(AFaultHandler, MayOpenARegisteredPage) {
  Scene scene;
  static const Bytes bytes = map_pages(1);
  scene.expose(bytes);
  protect(bytes, PROT_NONE);
  ASSERT_TRUE(scene.run(Access::kReadInto, bytes));
  const auto before = signal(SIGSEGV, [](int) { mprotect(bytes.data(), kPage, kReadWrite); });
  EXPECT_TRUE(holds(bytes.first(kLength), 2));
  signal(SIGSEGV, before);
  EXPECT_TRUE(scene.works(Access::kWritten, bytes));
}

}  // namespace
}  // namespace hv::test::changed_pages
