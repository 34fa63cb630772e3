// The requester's own end of a request.
#pragma once

#include <span>

#include "queue/receive_list.hpp"

namespace hv::local {

// Checked pieces of this process's memory, which are used up from the front.
class Buffers {
 public:
  void add(uintptr_t address, size_t length) {
    pieces_[end_++] = {reinterpret_cast<std::byte*>(address), length};
  }
  // There is room for one such header.
  void add_front(std::span<std::byte> header) {
    pieces_[--begin_] = {header.data(), header.size()};
  }

  // Calls `use(data, size)` on the next `length` bytes, piece by piece, until it gives an error.
  template <class Use>
  int consume(size_t length, Use use) {
    while (length > 0 && begin_ != end_) {
      Piece& piece = pieces_[begin_];
      const size_t size = std::min(length, piece.size);
      if (const int error = use(piece.data, size)) return error;
      length -= size;
      piece = {piece.data + size, piece.size - size};
      if (piece.size == 0) ++begin_;
    }
    return 0;
  }

  void copy_to(std::byte* to, size_t length) {
    consume(length, [&](const std::byte* data, size_t size) {
      to = std::copy_n(data, size, to);
      return 0;
    });
  }

 private:
  // Not a span, whose constructor would clear the whole array for each request.
  struct Piece {
    std::byte* data;
    size_t size;
  };

  uint32_t begin_ = 1;
  uint32_t end_ = 1;
  std::array<Piece, 1 + queue::kMaxSge> pieces_;
};

}  // namespace hv::local
