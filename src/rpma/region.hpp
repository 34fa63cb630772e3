// Registered memory, and how it is described to other peers.
#pragma once

#include "rpma/peer.hpp"

namespace hostverbs::internal {

// What an offer's last byte adds to the usage, beside Usage::kAtomic.
inline constexpr auto kNativeFlushVisible = static_cast<Usage>(1 << 9);
inline constexpr auto kNativeFlushPersistent = static_cast<Usage>(1 << 10);
inline constexpr auto kNativeAtomicWrite = static_cast<Usage>(1 << 11);
inline constexpr auto kAnswersFlushRequests = static_cast<Usage>(1 << 12);

struct Region {
  Region(std::shared_ptr<Domain> owner, std::span<std::byte> memory, Usage usage);

  std::shared_ptr<Domain> domain;
  Owned<ibv_mr> mr;
  LocalSpan local;
  RemoteSpan remote;  // With the native verbs that the device serves on it.
};

Offer encode(RemoteSpan span);
// Takes a descriptor's or an offer's bytes, and checks nothing.
RemoteSpan decode(std::span<const std::byte> bytes);

// One side of an operation, as verbs takes it.
class SgeList {
 public:
  SgeList(Pieces pieces, Usage needed, uint32_t limit) {
    for (const LocalSpan& piece : pieces.spans) {
      if (piece.size == 0) continue;  // Some adapters take a length of 0 for 2 GiB.
      if (!has(piece.usage, needed)) fail(Errc::kInvalid, "the local region lacks this usage");
      if (count_ == limit)
        fail(Errc::kInvalid, "more pieces than max_pieces, or the device, allows");
      if (piece.size > kMaxLength - length_) fail(Errc::kInvalid, "a message has at most 2 GiB");
      entries_[count_++] = {piece.address, static_cast<uint32_t>(piece.size), piece.key};
      length_ += piece.size;
    }
  }

  [[nodiscard]] uint64_t length() const { return length_; }

  template <class Request>
  void attach(Request& request) {
    request.sg_list = entries_.data();
    request.num_sge = static_cast<int>(count_);
  }

 private:
  static constexpr uint64_t kMaxLength = uint64_t{1} << 31;

  uint64_t length_ = 0;
  uint32_t count_ = 0;
  std::array<ibv_sge, kMaxPieces> entries_;
};

// What a verbs post returned. Its other causes of ENOMEM have been ruled out beforehand.
inline Posted posted(int result, const char* call) {
  if (result == 0) [[likely]]
    return {true};
  if (cause_of(result) != ENOMEM) fail_call(call, cause_of(result));
  return {false};
}

// `post` is ibv_post_recv or ibv_post_srq_recv.
template <auto post, class Queue>
Posted post_receive(Queue* queue, Pieces into, uint32_t max_pieces, uint64_t context) {
  SgeList sges(into, Usage::kReceive, max_pieces);
  ibv_recv_wr request{.wr_id = context};
  sges.attach(request);
  ibv_recv_wr* refused = nullptr;
  return posted(post(queue, &request, &refused), "posting a receive");
}

}  // namespace hostverbs::internal
