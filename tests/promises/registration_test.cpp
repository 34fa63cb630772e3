// Registration leaves the program's pages as they are.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <linux/io_uring.h>
#include <malloc.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <sstream>

#include "promises/proc.hpp"
#include "promises/restrictions.hpp"
#include "support/peer.hpp"

namespace hv::test::registration {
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

// Behind libc the library stores its wrappers in GOTs that the loader has made read-only.
TEST(OpeningTheDevice, LeavesLoadedObjectsProtected) {
  const std::vector<Mapping> before = mappings_of(getpid());
  const Endpoint self;
  for (const Mapping& mapping : before) {
    if (mapping.inode == 0) continue;
    const Mapping after = mapping_at(reinterpret_cast<void*>(mapping.start));
    EXPECT_EQ(after.permissions, mapping.permissions) << mapping.name;
    EXPECT_EQ(after.end, mapping.end) << mapping.name;
  }
}

// The filter ends the test's process if the library so much as tries.
TEST(Registration, NeverReplacesRemapsOrProtectsAPage) {
  Exposed exposed;
  void* room = mmap(nullptr, 2 * kSize, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(room, MAP_FAILED);
  size_t space = 2 * kSize;
  const Bytes pages(static_cast<uint8_t*>(std::align(kSize, kSize, room, space)), kSize);
  for (const uint32_t call : {SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_pkey_mprotect})
    kill_at_system_call(call, address_of(pages.data()), kSize);
  auto mr = register_memory(exposed.self.pd, pages);
  exposed.peer([region = *mr](Endpoint& e) { e.aim_at(region); });
  // Repeated, in case the library treats a busy region differently.
  for (uint32_t seed = 2; seed < 50; ++seed) {
    EXPECT_EQ(exposed.peer.execute({.op = IBV_WR_ATOMIC_FETCH_AND_ADD}), IBV_WC_SUCCESS);
    ASSERT_EQ(exposed.self.try_receive({}, {{address_of(pages.data()), kSize, mr->lkey}}), 0);
    EXPECT_EQ(exposed.peer.execute({.length = kSize}), IBV_WC_SUCCESS);
    EXPECT_EQ(exposed.self.next_receive(), done(0));
    exposed.write(0, kSize, seed);
    EXPECT_TRUE(exposed.peer_reads(0, kSize, seed));
  }
  Process().call([=] { EXPECT_TRUE(holds(pages, 49)); });
  mr.reset();
  EXPECT_TRUE(holds(pages, 49));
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

// The value of a line of a file under /proc, the first such line after `start`.
std::string field_after(const std::string& text, const std::string& name, size_t start = 0) {
  const size_t value = text.find(name, start) + name.size();
  return text.substr(value, text.find('\n', value) - value);
}

std::string vm_flags_at(const void* address) {
  const std::string smaps = read_file("/proc/self/smaps");
  std::ostringstream start;
  start << '\n' << std::hex << mapping_at(address).start << '-';
  return field_after(smaps, "VmFlags:", smaps.find(start.str()));
}

TEST(Registration, KeepsWhatMadviseHasSet) {
  const Endpoint self;
  const Buffer pages(kSize);
  for (const int advice : {MADV_DONTDUMP, MADV_WIPEONFORK, MADV_RANDOM}) {
    ASSERT_EQ(madvise(pages.data(), kSize, advice), 0);
  }
  madvise(pages.data(), kSize, MADV_HUGEPAGE);  // Not every kernel has it.
  fill(pages.all(), 1);
  const std::string flags = vm_flags_at(pages.data());
  ASSERT_NE(flags.find(" dd"), std::string::npos);
  auto mr = register_memory(self.pd, pages.all());
  EXPECT_EQ(vm_flags_at(pages.data()), flags);
  mr.reset();
  EXPECT_EQ(vm_flags_at(pages.data()), flags);
}

// Such a kernel lacks the ioctl PROCMAP_QUERY, so the library remembers what it has read.
TEST(Registration, SeesChangedMappingsOnAnOldKernel) {
  const Endpoint self;
  refuse_system_call(SYS_ioctl, ENOTTY);
  const Buffer pages(kSize);
  const auto error = [&] { return refusal(ibv_reg_mr(self.pd, pages.data(), kSize, kFullAccess)); };
  for (int i = 0; i < 3; ++i) EXPECT_EQ(error(), 0);
  ASSERT_EQ(mprotect(pages.data() + kPage, kPage, PROT_READ), 0);
  EXPECT_EQ(error(), EFAULT);
  ASSERT_EQ(mprotect(pages.data() + kPage, kPage, kReadWrite), 0);
  EXPECT_EQ(error(), 0);
  ASSERT_EQ(syscall(SYS_munmap, pages.data() + kPage, kPage), 0);
  EXPECT_EQ(error(), EFAULT);
}

TEST(Registration, AddsNoMappings) {
  constexpr size_t kRegions = 1000;
  const Endpoint self;
  const Buffer pages(2 * kRegions * kPage);
  std::vector<Owned<ibv_mr>> regions;
  regions.reserve(kRegions);
  const size_t before = mappings_of(getpid()).size();
  for (size_t i = 0; i < kRegions; ++i) {
    regions.push_back(register_memory(self.pd, pages.part(2 * i * kPage, kPage)));
  }
  // The slack is for an allocator that maps as it grows.
  EXPECT_LT(mappings_of(getpid()).size(), before + 50);
}

// The kernel knows a shared futex by its page, and a waiter on a replaced page would never wake.
TEST(Registration, LosesNoWakeUp) {
  const Endpoint self;
  const Buffer pages(kSize);
  auto* semaphore = reinterpret_cast<sem_t*>(pages.data() + kPage);
  ASSERT_EQ(sem_init(semaphore, 1, 0), 0);
  std::atomic<pid_t> id = 0;
  const std::jthread waiter([&] {
    const timespec deadline{time(nullptr) + kDeadline.count()};
    id = gettid();
    EXPECT_EQ(sem_timedwait(semaphore, &deadline), 0);
    EXPECT_LT(time(nullptr), deadline.tv_sec);
  });
  EXPECT_TRUE(eventually([&] {
    return id != 0 && read_file("/proc/self/task/" + std::to_string(id) + "/stat").find(") S") !=
                          std::string::npos;
  }));
  const auto mr = register_memory(self.pd, pages.all());
  EXPECT_EQ(sem_post(semaphore), 0);
}

TEST(KernelIo, GoesOnDuringRegistration) {
  const Endpoint self;
  const Buffer pages(64 * kPage);
  const int zeros = open("/dev/zero", O_RDONLY);
  std::atomic<int> reads = 0;
  std::jthread reader([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); ++reads) {
      ASSERT_EQ(read(zeros, pages.data(), pages.size()), pages.size()) << strerror(errno);
    }
  });
  EXPECT_TRUE(eventually([&] { return register_memory(self.pd, pages.all()) && reads > 500; }));
  reader = {};
  close(zeros);
}

// An io_uring with one fixed buffer, whose pages the kernel has pinned. It serves one request.
class PinningRing {
 public:
  explicit PinningRing(Bytes bytes) : bytes_(bytes) {
    const iovec buffer{bytes.data(), bytes.size()};
    pinned = syscall(SYS_io_uring_register, ring_, IORING_REGISTER_BUFFERS, &buffer, 1) == 0;
  }
  ~PinningRing() { close(ring_); }
  PinningRing(const PinningRing&) = delete;
  PinningRing& operator=(const PinningRing&) = delete;

