// The verbs that query a device, its port, its GIDs and its P_Keys.
#include <cstring>

#include "abi/entry.hpp"
#include "verbs/device_attributes.hpp"

#undef ibv_query_port

namespace hv::abi {
namespace {

// Copies a struct to a program whose <infiniband/verbs.h> may be older or newer than ours, so the
// program's `size` decides.
template <class T>
void copy_out(void* to, size_t size, const T& value) {
  std::memset(to, 0, size);
  std::memcpy(to, &value, std::min(size, sizeof value));
}

int query_port(ibv_context* context, uint8_t port, ibv_port_attr* attr, size_t size) {
  return status([&] {
    verbs::check_port(port);
    const verbs::Device& device = verbs::Context::known(context).device;
    copy_out(attr, size, device.port.attributes(device.is_down()));
  });
}

const Profile& profile_of(ibv_context* context) {
  return verbs::Context::known(context).driver.profile;
}

ibv_device_attr attributes_of(ibv_context* context) {
  return verbs::device_attributes(verbs::Context::known(context).device.info, profile_of(context));
}

void describe_paging(ibv_device_attr_ex& all, const Profile& profile) {
  constexpr uint32_t kMessages =
      IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
  const uint32_t reliable = kMessages | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ |
                            newer::kOdpAtomicWrite | (profile.atomics ? IBV_ODP_SUPPORT_ATOMIC : 0);
  all.odp_caps = {IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
                  {reliable | newer::kOdpFlush, kMessages | IBV_ODP_SUPPORT_WRITE, kMessages}};
  all.xrc_odp_caps = profile.has_xrc() ? reliable & ~IBV_ODP_SUPPORT_RECV : 0;
}

int query_device_ex(ibv_context* context, const ibv_query_device_ex_input* input,
                    ibv_device_attr_ex* attr, size_t size) {
  return status([&] {
    if (input) require_at_most("comp_mask", input->comp_mask, 0);
    ibv_device_attr_ex all{.orig_attr = attributes_of(context), .phys_port_cnt_ex = 1};
    all.device_cap_flags_ex = all.orig_attr.device_cap_flags | newer::kDeviceFlushGlobal |
                              newer::kDeviceFlushPersistent | newer::kDeviceAtomicWrite;
    describe_paging(all, profile_of(context));
    all.completion_timestamp_mask = UINT64_MAX;
    all.hca_core_clock = 1'000'000;  // In kHz.
    all.max_dm_size = kMaxDeviceMemory;
    copy_out(attr, size, all);
  });
}

int query_rt_values(ibv_context*, ibv_values_ex* values) {
  return status([&] {
    require_at_most("comp_mask", values->comp_mask, IBV_VALUES_MASK_RAW_CLOCK);
    // As adapters do, this puts the whole tick count into tv_nsec.
    if (values->comp_mask != 0) values->raw_clock = {0, static_cast<long>(os::ticks())};
  });
}

ibv_gid_entry entry_at(uint32_t index, const Gid& gid) {
  return {std::bit_cast<ibv_gid>(gid.value), index, kPort, gid.type, gid.interface};
}

// Returns nothing for an empty entry of the GID table.
std::optional<ibv_gid_entry> gid_entry(ibv_context* context, uint32_t port, uint32_t index) {
  verbs::check_port(port);
  require_at_most("GID index", index, kGids - 1);
  const std::optional<Gid> gid = verbs::Context::known(context).device.port.gids()[index];
  return gid ? std::optional(entry_at(index, *gid)) : std::nullopt;
}

}  // namespace

void add_device_ops(verbs_context& verbs) {
  verbs.query_port = query_port;
  verbs.query_device_ex = query_device_ex;
  verbs.query_rt_values = query_rt_values;
}

HV_EXPORT int ibv_query_device(ibv_context* context, ibv_device_attr* attr) {
  return status([&] { *attr = attributes_of(context); });
}

HV_EXPORT int ibv_query_port(ibv_context* context, uint8_t port, _compat_ibv_port_attr* attr) {
  // Programs that call this symbol have ibv_port_attr as it was before port_cap_flags2 was added.
  return query_port(context, port, reinterpret_cast<ibv_port_attr*>(attr),
                    offsetof(ibv_port_attr, port_cap_flags2));
}

HV_EXPORT int ibv_query_gid(ibv_context* context, uint8_t port, int index, ibv_gid* gid) {
  return zero_or_minus_one(
      [&] { *gid = gid_entry(context, port, index).value_or(ibv_gid_entry{}).gid; });
}

HV_EXPORT int _ibv_query_gid_ex(ibv_context* context, uint32_t port, uint32_t index,
                                ibv_gid_entry* entry, uint32_t flags, size_t entry_size) {
  return status([&] {
    require_at_most("flags", flags, 0);
    const std::optional<ibv_gid_entry> found = gid_entry(context, port, index);
    if (!found) refuse(ENODATA, {Reason::kBadValue, "an unused GID index", index});
    copy_out(entry, entry_size, *found);
  });
}

HV_EXPORT ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, size_t room,
                                       uint32_t flags, size_t entry_size) {
  size_t count = 0;
  const int error = status([&] {
    const GidTable gids = verbs::Context::known(context).device.port.gids();
    require_at_most("flags", flags, 0);
    const auto empty = std::ranges::count(gids, std::optional<Gid>());
    if (const size_t used = gids.size() - empty; room < used)
      refuse(EINVAL, {Reason::kBelowLimit, "max_entries", room, used});
    for (uint32_t index = 0; const std::optional<Gid>& gid : gids) {
      if (gid) {
        copy_out(reinterpret_cast<std::byte*>(entries) + count++ * entry_size, entry_size,
                 entry_at(index, *gid));
      }
      ++index;
    }
  });
  return error != 0 ? -error : static_cast<ssize_t>(count);
}

HV_EXPORT int ibv_query_pkey(ibv_context* context, uint8_t port, int index, __be16* pkey) {
  return zero_or_minus_one([&] {
    verbs::Context::known(context);
    verbs::check_port(port);
    require_at_most("pkey_index", index, 0);
    *pkey = kDefaultPkey;
  });
}

HV_EXPORT int ibv_get_pkey_index(ibv_context* context, uint8_t port, __be16 pkey) {
  return zero_or_minus_one([&] {
    verbs::Context::known(context);
    verbs::check_port(port);
    if (pkey != kDefaultPkey) {
      refuse(ENOENT, {Reason::kBadValue, "pkey", pkey, kDefaultPkey});
    }
  });
}

// Returns 0, since only the last bytes of a message are written in order.
HV_EXPORT int ibv_query_qp_data_in_order(ibv_qp*, ibv_wr_opcode, uint32_t) { return 0; }

}  // namespace hv::abi
