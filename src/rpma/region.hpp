// Registered memory, and how it is described to other peers.
#pragma once

#include "rpma/peer.hpp"

namespace hostverbs::internal {

// An Offer is a range of an MR with its rkey, as bytes for another peer. Its last byte adds these
// flags, and Usage::kAtomic, to the usage.
inline constexpr auto kNativeFlushVisible = static_cast<Usage>(1 << 9);
inline constexpr auto kNativeFlushPersistent = static_cast<Usage>(1 << 10);
inline constexpr auto kNativeAtomicWrite = static_cast<Usage>(1 << 11);
inline constexpr auto kAnswersFlushRequests = static_cast<Usage>(1 << 12);

// An MR, which keeps its PD alive. It never changes, so it needs no lock.
struct Region {
  Region(std::shared_ptr<Domain> owner, std::span<std::byte> memory, Usage usage);

  std::shared_ptr<Domain> domain;
  Owned<ibv_mr> mr;
  RemoteSpan remote;  // With the native verbs that the device serves on it.
};

Offer encode(RemoteSpan span);
// Takes a descriptor's or an offer's bytes, and checks nothing.
RemoteSpan decode(std::span<const std::byte> bytes);

// One side of an operation, as verbs takes it.
struct SgeList {
  static constexpr uint64_t kMaxLength = uint64_t{1} << 31;

  ibv_sge* entries;
  int count;
  uint64_t length;
};

// `before` is the length of the pieces before this one.
inline ibv_sge sge_of(const LocalSpan& piece, Usage needed, uint64_t before = 0) {
  if (piece.size > SgeList::kMaxLength - before) fail(Errc::kInvalid, "a message exceeds 2 GiB");
  if (!has(piece.usage, needed)) fail(Errc::kInvalid, "the local region lacks this usage");
  return {piece.address, static_cast<uint32_t>(piece.size), piece.key};
}

// Checks the pieces, and leaves out the empty ones, which some adapters would take for 2 GiB.
SgeList gather(Pieces pieces, Usage needed, std::span<ibv_sge> room);

// Calls `use` with the SgeList of at most `limit` pieces. One piece is usual, and needs no loop.
template <class Use>
Posted with_sges(Pieces pieces, Usage needed, uint32_t limit, Use use) {
  if (pieces.spans.size() != 1) [[unlikely]] {
    std::array<ibv_sge, kMaxPieces> room;
    return use(gather(pieces, needed, std::span(room).first(limit)));
  }
  const LocalSpan& piece = pieces.spans[0];
  if (piece.size == 0) [[unlikely]]
    return use(SgeList{});
  ibv_sge sge = sge_of(piece, needed);
  return use(SgeList{&sge, 1, piece.size});
}

// Interprets the result of a verbs post. ENOMEM means a full queue, since its other causes have
// been ruled out.
inline Posted posted(int result, const char* call) {
  if (result == 0) [[likely]]
    return {true};
  if (cause_of(result) != ENOMEM) fail_call(call, cause_of(result));
  return {false};
}

// `post` is ibv_post_recv or ibv_post_srq_recv.
template <auto post, class Queue>
Posted post_receive(Queue* queue, Pieces into, uint32_t max_pieces, uint64_t context) {
  return with_sges(into, Usage::kReceive, max_pieces, [&](const SgeList& sges) {
    ibv_recv_wr request{.wr_id = context, .sg_list = sges.entries, .num_sge = sges.count};
    ibv_recv_wr* refused = nullptr;
    return posted(post(queue, &request, &refused), "posting a receive");
  });
}

}  // namespace hostverbs::internal