  void transfer(uint8_t opcode, const std::string& path) const {
    const int file = open(path.c_str(), O_RDWR);
    auto* entry = static_cast<io_uring_sqe*>(map(IORING_OFF_SQES));
    entry->opcode = opcode;
    entry->fd = file;
    entry->addr = address_of(bytes_.data());
    entry->len = static_cast<uint32_t>(bytes_.size());
    static_cast<uint32_t*>(map(IORING_OFF_SQ_RING))[parameters_.sq_off.tail / 4] = 1;
    EXPECT_EQ(syscall(SYS_io_uring_enter, ring_, 1, 1, IORING_ENTER_GETEVENTS, nullptr, 0), 1);
    close(file);
  }

  bool pinned;

 private:
  void* map(off_t part) const {
    void* start = mmap(nullptr, kPage, kReadWrite, MAP_SHARED, ring_, part);
    require(start != MAP_FAILED, "mmap");
    return start;
  }

  Bytes bytes_;
  io_uring_params parameters_{};
  int ring_ = static_cast<int>(syscall(SYS_io_uring_setup, 1, &parameters_));
};

TEST(KernelIo, SharesPinnedPagesWithARegion) {
  Exposed exposed;
  exposed.self.mr.reset();
  const PinningRing in(exposed.all());
  const PinningRing out(exposed.all());
  if (!in.pinned || !out.pinned) GTEST_SKIP() << "io_uring is not available";
  const auto mr = register_memory(exposed.self.pd, exposed.all());
  exposed.peer([region = *mr](Endpoint& e) { e.aim_at(region); });
  const Buffer file(kSize, Memory::kSharedFile);
  fill(file.all(), 2);
  in.transfer(IORING_OP_READ_FIXED, file.path());
  EXPECT_TRUE(exposed.peer_reads(0, kSize, 2));
  exposed.write(0, kSize, 3);
  out.transfer(IORING_OP_WRITE_FIXED, file.path());
  EXPECT_TRUE(holds(file.all(), 3));
}

// A direct transfer pins its pages while it lasts, so one on a replaced page would be lost.
TEST(KernelIo, DirectTransfersGoOnDuringRegistration) {
  Exposed exposed;
  exposed.self.mr.reset();
  const Buffer file(kSize, Memory::kSharedFile);
  const int direct = open(file.path().c_str(), O_RDWR | O_DIRECT);
  if (direct < 0) GTEST_SKIP() << "the temporary folder's file system lacks O_DIRECT";
  fill(file.all(), 2);
  std::atomic<int> reads = 0;
  std::jthread reader([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); ++reads) {
      fill(exposed.all(), 0);
      EXPECT_EQ(pread(direct, exposed.start(), kSize, 0), kSize) << strerror(errno);
      EXPECT_TRUE(holds(exposed.all(), 2));
    }
  });
  EXPECT_TRUE(
      eventually([&] { return register_memory(exposed.self.pd, exposed.all()) && reads > 50; }));
  reader = {};
  const auto mr = register_memory(exposed.self.pd, exposed.all());
  exposed.peer([region = *mr](Endpoint& e) { e.aim_at(region); });
  exposed.write(0, kSize, 3);
  EXPECT_EQ(pwrite(direct, exposed.start(), kSize, 0), kSize);
  EXPECT_TRUE(holds(file.all(), 3));
  exposed.write(0, kSize, 4);
  EXPECT_EQ(pread(direct, exposed.start(), kSize, 0), kSize);
  EXPECT_TRUE(exposed.peer_reads(0, kSize, 3));
  close(direct);
}

