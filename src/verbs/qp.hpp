// A queue pair: its attributes and its state machine. sq.hpp and rq.hpp have its data path.
#pragma once

#include "verbs/rq.hpp"
#include "verbs/sq.hpp"
#include "verbs/xrcd.hpp"

namespace hv::verbs {

class RequestBuilder;

// Newer headers add functions to the end of ibv_qp_ex, which has no size field, so leave them room.
struct QpHandle {
  ibv_qp_ex ex;
  std::array<void*, 8> newer;
};

// The state is in the segment, since a requester in another process may move the QP to the error
// state. Each other member names its lock.
class Qp : public QpHandle, public Object {
 public:
  using Struct = ibv_qp;
  static constexpr const char* kKind = "qp";

  // Writes the actual capacities back to `init.cap`.
  Qp(Context& opened, ibv_qp_init_attr_ex& init);
  ~Qp() override;

  static Qp& of(void* handle) { return static_cast<Qp&>(*static_cast<QpHandle*>(handle)); }
  ibv_qp* base() { return &ex.qp_base; }
  [[nodiscard]] uint32_t number() const { return qpn_; }
  [[nodiscard]] ibv_qp_type type() const { return type_; }
  [[nodiscard]] uint32_t pd_number() const { return pd_number_; }
  [[nodiscard]] const ibv_qp_cap& cap() const { return cap_; }
  [[nodiscard]] shm::QpRecord& record() const { return record_; }
  [[nodiscard]] ibv_qp_state state() const { return record_.load_state(); }
  [[nodiscard]] shm::QpStatistics& statistics() const { return record_.statistics; }
  [[nodiscard]] Cq& send_cq() const { return *send_cq_; }
  [[nodiscard]] Cq& recv_cq() const { return *recv_cq_; }
  [[nodiscard]] Xrcd* xrcd() const { return xrcd_; }
  [[nodiscard]] Srq* srq() const { return srq_; }
  // Null unless the QP was made for the ibv_wr_ calls.
  [[nodiscard]] RequestBuilder* builder() const { return builder_.get(); }
  // What a connected QP's address vector meant when it entered RTR. The GID table may have changed
  // since.
  [[nodiscard]] const queue::AddressVector& address() const { return address_; }
  // For the holder of the send lock.
  ibv_qp_attr& attributes() { return attr_; }

  void modify(const ibv_qp_attr& wanted, uint32_t mask);
  void query(ibv_qp_attr& attr, ibv_qp_init_attr& init);

  // Gives the program an asynchronous event of this QP. For an XRC_RECV QP the caller holds the
  // control mutex.
  void raise(ibv_event_type event);
  // Moves the QP to the error state, and defers the flushing. The caller may hold any lock.
  void fail_soon();

  // The background thread calls these five, under the control mutex.
  // Acts on what requesters have left in the QP's record: events, FLUSH requests, an error state.
  void attend();
  void fail(std::optional<ibv_event_type> event);
  // Fails the QP if it uses a CQ that has overrun.
  void lose(const Cq& overrun);
  // Clears up after a peer that has died.
  void forget(queue::Token token);
  // Replaces a shared-memory path to a block whose holder has turned out to share no memory.
  void reopen_path(uint32_t block);

  // The caller of these two holds the CQ's lock.
  // Shows requesters where the receive CQ's ring is, after a resize.
  void follow_cq(const Cq& cq);
  // Frees the queue slots of a completion that has been polled or purged.
  void retire_request(const queue::Completion& completion) {
    completion.is_receive() ? rq.retire(completion.cqe) : sq.retire(completion.send_count);
  }

  Observers<QpObserver> observers;
  // The multicast groups to which the QP is attached. Guarded by the control mutex.
  std::map<os::Address, Object*> attachments;
  // The handles that get the QP's events. Only an XRC_RECV QP's change, under the control mutex.
  std::vector<Qp*> handles{this};

 private:
  class AllLocks;

  void retire() override;
  void change_state(ibv_qp_state from, const ibv_qp_attr& next, uint32_t mask,
                    const queue::AddressVector& address);
  void revoke(ibv_qp_state state);
  void set_state(ibv_qp_state state);
  Grace await_requesters(os::Instant deadline, std::unique_lock<std::mutex>* control);
  void leave_behind(std::vector<Straggler> stragglers);
  void fill_entry(shm::StateWord word);
  void begin_generation();
  void settle_error();
  [[nodiscard]] shm::Progress& progress() const {
    return record_.progress[record_.load_word().incarnation()];
  }

  const ibv_qp_type type_;
  const ibv_qp_cap cap_;
  // An XRC_RECV QP is given no CQ, but its changes of state need a CQ's lock.
  std::unique_ptr<Cq> own_cq_;
  Hold<Xrcd> xrcd_;
  Hold<Pd> pd_;
  Hold<Cq> send_cq_;
  Hold<Cq> recv_cq_;
  Hold<Srq> srq_;
  PooledNumber index_;
  const uint32_t qpn_;
  const uint32_t pd_number_;
  shm::QpRecord& record_;

 public:
  // These follow the members from which they are made.
  Sq sq;
  Rq rq{*this};

 private:
  ibv_qp_attr attr_{};  // Changed under AllLocks, but for `sq_psn`, which the send lock guards.

  queue::AddressVector
      address_{};  // Changed only in INIT, under `modifying_` and the control mutex.

  // Guarded by the control mutex.
  bool established_raised_ = false;
  os::Duration settle_delay_{};  // Between looks at the requesters of a QP that has failed.

  std::mutex modifying_;  // Serializes ibv_modify_qp and destruction, and guards `retired_`.
  bool retired_ = false;
  std::unique_ptr<RequestBuilder> builder_;
  TableEntry<Qp> table_entry_;
};

}  // namespace hv::verbs
