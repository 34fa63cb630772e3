// The requester of a reliable connection: it cuts requests into packets, and goes back to the first
// that is unacknowledged until each has been executed. It does no I/O and reads no clock.
#pragma once

#include "transport/roce/packet.hpp"
#include "transport/roce/window.hpp"

namespace hv::roce {

class Requester {
 public:
  // Its send queue, memory and socket.
  class Host {
   public:
    virtual ~Host() = default;
    // The nth unfinished request, or null.
    virtual const ibv_send_wr* request(uint32_t n) = 0;
    virtual void finish_oldest(const device::Outcome& outcome) = 0;
    virtual void note_retry(const device::Outcome&) {}
    // Checks the request's buffers, and sends `size` of their bytes from `offset` under `header`.
    virtual device::Outcome transmit(const Packet& header, const ibv_send_wr& wr, uint32_t offset,
                                     uint32_t size) = 0;
    virtual device::Outcome place(const ibv_send_wr& wr, uint32_t offset, Bytes bytes) = 0;
  };

  // It reads its limits from `attr` as it goes, starts at sq_psn, and moves that on.
  Requester(Host& host, ibv_qp_attr& attr, ibv_qp_type type = IBV_QPT_RC)
      : host_(host), attr_(attr), type_(type) {}

  // Sends what the window allows; without `may_start`, only of requests that it has begun.
  void push(os::Instant now, bool may_start);
  // Call push() after these two.
  void receive(const Packet& packet, os::Instant now);
  void expire(os::Instant now);

  [[nodiscard]] os::Instant due() const { return std::min(retry_at_, timer_.ack_deadline()); }
  [[nodiscard]] bool has_begun() const { return oldest_ != highest_; }

 private:
  // PSNs here have not wrapped.
  using Psn = uint64_t;

  [[nodiscard]] uint32_t packets(const ibv_send_wr& wr) const;
  [[nodiscard]] uint32_t in_flight() const { return static_cast<uint32_t>(next_ - acked_); }
  bool send_next(const ibv_send_wr& wr, os::Instant now);
  bool acknowledge(Psn end, os::Instant now);
  void advance(Psn end, const ibv_send_wr& wr, os::Instant now);
  void receive_response(const Packet& packet, os::Instant now);
  void receive_nak(uint8_t syndrome, os::Instant now);
  void go_back();
  void fail(const device::Outcome& outcome);

  Host& host_;
  ibv_qp_attr& attr_;
  const ibv_qp_type type_;
  Window window_;
  bool failed_ = false;

  // oldest_ <= acked_ <= next_ <= highest_
  Psn oldest_ = 0;  // Where the oldest unfinished request begins.
  Psn acked_ = 0;
  Psn next_ = 0;
  Psn highest_ = 0;
  uint32_t sending_ = 0;  // The request that next_ is in, and where that begins.
  Psn sending_from_ = 0;

  // The ends of the reads and atomics in flight, oldest first.
  std::array<Psn, device::kMaxRdAtomic> fetches_{};
  uint32_t fetch_count_ = 0;

  bool gap_noted_ = false;  // We have gone back for a missing response, and nothing has come since.
  Psn recovered_at_ = 0;    // Losses before this have shrunk the window already.
  Psn timed_ = 0;           // The end of a packet whose round trip is being measured, or 0.
  os::Instant timed_since_;
  bool paused_ = false;  // By an RNR NAK, until retry_at_.
  os::Duration rnr_pause_{};
  os::Instant retry_at_ = os::kNever;
  device::RetryTimer timer_;
};

}  // namespace hv::roce