// The sanitizers turn mlockall into nothing.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

size_t locked_bytes() {
  return std::stoul(field_after(read_file("/proc/self/status"), "VmLck:")) << 10;
}

bool resident(const Buffer& pages) {
  uint8_t state = 0;
  return mincore(pages.data(), kPage, &state) == 0 && (state & 1);
}

// Room for the program, with its threads' arenas, but not for one segment.
constexpr rlim_t kLockLimit = 1 << 30;

bool limit_locking(rlim_t bytes) {
  const rlimit limit{bytes, bytes};
  if (setrlimit(RLIMIT_MEMLOCK, &limit) != 0) return false;
  drop_capabilities();
  return true;
}

bool may_lock_without_limit() {
  const std::string capabilities = field_after(read_file("/proc/self/status"), "CapEff:");
  return std::stoull(capabilities, nullptr, 16) & (1 << CAP_IPC_LOCK);
}

void expect_only_the_program_locked(Exposed& exposed, const Buffer& earlier) {
  exposed.write(0, kSize, 2);
  EXPECT_TRUE(resident(earlier));
  EXPECT_NE(vm_flags_at(earlier.data()).find(" lo"), std::string::npos);
  EXPECT_TRUE(resident(Buffer(kPage)));
  EXPECT_LT(locked_bytes(), kLockLimit);
  // One connection uses a few pages of the two segments.
  EXPECT_LT(std::stoul(field_after(read_file("/proc/self/status"), "RssShmem:")) << 10,
            1024 * kPage);
}

TEST(Mlockall, AfterOpeningLocksOnlyTheProgram) {
  if (!may_lock_without_limit()) GTEST_SKIP() << "needs CAP_IPC_LOCK";
  Exposed exposed;
  const Buffer earlier(kPage);
  ASSERT_EQ(mlockall(MCL_CURRENT | MCL_FUTURE), 0);
  expect_only_the_program_locked(exposed, earlier);
}

