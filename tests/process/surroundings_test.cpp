// The device in a pid namespace whose /proc is another's, in a chroot, and on older kernels.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/shm.h>

#include <filesystem>

#include "process/old_kernel.hpp"
#include "support/cm.hpp"
#include "support/namespaces.hpp"
#include "support/peer.hpp"

namespace hv::test {
namespace {

// Into an empty folder, which is gone already.
void change_root() {
  std::string folder = std::filesystem::temp_directory_path() / "hostverbs-root.XXXXXX";
  require(mkdtemp(folder.data()) != nullptr, "mkdtemp");
  require_zero(chdir(folder.c_str()), "chdir");
  require_zero(rmdir(folder.c_str()), "rmdir");
  require_zero(chroot("."), "chroot");
}

void nothing() {}

// Both ends do both.
struct Surroundings {
  const char* name;
  int namespaces;
  void (*before_opening)();
  void (*when_open)();
  bool has_proc;
};

constexpr std::array<Surroundings, 7> kSurroundings{{
    {"PidNamespace", CLONE_NEWPID, nothing, nothing, true},
    {"PidNamespaceOnLinux5_4", CLONE_NEWPID, [] { imitate_linux_5(4); }, nothing, true},
    {"Chroot", CLONE_NEWNS, change_root, nothing, false},
    {"ChrootEnteredLater", CLONE_NEWNS, nothing, change_root, false},
    {"ChrootOnLinux5_4", CLONE_NEWNS, [] { change_root(), imitate_linux_5(4); }, nothing, false},
    {"Linux5_4", 0, [] { imitate_linux_5(4); }, nothing, true},
    {"Linux5_10", 0, [] { imitate_linux_5(10); }, nothing, true},
}};

class TheDevice : public testing::TestWithParam<Surroundings> {
 protected:
  void SetUp() override {
    if (HOSTVERBS_SANITIZED && GetParam().namespaces != 0)
      GTEST_SKIP() << "the sanitizers need a /proc of their own";
    if (GetParam().namespaces != 0 && !enter_namespaces(GetParam().namespaces))
      GTEST_SKIP() << "no namespaces";
  }

  // In a child, which in a new pid namespace is the first process.
  static void run(void (*test)(const Surroundings&)) {
    Process().call([test, where = GetParam()] {
      where.before_opening();
      test(where);
    });
  }
};

void* map_pages(int protection, int flags = MAP_PRIVATE | MAP_ANONYMOUS, int file = -1) {
  void* pages = mmap(nullptr, 2 * kPage, protection, flags, file, 0);
  require(pages != MAP_FAILED, "mmap");
  return pages;
}

int make_file() {
  const int file = memfd_create("test", 0);
  require_zero(ftruncate(file, 2 * kPage), "ftruncate");
  return file;
}

ibv_mr expose(Endpoint& owner, void* pages) {
  return *keep(register_memory(owner.pd, {static_cast<uint8_t*>(pages), 2 * kPage}));
}

constexpr Request kAdd{.op = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 5};

TEST_P(TheDevice, CarriesEveryKindOfRequest) {
  run([](const Surroundings& where) {
    auto [peer, self] = Pair();
    peer.call(where.when_open);
    where.when_open();
    fill(self.buffer.all(), 1);
    for (const uint32_t length : {8U, 8 * kPage}) {
      peer.receive({.length = length});
      EXPECT_EQ(self.execute({.length = length}), IBV_WC_SUCCESS);
      EXPECT_EQ(peer.next_receive().byte_len, length);
      EXPECT_TRUE(peer.holds(0, length, 1));
    }
    for (const bool shared : {false, true}) {
      self.aim_at(peer([shared](Endpoint& e) {
        constexpr int kBoth = PROT_READ | PROT_WRITE;
        return expose(e, shared ? map_pages(kBoth, MAP_SHARED, make_file()) : map_pages(kBoth));
      }));
      self.buffer.word(0) = 37;
      EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
      EXPECT_EQ(self.execute(kAdd), IBV_WC_SUCCESS);
      EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_READ}), IBV_WC_SUCCESS);
      EXPECT_EQ(self.buffer.word(0), 42U);
      if (on_the_wire() || (shared && !where.has_proc)) continue;
      // Only the quick ways work now: an atomic needs the mapping, and a write the system call.
      const Stopped stopped(peer);
      EXPECT_EQ(self.execute(shared ? kAdd : kSmallWrite), IBV_WC_SUCCESS);
    }
  });
}

