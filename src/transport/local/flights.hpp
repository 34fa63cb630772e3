// The delay, the rate and RC's retransmits, as `hostverbs link` sets them, across shared memory.
#pragma once

#include "transport/local/local_path.hpp"

namespace hv::transport {

// Gives each posted WR of a QP the times that a real link would give it. The WR takes its turns at
// the rate, is executed one delay later, and completes after another, while the WRs behind it
// follow. The QP's send lock guards this class.
//
// A WR that uses a receive completes when it is executed. So does any UC or UD WR, since its
// buffers are needed until then.
class Flights {
 public:
  Flights(verbs::Qp& qp, LocalPath& local)
      : qp_(qp), local_(local), flights_(std::max(qp.cap().max_send_wr, 1U)) {}

  // These two are as in verbs::Path.
  Outcome execute(const ibv_send_wr& oldest, bool asleep);
  void push();
  void clear();
  [[nodiscard]] bool empty() const { return listed_ == 0; }

 private:
  // The times of one unfinished WR.
  struct Flight {
    os::Instant posted;
    uint32_t booked_packets = 0;
    // These two are set once all of its packets are booked.
    os::Instant arrives;
    os::Instant completes;
    Outcome outcome;  // Once it has been executed, or lost for good.
  };

  // The nth unfinished WR, or null.
  const ibv_send_wr* request(uint32_t n) {
    return n == 0 && oldest_ ? oldest_ : qp_.sq.unfinished(n);
  }
  Flight& flight(uint32_t n) { return flights_[(first_ + n) % flights_.size()]; }
  void list(os::Instant now);
  void book(os::Instant now);
  void book_burst(const ibv_send_wr& wr, const fabric::Crossing& crossing);
  os::Duration pause_after_loss(const fabric::Crossing& crossing, bool more_follow);
  bool execute_arrived(os::Instant now, bool asleep);
  Outcome finish_oldest();
  void await_next_step(os::Instant now);

  verbs::Qp& qp_;
  LocalPath& local_;

  // A ring. The counts are of its oldest entries: executed_ <= booked_ <= listed_.
  std::vector<Flight> flights_;
  uint32_t first_ = 0;
  uint32_t listed_ = 0;
  uint32_t booked_ = 0;
  uint32_t executed_ = 0;
  bool halted_ = false;  // The last executed WR did not succeed, so those behind it must not run.
  os::Instant sent_until_;   // When the QP's last booked packet leaves.
  os::Duration lost_for_{};  // The time spent on retransmits since a packet last got across.
  const ibv_send_wr* oldest_ = nullptr;  // During execute(): a direct push is not in the queue yet.
};

}  // namespace hv::transport
