#include "verbs/mr.hpp"

#include "verbs/mw.hpp"

namespace hv::verbs {
namespace {

// Beyond any address that a process can have.
constexpr uintptr_t kAddressLimit = uintptr_t{1} << 57;

mr::Registration registration_of(const Mr::Wanted& wanted) {
  // A device may ignore the optional flags. Relaxed ordering is kept only for observers to see.
  const uint32_t access =
      wanted.access & ((IBV_ACCESS_OPTIONAL_FIRST - 1) | IBV_ACCESS_RELAXED_ORDERING);
  constexpr uint32_t kKnown = IBV_ACCESS_LOCAL_WRITE | mr::kRemoteAccess | IBV_ACCESS_MW_BIND |
                              IBV_ACCESS_ZERO_BASED | IBV_ACCESS_HUGETLB | IBV_ACCESS_ON_DEMAND |
                              IBV_ACCESS_RELAXED_ORDERING;
  if (access & ~kKnown) refuse(EINVAL, {Reason::kUnsupported, "access", access, kKnown});
  if ((access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) &&
      !(access & IBV_ACCESS_LOCAL_WRITE)) {
    refuse(EINVAL, {Reason::kMissingAttribute, "access", access, access | IBV_ACCESS_LOCAL_WRITE});
  }
  const auto address = reinterpret_cast<uintptr_t>(wanted.address);
  const bool zero_based = access & IBV_ACCESS_ZERO_BASED;
  const uint64_t iova = zero_based ? 0 : wanted.iova;
  // An implicit region is the whole address space.
  if ((access & IBV_ACCESS_ON_DEMAND) && address == 0 && wanted.length == SIZE_MAX) {
    require_at_most("iova", iova, 0);
    return {{0, kAddressLimit}, 0, wanted.pd->number(), access};
  }
  require_at_most("length", wanted.length,
                  std::min(kMaxRegionSize, UINT64_MAX - std::max(address, iova)));
  if (access & IBV_ACCESS_ON_DEMAND) require_at_most("addr", address, kAddressLimit, EFAULT);
  if (!zero_based && iova % os::page_size() != address % os::page_size()) {
    refuse(EINVAL,
           {Reason::kMisaligned, "iova", iova % os::page_size(), address % os::page_size()});
  }
  return {{address, address + wanted.length}, iova, wanted.pd->number(), access};
}

// Looks at the pages of a new MR, which takes system calls. It gives up the control mutex
// meanwhile, which is safe because the MR is in no table yet.
mr::Regions::Survey survey(Driver& driver, const Mr::Wanted& wanted) {
  const Unlocked meanwhile(driver.control);
  return driver.regions.survey(registration_of(wanted));
}

}  // namespace

Mr::Mr(Context& opened, const Wanted& wanted, DeviceMemory* memory)
    : ibv_mr{opened.handle()},
      Object(opened, kKind),
      wanted_(wanted),
      pd_(*this, wanted.pd),
      memory_(*this, memory),
      region_(driver().regions, registration_of(wanted), survey(driver(), wanted)) {
  handle = lkey = region_.lkey();
  rkey = region_.rkey();
  show(wanted);
}

void Mr::show(const Wanted& wanted) {
  wanted_ = wanted;
  pd = wanted.pd;
  addr = memory_ ? nullptr : wanted.address;
  length = wanted.length;
  driver().observers.tell(&Observer::registered, region_);
}

void Mr::require_unused() {
  if (!(wanted_.access & IBV_ACCESS_MW_BIND)) return;
  const size_t bound = bound_windows(driver(), region_.lkey()).size();
  if (bound > 0) refuse(EBUSY, {kHasWindows.reason, kHasWindows.subject, bound});
}

void Mr::retire() {
  driver().observers.tell(&Observer::deregistering, region_);
  region_.revoke();
  if (wanted_.access & IBV_ACCESS_MW_BIND) unbind_windows(driver(), region_.lkey());
  driver().revocation.quiesce(region_.lkey());
}

void Mr::register_again(const Wanted& wanted) {
  if (memory_) refuse(EOPNOTSUPP, {Reason::kUnsupported, "changes to a region of device memory"});
  std::unique_lock control(driver().control);
  Hold<Pd> next_pd(*this, wanted.pd);
  const mr::Registration next = registration_of(wanted);
  driver().regions.survey(next);
  require_unused();
  {
    const Unlocked meanwhile(control);
    retire();
  }
  driver().shared.advance_epoch();  // Placing the MR's last payloads has cached its old pages.
  try {
    region_.change(next);
  } catch (const std::exception&) {
    show(wanted_);
    throw;
  }
  pd_.reset(next_pd);
  show(wanted);
}

void prefetch(const Pd& pd, uint32_t advice, uint32_t flags, std::span<const ibv_sge> sges) {
  if (advice > IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT)
    refuse(EOPNOTSUPP, {Reason::kUnsupported, "advice", advice});
  require_at_most("flags", flags, IBV_ADVISE_MR_FLAG_FLUSH);
  const bool write = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
  const mr::Use use{
      false, pd.number(),
      mr::KeyEntry::kLive | IBV_ACCESS_ON_DEMAND | (write ? IBV_ACCESS_LOCAL_WRITE : 0)};
  for (const ibv_sge& sge : sges) {
    mr::Extent extent{};
    // This takes no hazard pointer, as a page fault harms nothing that has taken the region's
    // place.
    if (const Fault fault =
            pd.driver().shared.keys.resolve(sge.lkey, use, sge.addr, sge.length, extent)) {
      const bool access = fault.reason == Reason::kRegionAccess;
      refuse(access && !(fault.allowed & IBV_ACCESS_ON_DEMAND) ? EINVAL
             : access || fault.reason == Reason::kOtherPd      ? EPERM
                                                               : EFAULT,
             fault);
    }
    // The device uses the process's own page tables, so it has all pages that are present.
    if (advice == IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT) continue;
    if (!mr::fault_in({extent.address, extent.address + sge.length}, write) &&
        (flags & IBV_ADVISE_MR_FLAG_FLUSH)) {
      refuse(EFAULT, {Reason::kUnmapped, "sg_list", sge.addr});
    }
  }
}

}  // namespace hv::verbs
