#include "verbs/mw.hpp"

#include "os/random.hpp"
#include "verbs/qp.hpp"

namespace hv::verbs {
namespace {

using mr::KeyEntry;

bool is_bound(const KeyEntry& window) {
  // At least acquire: the window's QP number and range. Pairs with the release in bind().
  return window.access.load(std::memory_order_seq_cst) & KeyEntry::kLive;
}

void unbind(KeyEntry& window) {
  // Seq_cst: either a requester sees this in KeyTable::resolve(), or the caller's grace period sees
  // the requester's hazard pointer.
  window.access.store(0, std::memory_order_seq_cst);
}

// Unbinds a window. False if a requester is still using the old binding.
bool try_to_free(Driver& driver, KeyEntry& window) {
  unbind(window);
  return driver.hazards().await(Revoked::window(window.rkey), os::Clock::now()).over;
}

// The window that QP `qpn` may invalidate by this key: it has type 2, and no other QP has bound it.
// `bound` says whether this QP has.
KeyEntry* find_to_invalidate(mr::KeyTable& keys, uint32_t pd, uint32_t qpn, uint32_t rkey,
                             bool& bound) {
  KeyEntry* window = keys.find(rkey);
  // Read this first. The owner may be binding a free window now, but changes a bound one only after
  // a grace period.
  bound = window && is_bound(*window);
  const bool named =
      window && window->window == IBV_MW_TYPE_2 && window->rkey == rkey && window->pd == pd;
  return named && (!bound || window->qpn == qpn) ? window : nullptr;
}

Fault no_window(uint32_t rkey) { return {Reason::kNoWindow, "invalidate_rkey", rkey}; }

// Why the WR may not bind this window to any MR.
Fault check_window(const Qp& qp, const ibv_send_wr& wr, const KeyEntry* window) {
  const ibv_mw_bind_info& info = wr.bind_mw.bind_info;
  const auto bad = [](const char* what) { return Fault{Reason::kBadValue, what}; };
  if (!window || window->window == 0)
    return bad("a window that has been deallocated, or whose rkey is overwritten");
  if (window->pd != qp.pd_number()) return {Reason::kOtherPd, "mw", window->pd, qp.pd_number()};
  if (window->window == IBV_MW_TYPE_1) {
    if (!(wr.send_flags & kBindsType1)) return bad("a type 1 window, which is for ibv_bind_mw");
    return info.mw_access_flags & IBV_ACCESS_ZERO_BASED ? bad("a zero-based type 1 window")
                                                        : Fault{};
  }
  if (is_xrc(qp.type())) return bad("a type 2 window on an XRC QP");
  if (is_bound(*window)) return bad("a type 2 window that is bound already");
  return info.length == 0 ? bad("a type 2 window of no length") : Fault{};
}

Fault find_bytes(const Qp& qp, const ibv_mw_bind_info& info, uint32_t lkey, mr::Extent& bytes) {
  if (lkey == 0) return {Reason::kBadValue, "a null mr"};
  const bool changes = info.mw_access_flags & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
  const mr::Use use{false, qp.pd_number(),
                    KeyEntry::kLive | IBV_ACCESS_MW_BIND | (changes ? IBV_ACCESS_LOCAL_WRITE : 0)};
  Fault fault = qp.driver().shared.keys.resolve(lkey, use, info.addr, info.length, bytes);
  fault.subject = "lkey";
  return fault;
}

Outcome bind(Qp& qp, const ibv_send_wr& wr) {
  const ibv_mw_bind_info& info = wr.bind_mw.bind_info;
  const auto keys = queue::BindKeys::of(wr);
  KeyEntry* window = qp.driver().shared.keys.find(keys.window);
  mr::Extent bytes{};
  Fault fault = check_window(qp, wr, window);
  if (!fault && info.length > 0) fault = find_bytes(qp, info, keys.region, bytes);
  if (fault) return Outcome::failed(IBV_WC_MW_BIND_ERR, fault);
  if (!try_to_free(qp.driver(), *window)) return Outcome::busy();

  window->rkey =
      (window->rkey & ~0xffU) | (wr.bind_mw.rkey & 0xff);  // Only the tag is the program's.
  window->region = keys.region;
  if (info.length == 0) return {};
  window->qpn = window->window == IBV_MW_TYPE_2 ? qp.number() : 0;
  window->iova = info.mw_access_flags & IBV_ACCESS_ZERO_BASED ? 0 : info.addr;
  window->address = bytes.address;
  window->length = info.length;
  constexpr uint32_t kRights =
      IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
  // Release: the binding above. Pairs with the load in KeyTable::resolve().
  window->access.store((info.mw_access_flags & kRights) | KeyEntry::kLive |
                           (bytes.region->on_demand() ? IBV_ACCESS_ON_DEMAND : 0),
                       std::memory_order_release);
  return {};
}

}  // namespace

Mw::Mw(Context& opened, Pd& domain, uint32_t wanted_type)
    : ibv_mw{opened.handle(), &domain},
      Object(opened, kKind),
      pd_(*this, &domain),
      index_(driver().regions.indexes()),
      table_entry_(driver().objects.windows, index_, this) {
  if (wanted_type != IBV_MW_TYPE_1 && wanted_type != IBV_MW_TYPE_2)
    refuse(EINVAL, {Reason::kBadValue, "type", wanted_type, IBV_MW_TYPE_2});
  mr::KeyTable& keys = driver().shared.keys;
  type = static_cast<ibv_mw_type>(wanted_type);
  handle = rkey = keys.key(index_, static_cast<uint8_t>(os::random_bits()));
  const std::lock_guard held(driver().objects.binding);
  unbind(entry());
  entry().rkey = rkey;
  entry().pd = domain.number();
  entry().window = static_cast<uint8_t>(type);
  keys.used = std::max<uint32_t>(keys.used, index_ + 1);
}

void Mw::retire() {
  {
    const std::lock_guard held(driver().objects.binding);
    entry().window = 0;
    unbind(entry());
  }
  driver().hazards().await(Revoked::window(entry().rkey));
}

Mw::~Mw() {
  entry().rkey = 0;
  entry().qpn = 0;
  entry().region = 0;
}

[[gnu::noinline]] Outcome execute_locally(Qp& qp, const ibv_send_wr& wr) {
  Driver& driver = qp.driver();
  const std::lock_guard held(driver.objects.binding);
  if (wr.opcode == IBV_WR_BIND_MW) return bind(qp, wr);
  bool bound = false;
  KeyEntry* window = find_to_invalidate(driver.shared.keys, qp.pd_number(), qp.number(),
                                        wr.invalidate_rkey, bound);
  if (!window) return Outcome::failed(IBV_WC_MW_BIND_ERR, no_window(wr.invalidate_rkey));
  return try_to_free(driver, *window) ? Outcome{} : Outcome::busy();
}

[[gnu::noinline]] Fault invalidate_remotely(shm::SegmentHeader& target, uint32_t pd, uint32_t qpn,
                                            uint32_t rkey) {
  bool bound = false;
  KeyEntry* window = find_to_invalidate(target.keys, pd, qpn, rkey, bound);
  if (!window) return no_window(rkey);
  if (!bound) return {};
  // Only this QP's requests use a type 2 window, and they come one by one, so no grace period is
  // needed.
  unbind(*window);
  target.advance_epoch();
  return {};
}

std::vector<const Object*> bound_windows(Driver& driver, uint32_t lkey) {
  const std::lock_guard held(driver.objects.binding);
  std::vector<const Object*> bound;
  for (const auto& [index, mw] : driver.objects.windows) {
    if (mw->entry().region == lkey && is_bound(mw->entry())) bound.push_back(mw);
  }
  return bound;
}

void unbind_windows(Driver& driver, uint32_t lkey) {
  const std::lock_guard control(driver.control);
  const std::lock_guard held(driver.objects.binding);
  for (const auto& [index, mw] : driver.objects.windows) {
    if (mw->entry().region == lkey) unbind(mw->entry());
  }
}

std::vector<uint32_t> windows_of(Driver& driver, uint32_t lkey) {
  std::vector<uint32_t> rkeys;
  // Relaxed: the MR's access flags do not change during this call.
  const KeyEntry* region = driver.shared.keys.find(lkey);
  if (!region || !(region->access.load(std::memory_order_relaxed) & IBV_ACCESS_MW_BIND))
    return rkeys;
  const std::lock_guard control(driver.control);
  const std::lock_guard held(driver.objects.binding);
  for (const auto& [index, mw] : driver.objects.windows) {
    if (mw->entry().region == lkey) rkeys.push_back(mw->entry().rkey);
  }
  return rkeys;
}

}  // namespace hv::verbs
