// Exports in one process, and their imports in another.
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <deque>
#include <thread>

#include "mapped/shared_pages.hpp"
#include "mr/imports.hpp"
#include "os/memory_lock.hpp"
#include "os/thread.hpp"
#include "support/process.hpp"

namespace hv::test {
namespace {

os::Range range_of(Bytes bytes) {
  return {address_of(bytes.data()), address_of(bytes.data()) + bytes.size()};
}

// What an owner's regions do with exports.
struct Owner {
  explicit Owner(mr::ExportTable& table) : exports(table, [this] { ++withdrawals; }) {}

  Bytes make(Kind kind, size_t size = kHugePage) { return memory.emplace_back(kind, size).all(); }
  uint64_t add(Bytes bytes) {
    const os::Range range = range_of(bytes);
    return uses.emplace_back(exports.add(range, os::Maps().next(range.begin).value())).id();
  }

  std::deque<SharedPages> memory;
  int withdrawals = 0;
  mr::Exports exports;
  std::vector<mr::Exports::Use> uses;
};

struct Offered {
  uint64_t id = 0;
  Bytes bytes;  // In the owner.
  FileName file;
};

class Exporting : public testing::Test {
 protected:
  template <class Function>
  auto in_owner(Function function) {
    return process.call([function, there = owner] { return function(*there); });
  }

  Offered offer(Kind kind) {
    return in_owner([kind](Owner& o) {
      const Bytes bytes = o.make(kind);
      fill(bytes, 1);
      return Offered{o.add(bytes), bytes, FileName(mapping_at(bytes.data()))};
    });
  }

  // Empty unless they are mapped.
  Bytes reach(uint64_t id, Bytes bytes) {
    const mr::Import* import = imports.find(id);
    std::byte* ours = import ? import->find(address_of(bytes.data()), bytes.size()) : nullptr;
    return {reinterpret_cast<uint8_t*>(ours), ours ? bytes.size() : 0};
  }

  void expect_the_same_pages(const Offered& offered) {
    {
      const Stopped stopped(process);
      const Bytes ours = reach(offered.id, offered.bytes);
      ASSERT_FALSE(ours.empty());
      EXPECT_TRUE(holds(ours, 1));
      fill(ours, 2);
    }
    EXPECT_TRUE(process.call([bytes = offered.bytes] { return holds(bytes, 2); }));
  }

  mr::ExportEntry& entry(uint64_t id) { return table->entries[mr::ExportTable::index_of(id)]; }

