// A port follows its interface. Each test has a network of its own, with one veth pair.
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/resource.h>

#include <thread>

#include "devices/setup.hpp"
#include "support/namespaces.hpp"

namespace hv::test {
namespace {

bool ip(const std::string& arguments) {
  // NOLINTNEXTLINE(bugprone-command-processor): the tests' own literals.
  return system(("PATH=$PATH:/usr/sbin:/sbin ip " + arguments).c_str()) == 0;
}

class Interface : public testing::Test {
 protected:
  void SetUp() override {
    if (!enter_own_network()) GTEST_SKIP() << "no network namespace";
    if (!ip("link add rail type veth peer name switch")) GTEST_SKIP() << "no iproute2, or no veth";
    // The kernel would add IPv6 addresses at a time of its own choosing.
    write_file("/proc/sys/net/ipv6/conf/all/disable_ipv6", "1");
    ASSERT_TRUE(ip("address add 10.1.0.1/24 dev rail"));
    ASSERT_TRUE(ip("link set rail up") && ip("link set switch up"));
    use_devices("a=10.1.0.1,b=127.0.2.1");
  }
};

void expect_event(ibv_context* context, ibv_event_type type) {
  const ibv_async_event event = next_event(context);
  EXPECT_EQ(event.event_type, type);
  EXPECT_EQ(event.element.port_num, 1);
}

TEST_F(Interface, DownAndUp) {
  const auto context = open_device();
  const auto other = open_device(1);
  // The port's own interface, and then the far end of its cable.
  for (const std::string name : {"rail", "switch"}) {
    EXPECT_EQ(port_of(context).state, IBV_PORT_ACTIVE);
    ASSERT_TRUE(ip("link set " + name + " down"));
    expect_event(context, IBV_EVENT_PORT_ERR);
    EXPECT_EQ(port_of(context).state, IBV_PORT_DOWN);
    EXPECT_EQ(gid_text(context, 0), "::ffff:10.1.0.1");
    EXPECT_EQ(port_of(other).state, IBV_PORT_ACTIVE);
    ASSERT_TRUE(ip("link set " + name + " up"));
    expect_event(context, IBV_EVENT_PORT_ACTIVE);
  }
  EXPECT_FALSE(readable(other->async_fd, kGlance));
}

TEST_F(Interface, ThatIsDownAtTheStart) {
  ASSERT_TRUE(ip("link set rail down"));
  const auto context = open_device();
  EXPECT_EQ(port_of(context).state, IBV_PORT_DOWN);
  ASSERT_TRUE(ip("link set rail up"));
  expect_event(context, IBV_EVENT_PORT_ACTIVE);
}

TEST_F(Interface, LosesItsAddressAndGetsItBack) {
  Endpoint first;
  Endpoint second({.device = 1});
  join(first, second);
  ASSERT_TRUE(ip("address del 10.1.0.1/24 dev rail"));
  expect_event(first.context, IBV_EVENT_GID_CHANGE);
  expect_event(first.context, IBV_EVENT_PORT_ERR);
  EXPECT_EQ(gid_text(first.context, 0), "::");
  ibv_ah_attr path = first.path_to(second.card());
  EXPECT_EQ(refusal(ibv_create_ah(first.pd, &path)), EINVAL);

  ASSERT_TRUE(ip("address add 10.1.0.1/24 dev rail"));
  expect_event(first.context, IBV_EVENT_GID_CHANGE);
  expect_event(first.context, IBV_EVENT_PORT_ACTIVE);
  EXPECT_EQ(first.execute(kSmallWrite), IBV_WC_SUCCESS);
}

TEST_F(Interface, TheDefaultDeviceKeepsItsIndexesAsAddressesComeAndGo) {
  unsetenv("HOSTVERBS_DEVICE");
  const auto context = open_device();
  EXPECT_EQ(gid_text(context, 1), "::ffff:10.1.0.1");
  ASSERT_TRUE(ip("address add 10.2.0.1/24 dev rail"));
  expect_event(context, IBV_EVENT_GID_CHANGE);
  ASSERT_TRUE(ip("address del 10.1.0.1/24 dev rail"));
  expect_event(context, IBV_EVENT_GID_CHANGE);
  EXPECT_EQ(gid_text(context, 0), "::ffff:127.0.0.1");
  EXPECT_EQ(gid_text(context, 1), "::");
  EXPECT_EQ(gid_text(context, 2), "::ffff:10.2.0.1");
  EXPECT_EQ(port_of(context).state, IBV_PORT_ACTIVE);
}

TEST_F(Interface, IndexZeroOutlastsItsAddressAndGetsItBack) {
  unsetenv("HOSTVERBS_DEVICE");
  ASSERT_TRUE(ip("route add default dev rail"));
  const auto context = open_device();
  EXPECT_EQ(gid_text(context, 0), "::ffff:10.1.0.1");
  ASSERT_TRUE(ip("link set rail down"));
  expect_event(context, IBV_EVENT_GID_CHANGE);
  EXPECT_EQ(gid_text(context, 0), "::ffff:127.0.0.1");
  ASSERT_TRUE(ip("link set rail up"));  // The default route does not come back.
  expect_event(context, IBV_EVENT_GID_CHANGE);
  EXPECT_EQ(gid_text(context, 0), "::ffff:10.1.0.1");
}

TEST_F(Interface, ChangesWhileTheDeviceIsBeingOpened) {
  const std::jthread administrator([](const std::stop_token& stop) {
    const int any = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    for (int round = 0; !stop.stop_requested(); ++round) {
      ifreq request{};
      std::string_view("switch").copy(request.ifr_name, IFNAMSIZ - 1);
      request.ifr_mtu = 1500 + round % 2;
      EXPECT_EQ(ioctl(any, SIOCSIFMTU, &request), 0);
      std::this_thread::sleep_for(std::chrono::microseconds(500));
    }
    close(any);
  });
  for (int round = 0; round < 100; ++round)
    EXPECT_EQ(port_of(open_device()).state, IBV_PORT_ACTIVE);
}

TEST_F(Interface, ChangesWaitWhileTheProcessHasNoFreeDescriptor) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "the sanitizers need descriptors of their own";
#endif
  Process administrator;
  const auto context = open_device();
  rlimit limit{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
  const rlimit exhausted{3, limit.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &exhausted), 0);
  EXPECT_TRUE(administrator.call([] { return ip("address add 10.2.0.1/24 dev switch"); }));
  EXPECT_FALSE(readable(context->async_fd, kGlance));
  EXPECT_TRUE(administrator.call([] { return ip("link set rail down"); }));
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  expect_event(context, IBV_EVENT_PORT_ERR);
}

}  // namespace
}  // namespace hv::test
