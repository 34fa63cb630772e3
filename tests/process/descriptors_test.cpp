// A daemon probes for RDMA, closes all descriptors, opens files of its own, and forks.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>

#include "promises/proc.hpp"
#include "support/cm.hpp"
#include "support/endpoint.hpp"

struct ibv_buf;
extern "C" void* ibv_alloc_buf(ibv_pd* pd, size_t size, ibv_buf** handle);
extern "C" void ibv_free_buf(ibv_buf* buffer);

namespace hv::test {
namespace {

#ifdef __SANITIZE_THREAD__
constexpr bool kThreadSanitizer = true;
#else
constexpr bool kThreadSanitizer = false;
#endif
constexpr const char* kSeesARace =
    "to the sanitizer, reusing another thread's descriptor is a race";

void make_a_channel() { rdma_destroy_event_channel(rdma_create_event_channel()); }

void listen_on(const char* host) {
  rdma_cm_id* id = nullptr;
  require_zero(rdma_create_id(nullptr, &id, nullptr, RDMA_PS_TCP), "rdma_create_id");
  require_zero(rdma_bind_addr(id, SocketAddress(host, 0)), "rdma_bind_addr");
  require_zero(rdma_listen(id, 1), "rdma_listen");
  require_zero(rdma_destroy_id(id), "rdma_destroy_id");
}

void list_devices() { rdma_free_devices(rdma_get_devices(nullptr)); }

void use_verbs() {
  Endpoint self({.memory = Memory::kSharedFile});
  self.connect(self.card());
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
  ibv_buf* buffer = nullptr;
  require(ibv_alloc_buf(self.pd, kPage, &buffer) != nullptr, "ibv_alloc_buf");
  ibv_free_buf(buffer);
}

void free_a_block_after_closing() {
  ibv_buf* buffer = nullptr;
  {
    const Endpoint self;
    *static_cast<char*>(ibv_alloc_buf(self.pd, kPage, &buffer)) = 1;
  }
  ibv_free_buf(buffer);
}

void connect_to_itself() {
  CmSide server;
  CmSide client;
  server.listen();
  establish(server, client);
  server.post_receive(server.id->qp);
  client.send(client.id->qp, 1);
  EXPECT_EQ(server.received(), 1U);
}

int socket_to_itself() {
  const int made = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  sockaddr_storage name{AF_UNIX};
  auto* generic = reinterpret_cast<sockaddr*>(&name);
  socklen_t size = sizeof name;
  // Binding only the family gives it a name of the kernel's choice.
  require(bind(made, generic, sizeof name.ss_family) == 0 &&
              getsockname(made, generic, &size) == 0 && connect(made, generic, size) == 0,
          "a socket to itself");
  return made;
}

// Takes every number that the library had, for files, sockets and eventfds by turns.
class Daemon {
 public:
  Daemon() {
    closefrom(kFirst);
    for (int fd = kFirst; fd < kEnd; ++fd) {
      const int made = is_file(fd)   ? memfd_create("own", MFD_CLOEXEC)
                       : fd % 3 == 1 ? socket_to_itself()
                                     : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
      require(made == fd, "taking a descriptor");
    }
  }

  // They are all open, and nothing has been written to them.
  static bool keeps_its_files() {
    for (int fd = kFirst; fd < kEnd; ++fd) {
      uint64_t count = 0;
      const bool empty = is_file(fd) ? pread(fd, &count, sizeof count, 0) == 0
                                     : read(fd, &count, sizeof count) < 0 && errno == EAGAIN;
      if (!empty) return false;
    }
    return true;
  }

  static bool its_child_keeps_them() {
    const pid_t child = fork();
    if (child == 0) _exit(keeps_its_files() ? 0 : 1);
    int status = -1;
    return waitpid(child, &status, 0) == child && status == 0;
  }

 private:
  static constexpr int kFirst = STDERR_FILENO + 1;
  static constexpr int kEnd = 64;

