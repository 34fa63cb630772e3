#include "link/local/shortcut.hpp"

namespace hv::link {

using memory::Extent;
using memory::KeyEntry;

[[gnu::noinline]] bool Shortcut::learn_source(ibv_sge sge) {
  Extent extent{};
  if (own_.keys.resolve(sge.lkey, {false, own_pd_, KeyEntry::kLive}, sge.addr, sge.length,
                        extent) ||
      extent.entry->on_demand()) {
    return false;
  }
  const KeyEntry& region = *extent.entry;
  source_ = {sge.lkey, region.iova, region.length,
             reinterpret_cast<std::byte*>(uint64_t{region.address})};
  return true;
}

Shortcut::Grant Shortcut::mapped_part(const Extent& extent, const ibv_sge& sge) {
  memory::Reach& memory = peer_.side().memory;
  const uint64_t address = extent.entry->address;
  const os::Range part =
      memory.pages(extent.span) & os::Range{address, address + extent.entry->length};
  std::byte* first = memory.mapped({part.begin, extent.span, extent.entry}, part.size());
  if (part.empty() || !first) return {};
  return {sge.lkey, sge.addr - (extent.address - part.begin), part.size(), first};
}

[[gnu::noinline]] bool Shortcut::learn_target(ibv_sge to) {
  Extent extent{};
  const memory::Use use{true, qp_.pd, device::access_needed(IBV_WR_RDMA_WRITE) | KeyEntry::kLive,
                        qpn_};
  if (shared_.keys.resolve(to.lkey, use, to.addr, to.length, extent)) return false;
  target_ = mapped_part(extent, to);
  return target_.has(to);
}

[[gnu::noinline]] bool Shortcut::learn_receive(ibv_sge to, device::Visit& visit) {
  Extent extent{};
  visit.use(to.lkey);
  receive_ = {};
  if (resolve_receive(shared_, list_.header().pd, to, extent)) return false;
  carrier_ = nullptr;
  KeyEntry& region = *extent.entry;
  if (to.length <= queue::kMaxCarried && memory::may_carry(region, ring_.cq())) {
    carrier_ = &region;
    receive_ = {to.lkey, region.iova, region.length};
  } else if (memory::may_write(region)) {
    receive_ = mapped_part(extent, to);
  }
  return receive_.has(to);
}

}  // namespace hv::link
