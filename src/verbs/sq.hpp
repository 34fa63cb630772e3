// A QP's send side: posting, and what becomes of each WR: its completion, its retries, or the
// failure of the QP.
#pragma once

#include "base/opcodes.hpp"
#include "transport/rules/retry_timer.hpp"
#include "verbs/cq.hpp"

namespace hv::verbs {

// lock() guards it: that is "the send lock". A WR's `count` is its place among all the WRs that
// the queue has had, from 1.
class Sq {
 public:
  Sq(Qp& qp, bool signal_all, const queue::Allocator& allocator);

  [[nodiscard]] os::QueueLock& lock() const { return lock_; }
  [[nodiscard]] Cq& cq() const { return cq_; }
  // One bit for each ibv_wr_opcode that the QP can send.
  [[nodiscard]] uint64_t opcodes() const { return opcodes_; }
  [[nodiscard]] bool signals_all() const { return signal_all_; }
  [[nodiscard]] bool signals(const ibv_send_wr& wr) const {
    return signal_all_ || (wr.send_flags & IBV_SEND_SIGNALED);
  }

  // ibv_post_send.
  int post(ibv_send_wr* wr, ibv_send_wr** bad_wr);
  // post() for a caller that has taken the send lock, which this releases.
  int post_and_unlock(ibv_send_wr* wr, ibv_send_wr** bad_wr);
  // For ibv_wr_complete, which posts its whole list or nothing.
  int post_all(ibv_send_wr* list);
  // Frees the slots up to a polled completion. The caller holds the CQ's lock, not the send lock.
  void retire(uint32_t count) { queue_.retire(count); }

  // The caller of all that follows holds the send lock.

  // Runs the waiting WRs in order, until one has to wait again. `asleep`: see Path::execute().
  void ring_doorbell(bool asleep);
  // Rings the doorbell for a poll or a timer. True if the program has polled since the background
  // thread last came here.
  bool retry(bool polling);

  // For the fast path: true if a WR has one SGE, and check() would pass it behind `ahead` other
  // WRs. The caller checks the opcode and the QP's state.
  [[nodiscard]] bool takes_simply(const ibv_send_wr& wr, uint32_t ahead = 0) const {
    return wr.num_sge == 1 && (ahead == 0 ? !queue_.is_full() : queue_.room() > ahead) &&
           (!(wr.send_flags & IBV_SEND_INLINE) || wr.sg_list->length <= cap_.max_inline_data);
  }
  [[nodiscard]] bool has_waiting() const { return queue_.waiting(); }
  // Accounts for a WR that the fast path has executed. For one that is signaled, the caller holds
  // the CQ's lock too.
  void post_done(const ibv_send_wr& wr, ibv_wr_opcode opcode, uint32_t length, bool signaled) {
    const uint32_t count = queue_.count_done();
    record_.statistics.count_sent(opcode, length);
    if (!signaled) return;
    record_.sends.signaled = count;
    cq_.complete(completion_of(wr.wr_id, opcode, count, length));
  }

  // For Path::execute(). `publish()` writes the responder's CQE, and gives an Outcome. The WR's own
  // CQE is written under the same lock, since programs expect it before the CQE of a reply.
  template <class Publish>
  Outcome complete_with(const ibv_send_wr& wr, Publish publish) {
    const CqLock held(*this);
    if (const Outcome outcome = publish(); !outcome.done()) return outcome;
    succeed(wr, queue_.finished() + 1);
    return {Outcome::Kind::kCompleted};
  }

  // For a path that has several WRs in flight: the nth unfinished WR, or null if it may not start.
  const ibv_send_wr* unfinished(uint32_t n);
  // Ends the oldest unfinished WR, with kDone or kFailed.
  void finish_oldest(const Outcome& outcome);
  // For a path whose kPending waits for a time: has execute() called again by then.
  void retry_at(os::Instant now, os::Instant due) { wait_until(now, due, !in_driver_.listed()); }
  // These two count a retry and a drop of the oldest unfinished WR, and tell the observers.
  void note_retry(const Outcome& outcome);
  void note_drop(const Fault& fault);

