// Completion queues, which hide the completions that the library has asked for itself.
#pragma once

#include <deque>

#include "rpma/biased_lock.hpp"
#include "rpma/peer.hpp"
#include "rpma/send_slots.hpp"
#include "rpma/waiting.hpp"

namespace hostverbs::internal {

// A descriptor for the events of one CQ or two. A CQ is always armed, or has an event waiting.
class Channel {
 public:
  Channel(std::shared_ptr<Domain> domain, bool shared);

  [[nodiscard]] ibv_comp_channel* get() const { return channel_.get(); }
  [[nodiscard]] int fd() const { return channel_->fd; }
  // Whether the caller sees two CQs on it.
  [[nodiscard]] bool shared() const { return shared_; }

  // Reads an event, and arms its CQ again. Null if the descriptor would not wait for one.
  Cq* take_event();

  // Takes events until `ready` holds, and returns whether it does.
  template <class Condition>
  bool wait(Timeout timeout, Condition ready) {
    const Deadline deadline(timeout);
    // Even when ready, or the descriptor would stay readable.
    if (Deadline(kNoWait).readable(fd())) take_event();
    while (!ready()) {
      if (deadline.passed()) return false;
      if (deadline.readable(fd())) take_event();
    }
    return true;
  }

 private:
  std::shared_ptr<Domain> domain_;
  Owned<ibv_comp_channel> channel_;
  bool shared_;
};

class Cq {
 public:
  Cq(std::shared_ptr<Channel> channel, uint64_t size);
  Cq(const Cq&) = delete;
  Cq& operator=(const Cq&) = delete;
  ~Cq();

  [[nodiscard]] ibv_cq* get() const { return cq_.get(); }
  [[nodiscard]] const std::shared_ptr<Channel>& channel() const { return channel_; }
  SendSlots& slots() { return slots_; }

  // `operations` is null, or as long as `completions`.
  size_t poll(std::span<ibv_wc> completions, Operation* operations);
  // The same for one, which is the usual case, and half the work.
  bool poll(ibv_wc& wc, Operation& operation);
  bool has_completion();
  // Frees the slots that need no poll by the caller. False if such a poll is what it would take.
  bool reclaim();
  void arm() const { check(ibv_req_notify_cq(get(), 0), "ibv_req_notify_cq"); }
  void event_taken();

  // A flush request then completes here, once its reply has come there.
  void take_replies_from(std::shared_ptr<Cq> replies) { replies_ = std::move(replies); }
  // Valid while SendSlots::request_has_ended.
  [[nodiscard]] bool request_failed() const { return request_failed_; }

 private:
  struct Early {
    ibv_wc wc;
    bool send;
  };

  size_t fetch(std::span<ibv_wc> completions);
  bool finish_request(ibv_wc& wc);
  bool absorb(const ibv_wc& wc, const Slot* slot);
  Operation hand_over(ibv_wc& wc, const Slot* slot);
  const Slot* take_early(ibv_wc& wc);
  bool look_ahead();

  std::shared_ptr<Channel> channel_;
  Owned<ibv_cq> cq_;
  std::shared_ptr<Cq> replies_;
  std::atomic<unsigned> unacknowledged_{0};

  SendSlots slots_;
  BiasedLock lock_;  // For what follows, and the polling side of slots_.
  // The caller's completions that the library met while it looked for its own. Only the last can be
  // a send's, and it keeps its slot.
  std::deque<Early> early_;
  std::optional<ibv_wc> request_;  // Sent, and not yet answered.
  bool request_failed_ = false;
};

}  // namespace hostverbs::internal
