// What a request does to the bytes of one key, once the responder has found it valid.
#pragma once

#include "base/opcodes.hpp"
#include "mr/own_memory.hpp"
#include "shm/hazard.hpp"
#include "shm/qp_record.hpp"

namespace hv::transport {

// Contiguous bytes at both ends. An atomic's is its word, and the place for the old value.
struct Piece {
  uint64_t iova;
  std::byte* local;
  uint32_t length;
};

// Used up from the front. None is empty.
class Pieces {
 public:
  [[nodiscard]] bool empty() const { return begin_ == end_; }
  [[nodiscard]] bool full() const { return end_ == pieces_.size(); }
  // How many have been used up.
  [[nodiscard]] uint32_t finished() const { return begin_; }
  [[nodiscard]] std::span<const Piece> left() const { return {&pieces_[begin_], end_ - begin_}; }
  [[nodiscard]] const Piece& front() const { return pieces_[begin_]; }

  void add(const Piece& piece) { pieces_[end_++] = piece; }
  // By at most the front's length.
  void advance(uint32_t bytes) {
    Piece& piece = pieces_[begin_];
    piece = {piece.iova + bytes, piece.local + bytes, piece.length - bytes};
    if (piece.length == 0) ++begin_;
  }

 private:
  uint32_t begin_ = 0;
  uint32_t end_ = 0;
  std::array<Piece, shm::kMaxPieces> pieces_;
};

constexpr bool is_one_instruction(ibv_wr_opcode opcode) {
  return is_atomic(opcode) || opcode == IBV_WR_ATOMIC_WRITE;
}

struct Access {
  [[nodiscard]] mr::Extent extent_of(const Piece& piece) const {
    return {piece.iova + offset, region};
  }

  // With our own instructions, on bytes that we can address. The caller has an mr::Dma.
  void apply(std::byte* theirs, const Piece& piece) const {
    if (opcode == IBV_WR_RDMA_READ) return mr::copy_in_order(piece.local, theirs, piece.length);
    if (!is_one_instruction(opcode)) return mr::copy_in_order(theirs, piece.local, piece.length);
    const uint64_t before = atomic().apply(theirs);
    if (is_atomic(opcode)) std::memcpy(piece.local, &before, sizeof before);
  }
  [[nodiscard]] mr::Atomic atomic() const { return {opcode, compare_add, swap}; }

  ibv_wr_opcode opcode;  // IBV_WR_SEND for a write to a receive's SGE.
  uint32_t key;
  uint32_t pd;
  uint16_t qp_tag;
  uint64_t offset;  // From an iova to the owner's address.
  mr::KeyEntry* region;
  uint64_t compare_add;
  uint64_t swap;
};

}  // namespace hv::transport