  static bool is_file(int fd) { return fd % 3 == 0; }
};

struct Probe {
  const char* name;
  void (*run)();
  bool gives_a_context = false;  // Which librdmacm keeps open.
};

constexpr std::array<Probe, 6> kProbes{{{"Channel", make_a_channel},
                                        {"WildcardListener", [] { listen_on("0.0.0.0"); }},
                                        {"Verbs", use_verbs},
                                        {"BlockThatOutlivesTheDevice", free_a_block_after_closing},
                                        {"ListOfDevices", list_devices, true},
                                        {"Listener", [] { listen_on("127.0.0.1"); }, true}}};

using AfterAProbe = testing::TestWithParam<Probe>;

TEST_P(AfterAProbe, TheLibraryHoldsNoMoreDescriptorsOrThreads) {
  if (GetParam().gives_a_context) list_devices();
  // A sanitizer starts a thread of its own along with the first.
  std::thread([] {}).join();
  const size_t descriptors = descriptors_of(getpid()).size();
  const size_t threads = threads_of(getpid()).size();
  for (int round = 0; round < 2; ++round) {
    GetParam().run();
    // The background thread opens a socket for a moment when it hears of an interface's change.
    EXPECT_TRUE(eventually([&] { return descriptors_of(getpid()).size() <= descriptors; }));
    // A thread leaves /proc a moment after it is joined.
    EXPECT_TRUE(eventually([&] { return threads_of(getpid()).size() <= threads; }));
  }
}

TEST_P(AfterAProbe, ADaemonKeepsItsFilesAndCanUseTheDevice) {
  if (kThreadSanitizer && GetParam().gives_a_context) GTEST_SKIP() << kSeesARace;
  GetParam().run();
  const Daemon daemon;
  EXPECT_TRUE(Daemon::its_child_keeps_them());
  connect_to_itself();
  use_verbs();
  EXPECT_TRUE(Daemon::keeps_its_files());
  EXPECT_TRUE(Daemon::its_child_keeps_them());
}

INSTANTIATE_TEST_SUITE_P(Probes, AfterAProbe, testing::ValuesIn(kProbes),
                         [](const auto& test) { return test.param.name; });

// A thread that lived on could be between epoll and a read, and would go back to epoll after a
// stop.
TEST(Descriptors, TheBackgroundThreadEndsBeforeTheirNumbersAreFree) {
  std::thread([] {}).join();  // A sanitizer starts a thread of its own along with the first.
  // By id and not by count, since a thread leaves /proc only a moment after it is joined.
  const auto has_new_thread = [before = threads_of(getpid())] {
    return !std::ranges::includes(before, threads_of(getpid()));
  };
  const std::array<void (*)(), 3> ways{[] { closefrom(STDERR_FILENO + 1); },
                                       [] { close_range(STDERR_FILENO + 1, ~0U, 0); },
                                       [] {
                                         for (int fd = STDERR_FILENO + 1; fd < 1024; ++fd)
                                           close(fd);
                                       }};
  for (const auto close_all : ways) {
    ibv_context* context = open_device().release();
    EXPECT_TRUE(has_new_thread());
    close_all();
    EXPECT_TRUE(eventually([&] { return !has_new_thread(); }));
    EXPECT_EQ(ibv_close_device(context), 0);
  }
}

TEST(Descriptors, AnIdsContextOutlivesIt) {
  rdma_cm_id* id = nullptr;
  ASSERT_EQ(rdma_create_id(nullptr, &id, nullptr, RDMA_PS_TCP), 0);
  ASSERT_EQ(rdma_bind_addr(id, SocketAddress()), 0);
  ibv_context* context = id->verbs;
  ASSERT_EQ(rdma_destroy_id(id), 0);
  EXPECT_EQ(refusal(ibv_alloc_pd(context)), 0);
  EXPECT_EQ(CmSide().pd->context, context);
}

// This is also run with the checker, which then has a finding to send.
TEST(Descriptors, ARefusedCallSparesTheProgramsFiles) {
  open_device().reset();
  const Daemon daemon;
  EXPECT_EQ(refusal(ibv_create_cq(open_device(), 0, nullptr, nullptr, 0)), EINVAL);
  EXPECT_TRUE(Daemon::keeps_its_files());
}

TEST(Descriptors, CleaningUpLateSparesTheProgramsFiles) {
  if (kThreadSanitizer) GTEST_SKIP() << kSeesARace;
  rdma_event_channel* events = rdma_create_event_channel();
  ibv_context* context = open_device().release();
  ibv_comp_channel* completions = ibv_create_comp_channel(context);
  ibv_cq* cq = ibv_create_cq(context, 4096, nullptr, nullptr, 0);
  const Daemon daemon;
  EXPECT_EQ(ibv_destroy_cq(cq), 0);
  EXPECT_EQ(ibv_destroy_comp_channel(completions), 0);
  rdma_destroy_event_channel(events);
  EXPECT_EQ(ibv_close_device(context), 0);
  EXPECT_TRUE(Daemon::keeps_its_files());
  EXPECT_TRUE(Daemon::its_child_keeps_them());
}

}  // namespace
}  // namespace hv::test
