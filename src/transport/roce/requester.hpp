// The requester of a reliable connection: it cuts requests into packets, and goes back to the first
// that is unacknowledged until each has been executed. It does no I/O and reads no clock.
#pragma once

#include "transport/roce/congestion.hpp"
#include "transport/roce/packet.hpp"
#include "transport/rules/retry_timer.hpp"

namespace hv::roce {

class Requester {
 public:
  // Its send queue, memory and socket.
  class Host : public Congestion::Share {
   public:
    virtual ~Host() = default;
    // The nth unfinished request, or null.
    virtual const ibv_send_wr* request(uint32_t n) = 0;
    virtual void finish_oldest(const Outcome& outcome) = 0;
    virtual void note_retry(const Outcome&) {}
    // Checks the request's buffers, and sends `size` of their bytes from `offset` under `header`.
    // These two give kDone or kFailed.
    virtual Outcome transmit(const Packet& header, const ibv_send_wr& wr, uint32_t offset,
                             uint32_t size) = 0;
    virtual Outcome place(const ibv_send_wr& wr, uint32_t offset, Bytes bytes) = 0;
  };

  // It reads its limits from `attr` as it goes, starts at sq_psn, and moves that on.
  Requester(Host& host, Congestion& congestion, ibv_qp_attr& attr, ibv_qp_type type = IBV_QPT_RC)
      : host_(host), congestion_(congestion), attr_(attr), type_(type) {}

  // Sends what the cwnd allows; without `may_start`, only of requests that it has begun.
  void push(os::Instant now, bool may_start);
  // Call push() after these two, and then Congestion::run_queue().
  void receive(const Packet& packet, os::Instant now);
  void expire(os::Instant now);
  // For a QP that will send no more: gives up its part in the cwnd.
  void stop();

  [[nodiscard]] os::Instant due() const { return std::min(retry_at_, push_at_); }
  [[nodiscard]] bool has_begun() const { return oldest_ != highest_; }

 private:
  // PSNs here have not wrapped.
  using Psn = uint64_t;

  // What the cwnd has said during one push().
  struct Turn {
    uint32_t allowance = 0;
    bool blocked = false;
  };

  [[nodiscard]] uint32_t packets(const ibv_send_wr& wr) const;
  [[nodiscard]] uint32_t in_flight() const { return static_cast<uint32_t>(next_ - acked_); }
  [[nodiscard]] uint32_t limit() const { return host_.probing() ? 1 : limit_; }
  [[nodiscard]] os::Instant overdue_at(os::Instant now) const;
  bool send_next(const ibv_send_wr& wr, Turn& turn, os::Instant now);
  bool has_allowance(Turn& turn, os::Instant now);
  void start_rto(os::Instant now);
  bool acknowledge(Psn end, os::Instant now);
  void advance(Psn end, const ibv_send_wr& wr, os::Instant now);
  void receive_response(const Packet& packet, os::Instant now);
  void receive_nak(uint8_t syndrome, os::Instant now);
  void receive_rnr_nak(uint8_t timer, os::Instant now);
  void retry(os::Instant now);
  void start_slowly();
  void go_back();
  void fail(const Outcome& outcome);

  Host& host_;
  Congestion& congestion_;
  ibv_qp_attr& attr_;
  const ibv_qp_type type_;
  bool stopped_ = false;

  // oldest_ <= acked_ <= next_ <= highest_
  Psn oldest_ = 0;  // Where the oldest unfinished request begins.
  Psn acked_ = 0;
  Psn next_ = 0;
  Psn highest_ = 0;
  uint32_t sending_ = 0;  // The request that next_ is in, and where that begins.
  Psn sending_from_ = 0;

  // The ends of the reads and atomics in flight, oldest first.
  std::array<Psn, kMaxRdAtomic> fetches_{};
  uint32_t fetch_count_ = 0;

  // The most packets in flight. After an RTO or an RNR NAK it grows from one, a probe, as in
  // slow start: a QP whose peer is gone or not ready must not fill the cwnd that it shares.
  uint32_t limit_ = Congestion::kLargestCwnd;
  os::Instant sent_at_;                     // Of the latest packet.
  os::Instant blocked_since_ = os::kNever;  // By the cwnd, since that packet.
  os::Instant push_at_ = os::kNever;        // When push() has something to do unasked.

  bool gap_noted_ = false;  // We have gone back for a missing response, and nothing has come since.
  Psn recovered_at_ = 0;    // Losses before this have reduced the cwnd already.
  Psn timed_ = 0;           // The end of a packet whose round trip is being measured, or 0.
  os::Instant timed_since_;
  uint32_t backoff_ = 1;  // Multiplies the RTO, until a round trip is measured (Karn's rule).
  bool paused_ = false;   // By an RNR NAK, until retry_at_.
  os::Duration rnr_pause_{};
  os::Instant retry_at_ = os::kNever;
  transport::RetryTimer timer_;
};

}  // namespace hv::roce
