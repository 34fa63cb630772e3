// Mistakes as a project's own tests would make them. ci.sh picks one with --gtest_filter, and
// examines what the checker says of it.
#include <gtest/gtest.h>
#include <infiniband/verbs.h>
#include <sys/resource.h>
#include <unistd.h>

#include <functional>
#include <map>

namespace {

ibv_context* open_first_device() {
  ibv_device** devices = ibv_get_device_list(nullptr);
  ibv_context* context = ibv_open_device(devices[0]);
  ibv_free_device_list(devices);
  return context;
}

// Draws the error bad-call.
void deregister_nothing() { EXPECT_NE(ibv_dereg_mr(nullptr), 0); }

namespace transport {

template <class Table>
struct Buffer {
  template <class Key>
  std::vector<Key> operator()(const Table& /*table*/, const Key& /*key*/) const& {
    deregister_nothing();
    return {};
  }
};

}  // namespace transport

TEST(Stack, ThroughTheStandardLibrary) {
  open_first_device();
  const std::function<void(int)> call = [](int key) {
    transport::Buffer<std::map<int, std::string>>()({}, key);
  };
  call(1);
}

TEST(Stack, TwoPlaces) {
  open_first_device();
  deregister_nothing();
  EXPECT_NE(ibv_dealloc_pd(nullptr), 0);
}

TEST(Probe, ForRawPacketsAndInlineData) {
  ibv_context* context = open_first_device();
  ibv_pd* pd = ibv_alloc_pd(context);
  ibv_cq* cq = ibv_create_cq(context, 4, nullptr, nullptr, 0);
  ibv_qp_init_attr init{.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RAW_PACKET};
  EXPECT_EQ(ibv_create_qp(pd, &init), nullptr);
  init.qp_type = IBV_QPT_RC;
  init.cap.max_inline_data = 1 << 20;
  EXPECT_EQ(ibv_create_qp(pd, &init), nullptr);
}

TEST(Memlock, PastTheLimit) {
  constexpr size_t kBytes = 1 << 16;
  const rlimit limit{kBytes / 2, kBytes / 2};
  ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
  std::vector<char> buffer(kBytes);
  ibv_mr* mr = ibv_reg_mr(ibv_alloc_pd(open_first_device()), buffer.data(), kBytes, 0);
  EXPECT_EQ(ibv_dereg_mr(mr), 0);
}

// Leaves its parent, streams and descriptors behind, and errs once the file "go" exists.
TEST(Daemon, ErrsWhenTold) {
  open_first_device();
  ASSERT_EQ(daemon(1, 0), 0);
  closefrom(STDERR_FILENO + 1);
  for (int tries = 0; tries < 6000 && access("go", F_OK) != 0; ++tries) usleep(10'000);
  open_first_device();
  deregister_nothing();
  _exit(0);
}

}  // namespace