  // For the QP's changes of state.
  [[nodiscard]] Path* path() const { return path_.get(); }
  // Returns the old path, which must be destroyed after the send lock is released.
  std::unique_ptr<Path> replace_path(std::unique_ptr<Path> path);
  // Discards all WRs, with no completions.
  void clear();
  // Whether to raise IBV_EVENT_SQ_DRAINED once the QP is in SQD with no WR under way.
  void notify_when_drained(bool wanted) { drain_event_wanted_ = wanted; }
  void raise_event_if_drained();

  os::QueueLock own_lock;          // The send lock of a QP that has no observers.
  DirectPoster* direct = nullptr;  // The path's fast path, while that is open.
  // True while the holder of the send lock has the CQ's lock too, so that it is not taken twice.
  bool has_cq_lock = false;

 private:
  // Takes the CQ's lock, unless the holder of the send lock has it already.
  class CqLock {
   public:
    explicit CqLock(Sq& sq) : sq_(sq), taken_(!std::exchange(sq.has_cq_lock, true)) {
      if (taken_) sq.cq_.lock.lock();
    }
    ~CqLock() {
      if (taken_) sq_.has_cq_lock = false, sq_.cq_.lock.unlock();
    }
    CqLock(const CqLock&) = delete;
    CqLock& operator=(const CqLock&) = delete;

   private:
    Sq& sq_;
    bool taken_;
  };

  // Why the oldest waiting WR waits, and until when it may.
  struct Stall {
    Outcome::Kind kind = Outcome::Kind::kDone;
    transport::RetryTimer timer;
    os::Instant next_retry;
    os::Instant last_try;
  };

  [[nodiscard]] int check(const ibv_send_wr& wr, uint32_t ahead) const;
  [[nodiscard]] int refuse_wr(const ibv_send_wr& wr, int error, const Fault& fault) const;
  int post_generally(ibv_send_wr* wr, ibv_send_wr** bad_wr);
  int post_observed(const ibv_send_wr*& wr);
  void submit(const ibv_send_wr& wr);
  Outcome admit(uint32_t count);
  bool run(const ibv_send_wr& wr, uint32_t count, bool asleep);
  void run_waiting(bool asleep);
  void push() {
    if (queue_.waiting()) [[unlikely]]
      path_->push();
  }
  void wait_until(os::Instant now, os::Instant deadline, bool fresh);
  void stop_waiting();
  bool conclude(const ibv_send_wr& wr, uint32_t count, const Outcome& outcome);
  bool wait_or_fail(const ibv_send_wr& wr, uint32_t count, const Outcome& outcome);
  void succeed(const ibv_send_wr& wr, uint32_t count);
  void complete(const ibv_send_wr& wr, uint32_t count, uint8_t status, Reason reason);
  [[nodiscard]] queue::Completion completion_of(uint64_t wr_id, ibv_wr_opcode opcode,
                                                uint32_t count, uint32_t length) const {
    return {.wr_id = wr_id,
            .sends = &record_.sends,
            .send_count = count,
            .cqe = {.byte_len = length,
                    .src_qp = qpn_,
                    .qp_tag = index_,
                    .opcode = completion_opcode(opcode),
                    .flags = static_cast<uint8_t>(has_immediate(opcode) ? IBV_WC_WITH_IMM : 0)}};
  }

  // Copies of the QP's constants, so that a warm send reads only this object.
  const bool signal_all_;
  const uint16_t index_;
  const uint32_t qpn_;
  const ibv_qp_cap cap_;
  const uint64_t opcodes_;
  Cq& cq_;
  shm::QpRecord& record_;
  Qp& qp_;
  // Observers follow a WR from its post to its poll, so with them the CQ's lock is the send lock.
  os::QueueLock& lock_;

  queue::SendQueue queue_;
  std::unique_ptr<Path> path_;
  Stall stall_;
  bool drain_event_wanted_ = false;
  bool polled_ = false;  // A poll has retried the waiting WRs since the background thread did.
  WaitList::Hook in_driver_{*this};
  WaitList::Hook in_send_cq_{*this};
  WaitList::Hook in_recv_cq_{*this};
};

}  // namespace hv::verbs
