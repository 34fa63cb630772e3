// Memory windows, and the requests that bind and invalidate them. All that a window is bound to
// is in its key entry, so a peer's request can invalidate it while the owner runs no code.
#pragma once

#include "verbs/pd.hpp"

namespace hv::verbs {

class Mw : public ibv_mw, public Object {
 public:
  using Struct = ibv_mw;
  static constexpr const char* kKind = "mw";

  Mw(Context& opened, Pd& domain, uint32_t wanted_type);
  ~Mw() override;

  mr::KeyEntry& entry() { return driver().shared.keys.entries[index_]; }

 private:
  void retire() override;

  Hold<Pd> pd_;
  PooledNumber index_;
  TableEntry<Mw> table_entry_;
};

// In the send flags of a bind that comes from ibv_bind_mw, which alone takes type 1.
constexpr unsigned kBindsType1 = 1U << 31;

// Executes a bind or a local invalidation, whose turn has come. It is kBusy while a requester is
// still using the window as it was.
Outcome execute_locally(Qp& qp, const ibv_send_wr& wr);

// For a send with invalidation that has reached QP `qpn`. The caller's hazard pointer shows the
// key.
Fault invalidate_remotely(shm::SegmentHeader& target, uint32_t pd, uint32_t qpn, uint32_t rkey);

// How many windows are bound to a region. The caller holds the control mutex.
uint32_t count_windows(Driver& driver, uint32_t lkey);
// These two take that mutex, and are about the windows that were last bound to a region.
void unbind_windows(Driver& driver, uint32_t lkey);
std::vector<uint32_t> windows_of(Driver& driver, uint32_t lkey);

}  // namespace hv::verbs
