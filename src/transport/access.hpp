// The copy or atomic that a request makes on one MR, once the responder has found the request
// valid.
#pragma once

#include "base/opcodes.hpp"
#include "mr/own_memory.hpp"
#include "shm/hazard.hpp"
#include "shm/qp_record.hpp"

namespace hv::transport {

// Bytes that are contiguous at both ends. For an atomic: the target word, and where its old value
// goes.
struct Piece {
  uint64_t iova;
  std::byte* local;
  uint32_t length;
};

// The pieces of one transfer, which is done from the front. No piece is empty.
class Pieces {
 public:
  [[nodiscard]] bool empty() const { return begin_ == end_; }
  [[nodiscard]] bool full() const { return end_ == pieces_.size(); }
  // How many pieces are done.
  [[nodiscard]] uint32_t finished() const { return begin_; }
  [[nodiscard]] std::span<const Piece> left() const { return {&pieces_[begin_], end_ - begin_}; }
  [[nodiscard]] const Piece& front() const { return pieces_[begin_]; }

  void add(const Piece& piece) { pieces_[end_++] = piece; }
  // Marks bytes as done, at most as many as the first piece has left.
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

// True for the opcodes that must be one 8-byte atomic instruction at the target.
constexpr bool is_one_instruction(ibv_wr_opcode opcode) {
  return is_atomic(opcode) || opcode == IBV_WR_ATOMIC_WRITE;
}

// What the pieces of one transfer have in common.
struct MrAccess {
  [[nodiscard]] mr::Extent extent_of(const Piece& piece) const {
    return {piece.iova + offset, region};
  }

  // Moves one piece with plain instructions, where `theirs` is mapped here. The caller has an
  // mr::Dma.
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
  uint64_t offset;  // Adding this to an iova gives the owner's address.
  mr::KeyEntry* region;
  uint64_t compare_add;
  uint64_t swap;
};

}  // namespace hv::transport
