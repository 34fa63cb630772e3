#include "device/pd.hpp"

namespace hv::device {
namespace {

std::unique_ptr<memory::Region> make_region(Device& device, const Mr::Wanted& wanted) {
  // Optional flags, such as relaxed ordering, may be ignored.
  const uint32_t access = wanted.access & (IBV_ACCESS_OPTIONAL_FIRST - 1);
  constexpr uint32_t kKnown = IBV_ACCESS_LOCAL_WRITE | memory::kRemoteAccess | IBV_ACCESS_MW_BIND |
                              IBV_ACCESS_ZERO_BASED | IBV_ACCESS_HUGETLB | IBV_ACCESS_ON_DEMAND;
  if (access & ~kKnown) refuse(EINVAL, {Reason::kBadValue, "access", access, kKnown});
  require_supported("access", access, kKnown & ~IBV_ACCESS_ON_DEMAND);
  if ((access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) &&
      !(access & IBV_ACCESS_LOCAL_WRITE)) {
    refuse(EINVAL, {Reason::kBadValue, "access", access, access | IBV_ACCESS_LOCAL_WRITE});
  }
  const auto address = reinterpret_cast<uintptr_t>(wanted.address);
  const bool zero_based = access & IBV_ACCESS_ZERO_BASED;
  const uint64_t iova = zero_based ? 0 : wanted.iova;
  require_at_most("length", wanted.length,
                  std::min(kMaxRegionSize, UINT64_MAX - std::max(address, iova)));
  if (!zero_based && iova % os::page_size() != address % os::page_size()) {
    refuse(EINVAL, {Reason::kMisaligned, "iova within its page", iova % os::page_size(),
                    address % os::page_size()});
  }
  return std::make_unique<memory::Region>(
      device.regions,
      memory::Registration{{address, address + wanted.length}, iova, wanted.pd->handle, access});
}

}  // namespace

Pd::Pd(Context& opened) : ibv_pd{opened.handle()}, Object(opened), number_(device().pd_handles) {
  handle = number_;
}

Mr::Mr(Context& opened, const Wanted& wanted)
    : ibv_mr{opened.handle()},
      Object(opened),
      wanted_(wanted),
      pd_(opened, wanted.pd),
      region_(make_region(device(), wanted)) {
  show(wanted);
}

void Mr::show(const Wanted& wanted) {
  wanted_ = wanted;
  pd = wanted.pd;
  addr = wanted.address;
  length = wanted.length;
  handle = lkey = region_->lkey();
  rkey = region_->rkey();
  device().observers.tell(&Observer::registered, *region_);
}

void Mr::revoke(memory::Region& region) {
  device().observers.tell(&Observer::deregistering, region);
  region.revoke();
  device().link().await_visitors(Revoked::region(region.rkey()));
}

void Mr::register_again(const Wanted& wanted) {
  std::unique_lock lock(device().control);
  Hold<Pd> other_pd(owner(), wanted.pd);
  const std::unique_ptr<memory::Region> old = std::exchange(region_, make_region(device(), wanted));
  pd_.swap(other_pd);
  show(wanted);
  lock.unlock();
  revoke(*old);
  lock.lock();
}

Ah::Ah(Context& opened, Pd& domain, const ibv_ah_attr& attr)
    : AddressVector(opened.device.port.resolve(attr)),
      Object(opened),
      pd_(opened, &domain),
      number_(device().ah_handles) {
  if (!attr.is_global && !device().profile.infiniband) refuse(EINVAL, kNoGrh);
  by_wire = device().link().uses_wire(destination);
  context = opened.handle();
  pd = &domain;
  handle = number_;
}

}  // namespace hv::device