TEST(Mlockall, AfterOpeningCountsOnlyTheProgramAgainstTheLimit) {
  if (!limit_locking(kLockLimit)) GTEST_SKIP() << "RLIMIT_MEMLOCK is too low";
  Exposed exposed;
  const Buffer earlier(kPage);
  void* too_much = mmap(nullptr, kLockLimit, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT_EQ(mlockall(MCL_CURRENT), -1);
  EXPECT_EQ(errno, ENOMEM);
  ASSERT_EQ(munmap(too_much, kLockLimit), 0);
  ASSERT_EQ(mlockall(MCL_CURRENT | MCL_FUTURE), 0);
  expect_only_the_program_locked(exposed, earlier);
}

TEST(Mlockall, BeforeOpeningCountsOnlyTheProgramAgainstTheLimit) {
  // The usual limit has no room for a thread's usual stack and arena.
  if (!limit_locking(8 << 20)) GTEST_SKIP() << "RLIMIT_MEMLOCK is too low";
  mallopt(M_ARENA_MAX, 1);
  pthread_attr_t small_stack;
  pthread_attr_init(&small_stack);
  pthread_attr_setstacksize(&small_stack, 256 << 10);
  ASSERT_EQ(pthread_setattr_default_np(&small_stack), 0);
  ASSERT_EQ(mlockall(MCL_FUTURE), 0);
  const Buffer earlier(kPage);
  Exposed exposed;
  expect_only_the_program_locked(exposed, earlier);
}

// The allocator's own records lie in a freed block, so a child must get them from the same moment.
TEST(ForkedChild, HasAWholeHeapUnderAStaleRegion) {
  const Endpoint self;
  mallopt(M_ARENA_MAX, 1);
  void* block = malloc(kSize);
  const auto mr = register_memory(self.pd, {static_cast<uint8_t*>(block), kSize});
  free(block);
  const auto churn = [] {
    std::array<std::string, 16> texts;
    for (size_t i = 0; i < 200; ++i) texts[i * 7 % texts.size()] = std::string(1500 + 13 * i, 'x');
    return texts[0].back() == 'x';
  };
  const std::jthread other([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) churn();
  });
  for (int i = 0; i < 30; ++i) EXPECT_TRUE(Process().call(churn));
}

#endif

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

TEST(ForkedChild, HasItsOwnPagesThoughNoDescriptorIsFree) {
  Exposed exposed;
  rlimit limit{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
  const rlimit none{0, limit.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &none), 0);
  const pid_t child = fork();
  if (child == 0) {
    const bool inherited = holds(exposed.all(), 1);
    fill(exposed.all(), 2);
    _exit(inherited ? 0 : 1);
  }
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(exposed.peer_reads(0, kSize, 1));
}

// A thread counts in a region and then outside it, so at no moment is the second count ahead.
TEST(ForkedChild, SeesRegisteredAndOtherMemoryAtOneMoment) {
  const Exposed exposed;
  auto* inside = new (exposed.start()) std::atomic<uint64_t>(0);
  std::atomic<uint64_t> outside = 0;
  const std::jthread counter([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) ++*inside, ++outside;
  });
  ASSERT_TRUE(eventually([&] { return outside > 0; }));
  for (int i = 0; i < 20; ++i) EXPECT_LE(Process().call([&] { return *inside - outside; }), 1);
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

TEST(Registration, FillsNoPage) {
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
Bytes replace_middle(const Exposed& exposed) {
  const Bytes middle = exposed.self.buffer.part(4 * kPage, 4 * kPage);
  require(mmap(middle.data(), middle.size(), kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
               -1, 0) != MAP_FAILED,
          "mmap");
  fill(middle, 2);
  return middle;
}

TEST(Successor, CanBeRegisteredBeforeTheOldRegionGoes) {
  Exposed exposed;
  const Bytes middle = replace_middle(exposed);
  const auto mr = register_memory(exposed.self.pd, middle);
  exposed.peer([region = *mr](Endpoint& e) { e.aim_at(region); });
  EXPECT_TRUE(exposed.peer_reads(0, 4 * kPage, 2));
  exposed.self.mr.reset();
  exposed.write(0, 4 * kPage, 3);
  EXPECT_TRUE(holds(middle, 3));
}

// A registration cache evicts regions that overlap a live one, while the peer writes each word
// once.
TEST(Eviction, LosesNoWriteToAnOverlappingRegion) {
  constexpr uint64_t kWords = 4096;
  Exposed exposed;
  auto stale = std::move(exposed.self.mr);
  replace_middle(exposed);
  const auto live = register_memory(exposed.self.pd, exposed.all());
  ASSERT_EQ(exposed.self.try_receive({}, {}), 0);
  exposed.peer.launch([region = *live](Endpoint& e) {
    e.aim_at(region);
    for (uint64_t i = 0; i < kWords; ++i) {
      e.buffer.word(0) = i;
      ASSERT_EQ(e.execute({.op = kWrite, .remote_offset = i * kSize / kWords}), IBV_WC_SUCCESS);
    }
    e.execute({.length = 0});
  });
  ibv_wc last{};
  EXPECT_TRUE(eventually([&] {
    stale = register_memory(exposed.self.pd, exposed.all());
    return ibv_poll_cq(exposed.self.cq, 1, &last) == 1;
  }));
  exposed.peer.result();
  for (uint64_t i = 0; i < kWords; ++i) ASSERT_EQ(exposed.self.buffer.word(i * kSize / kWords), i);
}

}  // namespace
}  // namespace hv::test::registration
