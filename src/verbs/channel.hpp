// A completion channel. A sender in another process signals its eventfd itself, so a sleeper costs
// one wake-up (queue/arming.hpp).
//
// The eventfd's count is a set of bits. Each arming of a CQ borrows a bit, which a sender adds at
// most once, and which is free again when it has been read. Bit 0 says that `queue_` has events,
// which this process has raised itself.
#pragma once

#include <deque>

#include "verbs/context.hpp"

namespace hv::verbs {

// Thread-safe: the mutex of os::Acknowledgements guards it, and comes after a CQ's lock.
class Channel : public ibv_comp_channel, public Object, public os::Acknowledgements {
 public:
  using Struct = ibv_comp_channel;
  static constexpr const char* kKind = "channel";

  // An eventfd blocks its writers when its count is full. With so few bits, only thousands of stray
  // additions could fill it.
  static constexpr unsigned kBits = 48;

  // A CQ, with its count of unacknowledged events.
  struct Source : os::EventSource {
    Cq* cq;
  };

  explicit Channel(Context& opened);
  ~Channel() override;

  [[nodiscard]] uint32_t number() const { return number_; }
  [[nodiscard]] int eventfd() const { return eventfd_.get(); }

  // Waits as read() does: it is a cancellation point, and heeds O_NONBLOCK. Null, with errno set,
  // on failure.
  Cq* next_event();
  [[nodiscard]] bool has_events();

  // Lends a bit for one arming of a CQ. 0 if all bits are in use.
  uint8_t lend_bit(Source& source);
  // Takes back a bit that no sender has claimed, or can claim any more.
  void return_bit(Source& source, uint8_t bit);
  // A sender has claimed the bit, but may stop or die before it adds it. If the bit does not come
  // soon, the event is raised without it.
  void expect_bit(Source& source, uint8_t bit);
  void raise(Source& source);
  // Drops the source's events, and any that come later.
  void close(Source& source);

  // For the background thread: raises the events whose bits are overdue.
  void attend();

 private:
  struct Loan {
    Source* source = nullptr;      // Null once the CQ has been destroyed.
    os::Instant due = os::kNever;  // When an expected bit is overdue.
    bool expected = false;
  };

  // The caller of these three holds the mutex.
  void enqueue(Source* source);
  void take_in(uint64_t bits);
  void signal_queue();

  os::EventFd eventfd_;
  const uint32_t number_;
  uint64_t lent_ = 1;
  bool signalled_ = false;  // Bit 0 has been added, and not yet taken in.
  std::array<Loan, kBits> loans_;
  std::deque<Source*> queue_;
  TableEntry<Channel> table_entry_;
};

}  // namespace hv::verbs
