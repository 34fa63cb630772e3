// Completion queues, which hide the completions that the library has asked for itself.
#pragma once

#include <deque>
#include <mutex>

#include "rpma/biased_lock.hpp"
#include "rpma/peer.hpp"
#include "rpma/send_slots.hpp"
#include "rpma/ticker.hpp"

namespace hostverbs::internal {

// A completion channel for one CQ or two. Each CQ is always armed, or has an event waiting.
class CompChannel {
 public:
  CompChannel(std::shared_ptr<Domain> domain, bool shared);

  [[nodiscard]] ibv_comp_channel* get() const { return channel_.get(); }
  [[nodiscard]] int fd() const { return ticker_ ? ticker_->fd() : channel_->fd; }
  // Whether two of the caller's CQs use the channel.
  [[nodiscard]] bool shared() const { return shared_; }

  // Reads an event, and arms its CQ again. Null if the descriptor would not wait for one.
  Cq* take_event(bool may_sleep = true);

  // From now on a tick counts as an event of this CQ. Call it before fd().
  void add_ticker(Cq& cq);
  void tick(bool running) const { ticker_->run(running); }

  // Takes events until `ready` holds, and returns whether it does.
  template <class Condition>
  bool wait(Timeout timeout, Condition ready) {
    const Deadline deadline(timeout);
    // Even when ready, or the descriptor would stay readable.
    if (Deadline(kNoWait).readable(fd())) take_event(false);
    while (!ready()) {
      if (deadline.passed()) return false;
      if (deadline.readable(fd())) take_event(false);
    }
    return true;
  }

 private:
  std::shared_ptr<Domain> domain_;
  Owned<ibv_comp_channel> channel_;
  bool shared_;
  std::optional<Ticker> ticker_;
  Cq* ticked_ = nullptr;
};

// One ibv_cq, with the slots of the send queue that completes on it. Thread-safe: `lock_` guards
// polling. A *probe* is an empty RDMA WRITE that finds out whether a flush request's target lives.
class Cq {
 public:
  Cq(std::shared_ptr<CompChannel> channel, uint64_t size);
  Cq(const Cq&) = delete;
  Cq& operator=(const Cq&) = delete;
  ~Cq();

  [[nodiscard]] ibv_cq* get() const { return cq_.get(); }
  [[nodiscard]] const std::shared_ptr<CompChannel>& channel() const { return channel_; }
  SendSlots& slots() { return slots_; }

  // `operations` is null, or as long as `completions`.
  size_t poll(std::span<ibv_wc> completions, Operation* operations);
  // Polls one completion. That is the usual case, and takes half the work of a batch of one.
  bool poll(ibv_wc& wc, Operation& operation);
  bool has_completion();
  // Frees the send slots that need no poll by the caller. False if only such a poll would free one.
  bool reclaim();
  void arm() const { check(ibv_req_notify_cq(get(), 0), "ibv_req_notify_cq"); }
  void event_taken();

  // Makes this QP's flush requests complete on this CQ, each once its reply has arrived on
  // `replies`.
  void take_replies(ibv_qp* qp, std::shared_ptr<Cq> replies);
  // Undoes take_replies(), before that QP is destroyed.
  void forget_requests();
  // Valid while SendSlots::request_has_ended.
  [[nodiscard]] bool request_failed() const { return request_failed_; }

 private:
  // A completion that has been polled before the caller asked for it.
  struct Early {
    ibv_wc wc;
    bool send;
  };

  size_t fetch(std::span<ibv_wc> completions);
  void await_reply(const ibv_wc& request);
  bool finish_request(ibv_wc& wc);
  bool collect_probe();
  void probe_if_due();
  bool absorb(const ibv_wc& wc, const SendSlot* slot);
  Operation hand_over(ibv_wc& wc, const SendSlot* slot);
  const SendSlot* take_early(ibv_wc& wc);
  bool look_ahead();

  std::shared_ptr<CompChannel> channel_;
  Owned<ibv_cq> cq_;
  std::shared_ptr<Cq> replies_;
  std::atomic<unsigned> unacknowledged_{0};  // Counts all events taken, and orders no other data.

  // Guards `requester_`, and comes after `lock_`. It exists because a destructor clears
  // `requester_`, and taking `lock_` may throw.
  std::mutex requester_lock_;
  ibv_qp* requester_ = nullptr;

  SendSlots slots_;
  BiasedLock lock_;  // Guards what follows, and the polling side of `slots_`.
  // The caller's completions that the library has polled while it looked for its own. Only the last
  // can be a send's, and that one keeps its slot.
  std::deque<Early> early_;
  std::optional<ibv_wc> request_;  // A flush request that has been sent, and not yet answered.
  bool request_failed_ = false;
  std::chrono::steady_clock::time_point probe_due_;
  bool probing_ = false;  // A probe's completion has yet to be polled.
  ibv_wc probe_{};        // The last probe's completion, for this flush request.
};

}  // namespace hostverbs::internal