  Shared<mr::ExportTable> table;
  Process process;
  Owner* owner = process.call([shared = table.get()] {
    const auto made = std::make_shared<Owner>(*shared);
    keep_alive(made);
    return made.get();
  });
  mr::Imports imports{process.pid(), *table.get()};
};

class EachKind : public Exporting, public testing::WithParamInterface<Kind> {
  void SetUp() override {
    if (!can_export(GetParam())) GTEST_SKIP() << "needs huge pages or CAP_CHECKPOINT_RESTORE";
  }
};
INSTANTIATE_TEST_SUITE_P(Exporting, EachKind, testing::ValuesIn(kKinds),
                         [](const auto& kind) { return name_of(kind.param); });

TEST_P(EachKind, IsMappedWhileItsOwnerIsStopped) { expect_the_same_pages(offer(GetParam())); }

TEST_P(EachKind, NeedsNoCapabilityUnlessItIsAnonymous) {
  process.call(drop_capabilities);
  drop_capabilities();
  const Offered offered = offer(GetParam());
  if (GetParam() == Kind::kAnonymous) {
    EXPECT_EQ(offered.id, 0U);
  } else {
    expect_the_same_pages(offered);
  }
}

TEST_P(EachKind, SaysWhetherItMayShrink) {
  const Kind kind = GetParam();
  const bool fixed =
      kind == Kind::kSealedMemfd || kind == Kind::kSystemV || kind == Kind::kAnonymous;
  const mr::Import* import = imports.find(offer(kind).id);
  EXPECT_EQ(in_owner([](Owner& o) { return o.uses.back().may_shrink(); }), !fixed);
  ASSERT_NE(import, nullptr);
  EXPECT_EQ(import->may_fault, !fixed);
}

TEST_P(EachKind, HasOneExportForManyMrsAndLeavesNothingBehind) {
  const Offered offered = offer(GetParam());
  const size_t descriptors = offered.file.descriptors_in(process.pid());
  in_owner([=](Owner& o) {
    for (size_t i = 0; i < 100; ++i)
      EXPECT_EQ(o.add(offered.bytes.subspan(i * 999, 8)), offered.id);
    o.uses.resize(1);
    EXPECT_EQ(o.withdrawals, 0);
  });
  EXPECT_EQ(offered.file.descriptors_in(process.pid()), descriptors);
  EXPECT_EQ(descriptors == 0, GetParam() == Kind::kSystemV);
  const mr::Import* import = imports.find(offered.id);
  imports.sweep();
  EXPECT_EQ(imports.find(offered.id), import);
  EXPECT_EQ(offered.file.mappings_in(getpid()), 1U);
  EXPECT_EQ(offered.file.descriptors_in(getpid()), 0U);

  in_owner([](Owner& o) {
    o.uses.clear();
    EXPECT_EQ(o.withdrawals, 1);
    o.memory.clear();
  });
  imports.sweep();
  EXPECT_EQ(offered.file.mappings_in(getpid()), 0U);
  EXPECT_EQ(offered.file.descriptors_in(process.pid()), 0U);
}

TEST_F(Exporting, ShareableAllocationsStayMappedBetweenMrs) {
  const auto allocate = [](Owner& o) {
    o.uses.clear();
    const Bytes bytes{static_cast<uint8_t*>(mr::shareable::allocate(kPage, kPage)), kPage};
    fill(bytes, 1);
    const uint64_t id = o.add(bytes);
    EXPECT_FALSE(o.uses.back().may_shrink());
    EXPECT_EQ(o.withdrawals, 0);
    return Offered{id, bytes};
  };
  process.call(drop_capabilities);
  const Offered first = in_owner(allocate);
  expect_the_same_pages(first);
  const Offered second = in_owner(allocate);
  EXPECT_EQ(second.id, first.id);
  expect_the_same_pages(second);
}

TEST_F(Exporting, OnlyTheArenasOwnFileIsTakenNotToShrink) {
  in_owner([](Owner& o) {
    const Bytes block{static_cast<uint8_t*>(mr::shareable::allocate(kPage, kPage)), kPage};
    o.add(block);
    EXPECT_FALSE(o.uses.back().may_shrink());
    o.make(Kind::kMemfd);
    ASSERT_EQ(mmap(block.data(), kPage, PROT_READ, MAP_SHARED | MAP_FIXED, o.memory[0].fd(), 0),
              block.data());
    o.add(block);
    EXPECT_TRUE(o.uses.back().may_shrink());
  });
}

TEST_F(Exporting, ALaterExportOfTheSameEntryHasAnotherId) {
  const Offered first = offer(Kind::kMemfd);
  expect_the_same_pages(first);
  in_owner([](Owner& o) { o.uses.clear(); });
  const Offered second = offer(Kind::kMemfd);
  ASSERT_EQ(&entry(second.id), &entry(first.id));
  EXPECT_EQ(imports.find(first.id), nullptr);
  expect_the_same_pages(second);
  EXPECT_EQ(first.file.mappings_in(getpid()), 0U);
}

TEST_F(Exporting, TwoWindowsOfAFileShareADescriptor) {
  const Offered whole = offer(Kind::kMemfd);
  const Offered window = in_owner([](Owner& o) {
    void* start = mmap(nullptr, kPage, PROT_READ, MAP_SHARED, o.memory.back().fd(), 3 * kPage);
    const Bytes bytes{static_cast<uint8_t*>(start), kPage};
    return Offered{o.add(bytes), bytes};
  });
  EXPECT_EQ(whole.file.descriptors_in(process.pid()), 2U);  // One is the program's.
  fill(reach(whole.id, whole.bytes).subspan(3 * kPage, kPage), 5);
  ASSERT_EQ(reach(window.id, window.bytes).size(), kPage);
  EXPECT_TRUE(holds(reach(window.id, window.bytes), 5));
  EXPECT_FALSE(imports.find(window.id)->writable);
  EXPECT_EQ(imports.find(window.id)->find(address_of(window.bytes.data()) + 1, kPage), nullptr);
}

TEST_F(Exporting, AnMrMaySpanTheSplitMappingsOfOneFile) {
  expect_the_same_pages(in_owner([](Owner& o) {
    const Bytes bytes = o.make(Kind::kFile);
    fill(bytes, 1);
    EXPECT_EQ(madvise(bytes.data() + kPage, kPage, MADV_DONTFORK), 0);
    return Offered{o.add(bytes), bytes};
  }));
}

TEST_F(Exporting, AnMrThatLeavesItsFileHasNoId) {
  in_owner([](Owner& o) {
    const Bytes bytes = o.make(Kind::kMemfd, 2 * kPage);
    const auto replace = [&](int flags, int fd) {
      return mmap(bytes.data() + kPage, kPage, PROT_READ | PROT_WRITE, flags | MAP_FIXED, fd, 0);
    };
    ASSERT_NE(replace(MAP_SHARED, o.memory.back().fd()), MAP_FAILED);  // Its first page again.
    EXPECT_EQ(o.add(bytes), 0U);
    ASSERT_NE(replace(MAP_PRIVATE | MAP_ANONYMOUS, -1), MAP_FAILED);
    EXPECT_EQ(o.add(bytes), 0U);
    EXPECT_NE(o.add(bytes.first(kPage)), 0U);
  });
}

TEST_F(Exporting, AnotherFileAtTheSamePathIsNotTaken) {
  in_owner([](Owner& o) {
    drop_capabilities();
    const Bytes bytes = o.make(Kind::kFile);
    const std::string decoy = o.memory.back().path() + " (deleted)";
    unlink(o.memory.back().path().c_str());
    std::ofstream(decoy) << "another file";
    EXPECT_EQ(o.add(bytes), 0U);
    unlink(decoy.c_str());
  });
}

TEST_F(Exporting, DescriptorsAreLeftToTheProgram) {
  in_owner([](Owner& o) {
    const rlimit limit{64, 64};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    int exported = 0;
    for (int i = 0; i < 100; ++i) exported += o.add(o.make(Kind::kFile, kPage)) != 0;
    EXPECT_EQ(exported, 4);
    o.uses.clear();
    EXPECT_NE(o.add(o.memory.back().all()), 0U);
  });
}

TEST_F(Exporting, AFullTableGivesNoId) {
  in_owner([](Owner& o) {
    o.make(Kind::kMemfd, kPage);
    for (uint32_t i = 0; i <= mr::ExportTable::kSize; ++i) {
      void* start = mmap(nullptr, kPage, PROT_READ, MAP_SHARED, o.memory.back().fd(), 0);
      ASSERT_EQ(o.add({static_cast<uint8_t*>(start), kPage}) != 0, i < mr::ExportTable::kSize);
    }
  });
}

TEST_F(Exporting, AForkedChildInheritsNoDescriptorAndNoImport) {
  const Offered offered = offer(Kind::kFile);
  ASSERT_NE(imports.find(offered.id), nullptr);
  const Process ours;
  EXPECT_EQ(offered.file.mappings_in(ours.pid()), 0U);
  process.call([=] {
    EXPECT_EQ(offered.file.descriptors_in(getpid()), 1U);
    Process child;
    child.call(os::close_uninherited);  // As the library's fork handler does.
    EXPECT_EQ(offered.file.descriptors_in(child.pid()), 0U);
  });
}

TEST_F(Exporting, MlockallLeavesOutAnImport) {
  const Offered offered = offer(Kind::kMemfd);
  const Bytes ours = reach(offered.id, offered.bytes);
  ASSERT_FALSE(ours.empty());
  if (os::lock_all_but_ours(MCL_CURRENT | MCL_ONFAULT, mlockall) != 0) {
    GTEST_SKIP() << "RLIMIT_MEMLOCK is too low";
  }
  EXPECT_FALSE(has_flag(address_of(ours.data()), "lo"));
}

TEST_F(Exporting, ADamagedEntryMapsNothing) {
  using Damage = void (*)(mr::ExportEntry&);
  for (const Damage damage : std::initializer_list<Damage>{
           [](auto& e) { e.end = e.begin - kPage; }, [](auto& e) { e.end = uint64_t{1} << 61; },
           [](auto& e) { e.begin.add(); }, [](auto& e) { e.offset = -uint64_t{kPage}; },
           [](auto& e) { e.inode.add(); }, [](auto& e) { e.device.add(); },
           [](auto& e) { e.fd = -7; }, [](auto& e) { e.fd = STDIN_FILENO; }}) {
    const Offered offered = offer(Kind::kSealedMemfd);
    damage(entry(offered.id));
    EXPECT_EQ(imports.find(offered.id), nullptr);
  }
  const Offered segment = offer(Kind::kSystemV);
  entry(segment.id).end.add(kPage);
  EXPECT_EQ(imports.find(segment.id), nullptr);
  EXPECT_EQ(segment.file.mappings_in(getpid()), 0U);
  EXPECT_EQ(imports.find(0), nullptr);
}

TEST_F(Exporting, ADeviceIsNeverMapped) {
  const Offered offered = offer(Kind::kMemfd);
  struct stat zero {};
  ASSERT_EQ(stat("/dev/zero", &zero), 0);
  entry(offered.id).fd = process.call([] { return open("/dev/zero", O_PATH); });
  entry(offered.id).device = zero.st_dev;
  entry(offered.id).inode = zero.st_ino;
  EXPECT_EQ(imports.find(offered.id), nullptr);
}

// A process that imports from itself, as one with a QP connected to its own does.
struct Loopback {
  explicit Loopback(Kind kind)
      : bytes(owner.make(kind)), import(imports.find(owner.add(bytes))), fd(owner.memory[0].fd()) {
    require(import != nullptr, "importing");
  }

