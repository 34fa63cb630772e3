// A queue pair. qp.cpp has its life and states, and qp_post.cpp its data path.
#pragma once

#include "device/cq.hpp"
#include "device/opcodes.hpp"
#include "device/srq.hpp"
#include "device/xrcd.hpp"

namespace hv::device {

class RequestBuilder;

// Newer headers add slots to the end of ibv_qp_ex, which has no size field.
struct QpHandle {
  ibv_qp_ex ex;
  std::array<void*, 8> newer;
};

class Qp : public QpHandle, public Object {
 public:
  // Writes what it grants back to `init.cap`.
  Qp(Context& opened, ibv_qp_init_attr_ex& init);
  ~Qp() override;

  static Qp& of(void* handle) { return *static_cast<Qp*>(static_cast<QpHandle*>(handle)); }
  ibv_qp* base() { return &ex.qp_base; }
  [[nodiscard]] uint32_t number() const { return qpn_; }
  [[nodiscard]] ibv_qp_type type() const { return type_; }
  [[nodiscard]] uint64_t opcodes() const { return opcodes_; }
  [[nodiscard]] uint32_t pd_number() const { return pd_number_; }
  [[nodiscard]] const ibv_qp_cap& cap() const { return cap_; }
  [[nodiscard]] ibv_qp_state state() const { return record_.load_state(); }
  [[nodiscard]] Cq& send_cq() const { return *send_cq_; }
  [[nodiscard]] bool signals(const ibv_send_wr& wr) const {
    return signal_all_ || (wr.send_flags & IBV_SEND_SIGNALED);
  }
  [[nodiscard]] QpStatistics& statistics() const { return record_.statistics; }
  [[nodiscard]] Cq& recv_cq() const { return *recv_cq_; }
  [[nodiscard]] Xrcd* xrcd() const { return xrcd_; }
  [[nodiscard]] Srq* srq() const { return srq_; }
  // Null unless the QP was made for the ibv_wr_ calls.
  [[nodiscard]] RequestBuilder* builder() const { return builder_.get(); }

  void modify(const ibv_qp_attr& wanted, uint32_t mask);
  void query(ibv_qp_attr& attr, ibv_qp_init_attr& init);

  int post_send(ibv_send_wr* wr, ibv_send_wr** bad_wr);
  // Posts the whole list, or nothing.
  int post_all(const ibv_send_wr* list);
  int post_recv(ibv_recv_wr* wr, ibv_recv_wr** bad_wr);

  Observers<QpObserver> observers;
  // Its multicast groups. Guarded by the control mutex.
  std::map<os::Address, Object*> attachments;
  // Those that get its events. Only ibv_open_qp adds any, under the control mutex.
  std::vector<Qp*> handles{this};

  // For the background thread.
  void attend();
  void lose(const Cq& overrun);
  void fail(std::optional<ibv_event_type> event);
  void forget(queue::Token token);

  // For the holder of send_lock().
  [[nodiscard]] os::SpinLock& send_lock() const { return send_cq_->lock; }
  void ring_doorbell(bool asleep);
  ibv_qp_attr& attributes() { return attr_; }
  // For a path that has several requests under way. The outcome is kDone or kFailed.
  const ibv_send_wr* unfinished(uint32_t n) {
    const ibv_send_wr* wr = sends_.waiting(n);
    // A local request runs when it is the oldest, and those behind it wait until then.
    return !wr || is_local(wr->opcode) || (observers && !admitted(n)) ? nullptr : wr;
  }
  void finish_oldest(const Outcome& outcome);
  // These two are about the oldest unfinished request.
  void note_retry(const Outcome& outcome);
  void note_drop(const Fault& fault);

  // For a CQ of this QP, under its lock.
  void follow_cq(const Cq& cq);

  template <class Use>
  auto with_receives(Use use) {
    if (!srq_) return use(*receives_);
    const std::lock_guard held(srq_->lock);
    return use(srq_->receives);
  }

  void retire_request(const queue::Completion& completion) {
    if (!completion.receive) return sends_.retire(completion.send_count);
    if (const uint8_t status = completion.cqe.status; status == IBV_WC_SUCCESS) [[likely]] {
      statistics().received_bytes.add(completion.cqe.byte_len);
    } else if (status != IBV_WC_WR_FLUSH_ERR) {
      statistics().receive_errors.add();
    }
    with_receives([&](queue::ReceiveQueue& queue) { queue.release(completion.cqe.wqe); });
  }

 private:
  class BothLocks;

  // Why the first waiting request waits, and until when it may.
  struct Stall {
    Outcome::Kind kind = Outcome::Kind::kDone;
    os::Instant deadline = os::kNever;
    os::Instant next_retry;
    os::Instant last_try;
  };

  void retire() override;
  void change_state(ibv_qp_state from, const ibv_qp_attr& next, uint32_t mask);
  void revoke(ibv_qp_state state);
  void settle_error();
  void flush_receives();
  void serve_flush();
  void raise(ibv_event_type event);

  [[nodiscard]] int check_send(const ibv_send_wr& wr, uint32_t ahead) const;
  [[nodiscard]] int refuse_send(const ibv_send_wr& wr, int error, const Fault& fault) const;
  int post_observed(const ibv_send_wr*& wr);
  Outcome admit(uint32_t count);
  bool admitted(uint32_t n);
  void submit(const ibv_send_wr& wr);
  bool run(const ibv_send_wr& wr, uint32_t count, bool asleep);
  void run_waiting(bool asleep);
  void push() {
    if (sends_.waiting()) [[unlikely]]
      path_->push();
  }
  ibv_send_wr* post_quiet_run(ibv_send_wr* wr);
  void note_drained();
  bool conclude(const ibv_send_wr& wr, uint32_t count, const Outcome& outcome);
  bool wait_or_fail(const ibv_send_wr& wr, uint32_t count, const Outcome& outcome);
  void complete_send(const ibv_send_wr& wr, uint32_t count, uint8_t status, Reason reason);

  const ibv_qp_type type_;
  const ibv_qp_cap cap_;
  const uint64_t opcodes_;
  const bool signal_all_;
  std::unique_ptr<Cq> own_cq_;  // A receiving XRC QP is given none, but needs its lock.
  Hold<Xrcd> xrcd_;
  Hold<Pd> pd_;
  Hold<Cq> send_cq_;
  Hold<Cq> recv_cq_;
  Hold<Srq> srq_;
  os::PooledNumber index_;
  const uint32_t qpn_;
  const uint32_t pd_number_;
  QpRecord& record_;

  // Guarded by the send CQ's lock.
  queue::SendQueue sends_;
  std::unique_ptr<Path> path_;
  Stall stall_;
  bool drain_wanted_ = false;
  Waiters::Seat seat_{*this};
  // Guarded by the receive CQ's lock.
  std::optional<queue::ReceiveQueue> receives_;
  // Changed under both.
  ibv_qp_attr attr_{};
  bool flushing_ = false;  // In the error state, and no requester is at work here any more.

  // Guarded by the control mutex.
  bool established_raised_ = false;
  os::Duration settle_delay_{};

  std::mutex modifying_;
  bool retired_ = false;
  std::unique_ptr<RequestBuilder> builder_;
  Listing<Qp> listing_;
};

}  // namespace hv::device
