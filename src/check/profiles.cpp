#include "check/profiles.hpp"

#include "check/words.hpp"
#include "queue/cq_ring.hpp"

namespace hv::check {
namespace {

struct Preset {
  std::string_view name;
  std::string_view text;
};

// docs/profiles.md gives the sources of these figures.
constexpr std::array kPresets{
    Preset{"connectx",
           "max_qp_wr=32768,max_sge=30,max_cqe=4194303,max_inline_data=988,max_inline_data_ud=512,"
           "max_qp_rd_atom=16,max_msg_sz=1073741824,needs_grh=true,same_keys=true,"
           "gids=link-local-v1+link-local-v2+ip-v1+ip-v2"},
    Preset{"e810",
           "max_qp_wr=8127,max_sge=6,max_cqe=1048574,max_inline_data=101,max_qp_rd_atom=8,"
           "atomics=false,qp_types=rc+ud,needs_grh=true"},
    Preset{"infiniband", "connectx,link_layer=infiniband"},
    Preset{"iwarp", "e810,qp_types=rc,transport=iwarp"},
    Preset{"soft-roce",
           "max_cqe=32767,max_inline_data=512,max_msg_sz=8388608,needs_grh=true,same_keys=true,"
           "qp_types=rc+uc+ud,gids=link-local-v2+ip-v2"},
};

template <uint32_t Profile::*kField, uint32_t kLeast, uint32_t kMost>
void set_limit(Profile& profile, const std::string& value) {
  const std::optional<uint32_t> number = number_in<uint32_t>(value);
  if (!number || *number < kLeast || *number > kMost) {
    throw BadSetting(os::format("{:?} is not a number from {} to {}", value, kLeast, kMost));
  }
  profile.*kField = *number;
}

template <bool Profile::*kField>
void set_flag(Profile& profile, const std::string& value) {
  profile.*kField = choose(value, "a truth value", {"false", "true", "no", "yes"}) % 2;
}

void set_types(Profile& profile, const std::string& value) {
  constexpr std::array<uint32_t, 4> kBits{1 << IBV_QPT_RC, 1 << IBV_QPT_UC, 1 << IBV_QPT_UD,
                                          1 << IBV_QPT_XRC_SEND | 1 << IBV_QPT_XRC_RECV};
  profile.qp_types = 0;
  for (const std::string& type : split(value, '+')) {
    profile.qp_types |= kBits.at(choose(type, "a QP type", {"RC", "UC", "UD", "XRC"}));
  }
  if (profile.qp_types == 0) throw BadSetting("the list needs at least one of RC, UC, UD and XRC");
}

void set_link_layer(Profile& profile, const std::string& value) {
  profile.infiniband = choose(value, "a link layer", {"ethernet", "infiniband"}) == 1;
}

void set_transport(Profile& profile, const std::string& value) {
  profile.iwarp = choose(value, "a transport", {"ib", "iwarp"}) == 1;
}

void set_gids(Profile& profile, const std::string& value) {
  using enum GidSlot::Kind;
  constexpr std::array<GidSlot, 5> kSlots{{{kEmpty, IBV_GID_TYPE_IB},
                                           {kLinkLocal, IBV_GID_TYPE_ROCE_V1},
                                           {kLinkLocal, IBV_GID_TYPE_ROCE_V2},
                                           {kIp, IBV_GID_TYPE_ROCE_V1},
                                           {kIp, IBV_GID_TYPE_ROCE_V2}}};
  profile.gids.clear();
  for (const std::string& word : split(value, '+')) {
    const GidSlot slot = kSlots.at(choose(
        word, "a kind of GID", {"empty", "link-local-v1", "link-local-v2", "ip-v1", "ip-v2"}));
    if (slot.kind != kEmpty && std::ranges::count(profile.gids, slot) != 0) {
      throw BadSetting(os::format("{} is listed twice", word));
    }
    if (profile.gids.size() == kGids) {
      throw BadSetting(os::format("the table has only {} entries", kGids));
    }
    profile.gids.push_back(slot);
  }
  if (std::ranges::count(profile.gids, kIp, &GidSlot::kind) == 0) {
    throw BadSetting("the table needs ip-v2 or ip-v1, for the device's address");
  }
}

struct Key {
  std::string_view name;
  void (*set)(Profile&, const std::string&);
};

constexpr std::array kKeys{
    Key{"max_qp_wr", set_limit<&Profile::max_qp_wr, 1, kMaxDepth>},
    Key{"max_sge", set_limit<&Profile::max_sge, 1, kMaxSge>},
    Key{"max_cqe", set_limit<&Profile::max_cqe, 1, 1 << queue::kMaxCqOrder>},
    Key{"max_inline_data", set_limit<&Profile::max_inline_data, 0, kMaxInline>},
    Key{"max_inline_data_ud", set_limit<&Profile::max_inline_data_ud, 0, kMaxInline>},
    Key{"max_qp_rd_atom", set_limit<&Profile::max_qp_rd_atom, 1, kMaxRdAtomic>},
    Key{"max_msg_sz", set_limit<&Profile::max_msg_sz, mtu_bytes(kLargestMtu), kMaxMessage>},
    Key{"atomics", set_flag<&Profile::atomics>},
    Key{"qp_types", set_types},
    Key{"needs_grh", set_flag<&Profile::needs_grh>},
    Key{"link_layer", set_link_layer},
    Key{"transport", set_transport},
    Key{"same_keys", set_flag<&Profile::same_keys>},
    Key{"gids", set_gids},
};

void apply_key(Profile& profile, const std::string& name, const std::string& value) {
  const Key& key = kKeys.at(choose(name, "a profile's key", column(kKeys, &Key::name)));
  try {
    key.set(profile, value);
  } catch (const BadSetting& bad) {
    throw BadSetting(os::format("{}: {}", key.name, bad.what()));
  }
}

void apply_list(Profile& profile, std::string_view text) {
  for (std::string name : split(text, ',')) {
    if (const std::optional<std::string> value = cut(name, '=')) {
      apply_key(profile, name, *value);
      continue;
    }
    if (names_a_file(name)) throw BadSetting("a file must stand alone; put the other keys in it");
    const size_t place = choose(name, "a profile or a .toml file", column(kPresets, &Preset::name));
    apply_list(profile, kPresets.at(place).text);
  }
}

}  // namespace

void review_key(const std::string& name, const std::string& value) {
  Profile unused;
  apply_key(unused, name, value);
}

bool names_a_file(std::string_view text) {
  return normalized(text).ends_with(".toml") || text.find('/') != std::string_view::npos;
}

Profile parse_profile(const std::string& text) {
  if (names_a_file(text)) throw BadSetting("only `hostverbs run` and `hostverbs env` read files");
  Profile profile;
  apply_list(profile, text);
  profile.max_inline_data_ud = std::min(profile.max_inline_data_ud, profile.max_inline_data);
  if (profile.infiniband) {
    if (profile.iwarp) throw BadSetting("iWARP does not run on an InfiniBand link layer");
    profile.needs_grh = false;
    profile.gids = {{GidSlot::Kind::kIp, IBV_GID_TYPE_IB}};
  }
  return profile;
}

}  // namespace hv::check