  std::unique_ptr<mr::ExportTable> table = std::make_unique<mr::ExportTable>();
  Owner owner{*table};
  mr::Imports imports{getpid(), *table};
  Bytes bytes;
  const mr::Import* import;
  int fd;
};

TEST(Importing, KeepsTheProgramsPosixLocks) {
  for (const Kind kind : {Kind::kUnlinkedFile, Kind::kMemfd}) {
    const Shared<mr::ExportTable> table;
    Owner owner(*table.get());
    const Bytes bytes = owner.make(kind);
    const int fd = owner.memory[0].fd();
    struct flock lock = {.l_type = F_WRLCK};
    ASSERT_EQ(fcntl(fd, F_SETLK, &lock), 0);
    EXPECT_NE(mr::Imports(getpid(), *table.get()).find(owner.add(bytes)), nullptr);
    owner.uses.clear();
    // This kind of lock conflicts with the other, even within a process.
    ASSERT_EQ(fcntl(fd, F_OFD_GETLK, &lock), 0);
    EXPECT_EQ(lock.l_type, F_WRLCK);
  }
}

TEST(Importing, IsNoCancellationPoint) {
  const Shared<mr::ExportTable> table;
  Owner owner(*table.get());
  const uint64_t id = owner.add(owner.make(Kind::kFile));
  mr::Imports imports(getpid(), *table.get());
  const mr::Import* import = nullptr;
  std::thread([&] {
    pthread_cancel(pthread_self());
    import = imports.find(id);
    imports.sweep();
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
  }).join();
  EXPECT_NE(import, nullptr);
}

TEST_F(Exporting, ATruncatedFileBreaksItsImportAndKillsNobody) {
  const Offered offered = offer(Kind::kMemfd);
  const Offered other = offer(Kind::kMemfd);
  const mr::Import* import = imports.find(offered.id);
  const Bytes ours = reach(offered.id, offered.bytes);
  ASSERT_FALSE(reach(other.id, other.bytes).empty());
  in_owner([](Owner& o) { EXPECT_EQ(ftruncate(o.memory[0].fd(), kPage), 0); });
  EXPECT_FALSE(import->reach([=] { ours[kPage] = 4; }));
  EXPECT_EQ(imports.find(offered.id), nullptr);
  // Another thread may be under way, and its access to a page that is left happens once.
  EXPECT_TRUE(import->reach([=] { fill(ours.first(kPage), 3); }));
  EXPECT_TRUE(process.call([=] { return holds(offered.bytes.first(kPage), 3); }));
  expect_the_same_pages(other);
}

TEST(BusGuard, SurvivesHugePagesThatCannotBeHad) {
  const int fd = memfd_create("test", MFD_HUGETLB | MFD_ALLOW_SEALING);
  if (fd < 0 || can_export(Kind::kHugePages)) GTEST_SKIP() << "needs an empty pool of huge pages";
  ASSERT_EQ(ftruncate(fd, kHugePage), 0);
  ASSERT_EQ(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK), 0);
  void* start = mmap(nullptr, kHugePage, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
  const Shared<mr::ExportTable> table;
  Owner owner(*table.get());
  mr::Imports imports(getpid(), *table.get());
  const mr::Import* import = imports.find(owner.add({static_cast<uint8_t*>(start), kHugePage}));
  ASSERT_NE(import, nullptr);
  EXPECT_FALSE(import->reach([=] { import->first[kPage] = std::byte{1}; }));
}

TEST(BusGuard, IsNotInstalledForMemoryThatCannotFault) {
  struct sigaction before {};
  struct sigaction after {};
  sigaction(SIGBUS, nullptr, &before);
  const Loopback sealed(Kind::kSealedMemfd);
  const Loopback segment(Kind::kSystemV);
  sigaction(SIGBUS, nullptr, &after);
  EXPECT_EQ(after.sa_handler, before.sa_handler);
}

TEST_F(Exporting, AThreadThatBlocksSigbusGetsNoImportThatMayFault) {
  const Offered file = offer(Kind::kFile);
  const Offered sealed = offer(Kind::kSealedMemfd);
  {
    const os::NoSignals blocked;
    EXPECT_EQ(imports.find(file.id), nullptr);
    EXPECT_NE(imports.find(sealed.id), nullptr);
  }
  EXPECT_NE(imports.find(file.id), nullptr);
}

// The wait status of a child that sets an action for SIGBUS, imports a file, truncates it, and runs
// `work`. Only a child that has no handler yet shows how ours is installed.
template <class Work>
int status_with(const struct sigaction& action, Work work) {
  const pid_t child = fork();
  if (child == 0) {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    sigaction(SIGBUS, &action, nullptr);
    const Loopback file(Kind::kMemfd);
    if (ftruncate(file.fd, 0) == 0) work(file);
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  return status;
}

void fault_in_the_program(const Loopback& file) {
  *static_cast<volatile uint8_t*>(file.bytes.data()) = 1;
}
void send_sigbus(const Loopback& /*file*/) { raise(SIGBUS); }
bool died_of_sigbus(int status) { return WIFSIGNALED(status) && WTERMSIG(status) == SIGBUS; }

struct sigaction action_of(void (*handler)(int), unsigned flags = 0) {
  struct sigaction action {};
  action.sa_handler = handler;
  action.sa_flags = static_cast<int>(flags);
  return action;
}

// These tests need a process in which no import has installed the handler, as ctest gives them.
TEST(BusGuard, LeavesOtherSignalsToTheDefaultAction) {
  EXPECT_TRUE(died_of_sigbus(status_with(action_of(SIG_DFL), fault_in_the_program)));
  EXPECT_TRUE(died_of_sigbus(status_with(action_of(SIG_DFL), send_sigbus)));
  EXPECT_TRUE(died_of_sigbus(status_with(action_of(SIG_IGN), fault_in_the_program)));
  EXPECT_EQ(status_with(action_of(SIG_IGN), send_sigbus), 0);
  EXPECT_TRUE(
      died_of_sigbus(status_with(action_of([](int) {}, SA_RESETHAND), fault_in_the_program)));
}

TEST(BusGuard, PassesOnlyOtherFaultsToTheProgramsHandler) {
  static const void* expected = nullptr;
  struct sigaction action {};
  action.sa_flags = SA_SIGINFO;
  sigaddset(&action.sa_mask, SIGUSR1);
  action.sa_sigaction = [](int, siginfo_t* info, void*) {
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    const bool mask = sigismember(&blocked, SIGUSR1) && !sigismember(&blocked, SIGUSR2);
    _exit(info->si_addr == expected && mask ? 42 : 1);
  };
  const int status = status_with(action, [](const Loopback& file) {
    file.import->reach([&] { *file.import->first = {}; });
    expected = file.bytes.data();
    std::atomic_signal_fence(std::memory_order_seq_cst);
    fault_in_the_program(file);
  });
  EXPECT_TRUE(WIFEXITED(status));
  EXPECT_EQ(WEXITSTATUS(status), 42);
}

}  // namespace
}  // namespace hv::test
