// Memory windows, and the WRs that bind and invalidate them. A window's whole binding is in its key
// entry, in the segment, so a peer's request can invalidate it while the owner runs no code.
#pragma once

#include "verbs/pd.hpp"

namespace hv::verbs {

// ObjectTables::binding guards the window's key entry against other threads of this process.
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

// A private send flag: the bind comes from ibv_bind_mw, the only call that may bind a type 1
// window.
constexpr unsigned kBindsType1 = 1U << 31;

// Executes a bind or a local invalidation that is its queue's oldest WR. It gives kBusy while a
// requester is still using the window's old binding.
Outcome execute_locally(Qp& qp, const ibv_send_wr& wr);

// For a send with invalidation that has reached QP `qpn`. The caller's hazard pointer shows the
// key.
Fault invalidate_remotely(shm::SegmentHeader& target, uint32_t pd, uint32_t qpn, uint32_t rkey);

// The windows that are bound to an MR. The caller holds the control mutex.
std::vector<const Object*> bound_windows(Driver& driver, uint32_t lkey);
// Unbinds the windows that were last bound to an MR. It takes the control mutex.
void unbind_windows(Driver& driver, uint32_t lkey);
// The rkeys of the windows that were last bound to an MR. It takes the control mutex.
std::vector<uint32_t> windows_of(Driver& driver, uint32_t lkey);

}  // namespace hv::verbs
