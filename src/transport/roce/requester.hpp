// The requester's half of the RC protocol.
#pragma once

#include "transport/roce/congestion.hpp"
#include "transport/roce/packet.hpp"
#include "transport/rules/retry_timer.hpp"

namespace hv::roce {

// Cuts WRs into packets, and retransmits from the first unacknowledged packet (go-back-N) until
// each WR has been executed. It does no I/O and reads no clock. The QP's send lock guards it.
class Requester {
 public:
  // The QP's send queue, memory and socket, as the Requester needs them.
  class Host : public Congestion::Share {
   public:
    virtual ~Host() = default;
    // The nth unfinished WR, or null.
    virtual const ibv_send_wr* request(uint32_t n) = 0;
    virtual void finish_oldest(const Outcome& outcome) = 0;
    virtual void note_retry(const Outcome&) {}
    // transmit() checks the WR's buffers, and sends `size` of their bytes from `offset` under
    // `header`. place() puts a response's bytes into them. Both give kDone or kFailed.
    virtual Outcome transmit(const Packet& header, const ibv_send_wr& wr, uint32_t offset,
                             uint32_t size) = 0;
    virtual Outcome place(const ibv_send_wr& wr, uint32_t offset, Bytes bytes) = 0;
  };

  // The Requester keeps reading its limits from `attr`. It starts at attr.sq_psn, and advances that
  // field.
  Requester(Host& host, Congestion& congestion, ibv_qp_attr& attr, ibv_qp_type type = IBV_QPT_RC)
      : host_(host), congestion_(congestion), attr_(attr), type_(type) {}

  // Sends what the cwnd allows. Without `may_start`, as in SQD, it only goes on with WRs that have
  // begun.
  void push(os::Instant now, bool may_start);
  // Call push() after these two, and then Congestion::run_queue().
  void receive(const Packet& packet, os::Instant now);
  void expire(os::Instant now);
  // Gives up the QP's part in the cwnd, once the QP will send no more.
  void stop();

  [[nodiscard]] os::Instant due() const { return std::min(retry_at_, push_at_); }
  [[nodiscard]] bool has_begun() const { return oldest_ != highest_; }

 private:
  // A PSN that keeps counting beyond 24 bits, so that PSNs can be compared.
  using Psn = uint64_t;

  // What Congestion has allowed during one push().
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
  Psn oldest_ = 0;  // The first PSN of the oldest unfinished WR.
  Psn acked_ = 0;
  Psn next_ = 0;
  Psn highest_ = 0;
  // The index of the WR that `next_` is in. `sending_from_` is its first PSN.
  uint32_t sending_ = 0;
  Psn sending_from_ = 0;

  // For each READ and atomic in flight, oldest first, the PSN after its response.
  std::array<Psn, kMaxRdAtomic> fetches_{};
  uint32_t fetch_count_ = 0;

  // The most packets in flight. After an RTO or an RNR NAK it grows from one, a probe, as in
  // slow start: a QP whose peer is gone or not ready must not fill the cwnd that it shares.
  uint32_t limit_ = Congestion::kLargestCwnd;
  os::Instant sent_at_;                     // When the latest packet was sent.
  os::Instant blocked_since_ = os::kNever;  // Since when the cwnd has kept the next packet back.
  os::Instant push_at_ = os::kNever;        // When push() must run, even if nothing arrives.

  // True from a retransmit for a missing response until the next progress.
  bool gap_noted_ = false;
  Psn recovered_at_ = 0;  // Losses before this have reduced the cwnd already.
  Psn timed_ = 0;         // The PSN after the packet whose RTT is being measured, or 0.
  os::Instant timed_since_;
  uint32_t backoff_ = 1;  // Multiplies the RTO, until a round trip is measured (Karn's rule).
  bool paused_ = false;   // True after an RNR NAK, until `retry_at_`.
  os::Duration rnr_pause_{};
  os::Instant retry_at_ = os::kNever;
  transport::RetryTimer timer_;
};

}  // namespace hv::roce