TEST_P(TheDevice, RefusesPagesThatAnAdapterCouldNotPin) {
  run([](const Surroundings& where) {
    const Endpoint self;
    where.when_open();
    auto* pages = static_cast<char*>(map_pages(PROT_READ));
    const auto outcome = [&](int access) {
      return refusal(ibv_reg_mr(self.pd, pages, 2 * kPage, access));
    };
    EXPECT_EQ(outcome(IBV_ACCESS_REMOTE_READ), 0);
    EXPECT_EQ(outcome(IBV_ACCESS_LOCAL_WRITE), EFAULT);
    require_zero(mprotect(pages + kPage, kPage, PROT_NONE), "mprotect");
    EXPECT_EQ(outcome(IBV_ACCESS_REMOTE_READ), EFAULT);
    require_zero(munmap(pages + kPage, kPage), "munmap");
    EXPECT_EQ(outcome(IBV_ACCESS_REMOTE_READ), EFAULT);
  });
}

TEST_P(TheDevice, FailsAnAtomicOnPagesThatHaveGone) {
  run([](const Surroundings& where) {
    Endpoint self;
    self.connect(self.card());
    self.connect(self.card(self.add_qp()), 1);
    const int file = make_file();
    void* of_file = map_pages(PROT_READ | PROT_WRITE, MAP_SHARED, file);
    const int segment = shmget(IPC_PRIVATE, 2 * kPage, 0600);
    void* of_segment = shmat(segment, nullptr, 0);
    require_zero(shmctl(segment, IPC_RMID, nullptr), "shmctl");
    const auto first = register_memory(self.pd, {static_cast<uint8_t*>(of_file), 2 * kPage});
    const auto second = register_memory(self.pd, {static_cast<uint8_t*>(of_segment), 2 * kPage});
    self.aim_at(*first, 0);
    self.aim_at(*second, 1);
    where.when_open();
    require_zero(ftruncate(file, 0), "ftruncate");
    EXPECT_NE(self.execute(kAdd), IBV_WC_SUCCESS);
    require_zero(shmdt(of_segment), "shmdt");
    // It may succeed on the old pages.
    self.post({.op = kAdd.op, .id = 1, .qp = 1});
    EXPECT_EQ(self.next().wr_id, 1U);
  });
}

TEST_P(TheDevice, ConnectsAndDropsTheEventsOfWhatIsDestroyed) {
  run([](const Surroundings& where) {
    CmPeer server;
    CmSide client;
    server.call(where.when_open);
    where.when_open();
    server.listen();
    establish(server, client);
    ASSERT_EQ(rdma_resolve_addr(client.make_id(), nullptr, SocketAddress(), 0), 0);
    ASSERT_TRUE(client.has_event(kDeadline));
    client.destroy(client.id);
    EXPECT_FALSE(client.has_event());

    Endpoint self;
    self.connect(self.card());
    ASSERT_EQ(ibv_req_notify_cq(self.cq, 0), 0);
    self.post(kSmallWrite);
    ASSERT_TRUE(readable(self.channel->fd, kDeadline));
    self.links.clear();
    self.cq.reset();
    EXPECT_FALSE(readable(self.channel->fd, kGlance));
  });
}

TEST_P(TheDevice, OpensTheXrcDomainOfAFile) {
  run([](const Surroundings& where) {
    const Owned<ibv_context> context = open_device();
    where.when_open();
    ibv_xrcd_init_attr attributes{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, make_file(),
                                  O_CREAT};
    EXPECT_EQ(refusal(ibv_open_xrcd(context, &attributes)), 0);
  });
}

INSTANTIATE_TEST_SUITE_P(In, TheDevice, testing::ValuesIn(kSurroundings),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace hv::test
