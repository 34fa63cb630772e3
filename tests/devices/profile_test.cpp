// GID tables, and the other keys of a profile that change what requests do.
#include <map>

#include "devices/setup.hpp"

namespace hv::test {
namespace {

using Profiles = OnEachLink;
INSTANTIATE_TEST_SUITE_P(Links, Profiles, each_link(), link_name);

void use_profile(const char* profile) { setenv("HOSTVERBS_LIKE", profile, 1); }

using Entries = std::map<uint32_t, std::string>;

Entries entries_of(ibv_context* context) {
  std::array<ibv_gid_entry, 8> table{};
  const ssize_t count = ibv_query_gid_table(context, table.data(), table.size(), 0);
  require(count >= 0, "ibv_query_gid_table");
  Entries entries;
  for (const ibv_gid_entry& entry : std::span(table).first(count)) {
    entries[entry.gid_index] = gid_text(context, static_cast<int>(entry.gid_index)) +
                               (entry.gid_type == IBV_GID_TYPE_ROCE_V1 ? " v1" : " v2");
  }
  return entries;
}

TEST(GidTable, OfConnectX) {
  use_profile("connectx");
  EXPECT_EQ(entries_of(open_device()), (Entries{{0, "fe80::68:76ff:7f00:1 v1"},
                                                {1, "fe80::68:76ff:7f00:1 v2"},
                                                {2, "::ffff:127.0.0.1 v1"},
                                                {3, "::ffff:127.0.0.1 v2"}}));
}

TEST(GidTable, OfSoftRoce) {
  use_profile("soft-roce");
  EXPECT_EQ(entries_of(open_device()),
            (Entries{{0, "fe80::68:76ff:7f00:1 v2"}, {1, "::ffff:127.0.0.1 v2"}}));
}

TEST(GidTable, WithHoles) {
  use_profile("gids=empty+empty+ip-v1+empty+ip-v2");
  const Endpoint self;
  EXPECT_EQ(entries_of(self.context),
            (Entries{{2, "::ffff:127.0.0.1 v1"}, {4, "::ffff:127.0.0.1 v2"}}));
  ibv_gid_entry entry{};
  EXPECT_EQ(ibv_query_gid_ex(self.context, 1, 0, &entry, 0), ENODATA);
  EXPECT_EQ(gid_text(self.context, 3), "::");
  ibv_ah_attr path{.is_global = 1, .port_num = 1};
  ASSERT_EQ(ibv_query_gid(self.context, 1, 4, &path.grh.dgid), 0);
  EXPECT_EQ(refusal(ibv_create_ah(self.pd, &path)), EINVAL);
  path.grh.sgid_index = 4;
  EXPECT_EQ(refusal(ibv_create_ah(self.pd, &path)), 0);
}

TEST(GidTable, RoceV1ReachesNoOtherHost) {
  use_profile("connectx");
  const Endpoint self;
  // Creating an AH sends no packet, so the test may name another host's address.
  ibv_ah_attr path{.grh = {.sgid_index = 2}, .is_global = 1, .port_num = 1};
  ASSERT_EQ(inet_pton(AF_INET6, "::ffff:203.0.113.9", path.grh.dgid.raw), 1);
  EXPECT_EQ(refusal(ibv_create_ah(self.pd, &path)), EINVAL);
  path.grh.sgid_index = 3;
  EXPECT_EQ(refusal(ibv_create_ah(self.pd, &path)), 0);
}

TEST_P(Profiles, EveryIndexOfConnectXWorksOnOneHost) {
  use_profile("connectx");
  for (uint8_t index = 0; index < 4; ++index) {
    for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UD}) {
      Endpoint first({.type = type, .gid_index = index});
      Endpoint second({.type = type, .device = 1, .gid_index = index});
      join(first, second);
      second.receive({.id = index});
      EXPECT_EQ(first.execute({}), IBV_WC_SUCCESS);
      EXPECT_EQ(second.next(), done(index));
    }
  }
}

// The writes before the long one open the fast path.
TEST_P(Profiles, MaxMsgSzLimitsAMessage) {
  use_profile("max_msg_sz=8192");
  auto [peer, self] = Pair();
  EXPECT_EQ(port_of(self.context).max_msg_sz, 8192);
  for (const uint64_t offset : {0, 0, 0, 16384, 4096, 0}) {
    ASSERT_EQ(self.execute({.op = kWrite, .length = 8192, .offset = offset}), IBV_WC_SUCCESS);
  }
  EXPECT_EQ(self.execute({.op = kWrite, .length = 8193}), IBV_WC_LOC_LEN_ERR);
}

TEST_P(Profiles, SameKeysLetsAnLkeyServeAsRkey) {
  use_profile("same_keys=true");
  Endpoint first;
  Endpoint second({.device = 1});
  join(first, second);
  EXPECT_EQ(second.mr->lkey, second.mr->rkey);
  EXPECT_EQ(first.execute({.op = kWrite, .rkey = second.mr->lkey}), IBV_WC_SUCCESS);
}

// The writes leave the lkey in the fast path's translation cache.
TEST_P(Profiles, AnIwarpReadNeedsRemoteWriteOnItsTarget) {
  use_profile("iwarp");
  auto [peer, self] = Pair();
  EXPECT_EQ(self.context->device->transport_type, IBV_TRANSPORT_IWARP);
  const auto local = register_memory(self.pd, self.buffer.all(), IBV_ACCESS_LOCAL_WRITE);
  for (int i = 0; i < 3; ++i) ASSERT_EQ(self.execute({.op = IBV_WR_RDMA_READ}), IBV_WC_SUCCESS);
  for (int i = 0; i < 3; ++i) {
    ASSERT_EQ(self.execute({.op = kWrite, .lkey = local->lkey}), IBV_WC_SUCCESS);
  }
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_READ, .lkey = local->lkey}), IBV_WC_LOC_PROT_ERR);
}

}  // namespace
}  // namespace hv::test
