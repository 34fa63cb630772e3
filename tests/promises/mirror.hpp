// A requester that keeps a copy of what its target's buffer must hold if requests take effect in
// order, and checks each read and atomic against that.
#pragma once

#include <random>
#include <stdexcept>

#include "support/peer.hpp"

namespace hv::test {

struct FailedRequest : std::runtime_error {
  explicit FailedRequest(ibv_wc_status its_status)
      : std::runtime_error(ibv_wc_status_str(its_status)), status(its_status) {}

  ibv_wc_status status;
};

// Each request is complete on return. A failure or a wrong result throws.
class Mirror {
 public:
  // The part of the target's buffer that is used, and the longest request.
  static constexpr uint32_t kSpan = 512 << 10;
  static constexpr uint32_t kLongest = kSpan / 2;
  static constexpr uint32_t kMostReceives = 4096;
  // For both ends.
  static inline const Options kOptions{
      .send_depth = 64, .recv_depth = kMostReceives, .cq_size = kMostReceives, .bytes = 2 * kSpan};

  // The target's buffer holds zeros.
  explicit Mirror(Endpoint& requester, size_t qp = 0);

  // Posts receives of kLongest bytes. Their offsets go up by `stride`, and wrap round at `wrap`.
  void post_receives(Peer& target, uint32_t count, uint32_t stride, uint32_t wrap = kLongest);
  [[nodiscard]] uint64_t messages() const { return messages_; }

  // Returns the offset of its receive.
  uint32_t send(uint32_t length);
  void write(uint32_t offset, uint32_t length);
  // Uses up a receive.
  void write_with_immediate(uint32_t offset, uint32_t length);
  void read(uint32_t offset, uint32_t length);
  // Through another QP to the same target, which need not wait for this one's payloads.
  void read_through(size_t qp, uint32_t offset, uint32_t length);
  // To the word that `offset` is in.
  void add(uint32_t offset);
  // One ibv_post_send of small writes or reads, which may overlap.
  void list(ibv_wr_opcode opcode, uint32_t offset, uint32_t count);

  // A write, a read or a list, near the buffer's start and of any length that has a way of its own.
  void any_copy();
  uint32_t any_length();
  uint32_t below(uint32_t limit) { return static_cast<uint32_t>(random_() % limit); }

  // Compares the buffer in the target's own process.
  void expect_same(Peer& target) const;

 private:
  Request outgoing(ibv_wr_opcode opcode, uint32_t offset, uint32_t length);
  void await_success() const;
  void check_fetched(uint64_t local, uint64_t offset, uint32_t length) const;

  Endpoint& self_;  // Its buffer has a pattern to send from, and after kSpan room to fetch into.
  size_t qp_;
  std::mt19937 random_;
  std::vector<uint8_t> copy_ = std::vector<uint8_t>(kSpan);
  std::vector<uint32_t> receives_;  // Their offsets.
  uint64_t messages_ = 0;
};

}  // namespace hv::test
