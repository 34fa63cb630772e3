// The requester's own end of a request.
#pragma once

#include <span>

#include "device/opcodes.hpp"
#include "device/qp.hpp"

namespace hv::transport {

// Checked pieces of this process's memory, which are used up from the front.
class Buffers {
 public:
  void add(const mr::Extent& extent, size_t length) {
    pieces_[end_++] = {reinterpret_cast<std::byte*>(extent.address), length, extent.region};
    on_demand_ |= extent.region && extent.region->on_demand();
  }
  // There is room for one such header.
  void add_front(std::span<std::byte> header) {
    pieces_[--begin_] = {header.data(), header.size()};
  }

  // Some of them may have no pages behind them, which is no reason for a crash.
  [[nodiscard]] bool on_demand() const { return on_demand_; }
  // Makes all safe to touch.
  [[nodiscard]] device::Outcome fault_in(bool write) const {
    if (!on_demand_) [[likely]]
      return {};
    for (const Piece& piece : std::span(pieces_).subspan(begin_, end_ - begin_)) {
      const auto first = reinterpret_cast<uintptr_t>(piece.data);
      if (!mr::fault_in({first, first + piece.size}, write))
        return device::Outcome::failed(IBV_WC_LOC_PROT_ERR, {Reason::kUnmapped, "sg_list", first});
    }
    return {};
  }

  // Calls `use(data, size)` on the next `length` bytes, piece by piece, until it gives an error.
  template <class Use>
  int consume(size_t length, Use use) {
    while (length > 0 && begin_ != end_) {
      Piece& piece = pieces_[begin_];
      const size_t size = std::min(length, piece.size);
      if (const int error = use(piece.data, size)) return error;
      length -= size;
      piece.data += size;
      piece.size -= size;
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

  void copy_from(const std::byte* from, size_t length) {
    consume(length, [&](std::byte* data, size_t size) {
      mr::copy_in_order(data, std::exchange(from, from + size), size);
      return 0;
    });
  }

  // These two survive registered memory that has been unmapped, as an adapter's pinned pages do.
  int read(mr::OwnMemory& own, std::byte* to, size_t length) {
    return consume(length, [&](std::byte*, size_t size) {
      return own.read(front(), std::exchange(to, to + size), size);
    });
  }

  int write(mr::OwnMemory& own, const std::byte* from, size_t length) {
    return consume(length, [&](std::byte*, size_t size) {
      return own.write(front(), std::exchange(from, from + size), size);
    });
  }

  void skip(size_t length) {
    consume(length, [](std::byte*, size_t) { return 0; });
  }

 private:
  // Not a span, whose constructor would clear the whole array for each request.
  struct Piece {
    std::byte* data;
    size_t size;
    mr::KeyEntry* region;
  };

  [[nodiscard]] mr::Extent front() const {
    return {reinterpret_cast<uintptr_t>(pieces_[begin_].data), pieces_[begin_].region};
  }

  uint32_t begin_ = 1;
  uint32_t end_ = 1;
  bool on_demand_ = false;
  std::array<Piece, 1 + queue::kMaxSge> pieces_;
};

// A Q_Key with its top bit set stands for the QP's own.
inline uint32_t qkey_of(const ibv_send_wr& wr, const ibv_qp_attr& attr) {
  return wr.wr.ud.remote_qkey >> 31 ? attr.qkey : wr.wr.ud.remote_qkey;
}

// Checks a request's length and lkeys, under the caller's visit.
inline device::Outcome gather(device::Qp& qp, const ibv_send_wr& wr, Buffers& buffers,
                              uint32_t& length) {
  const uint64_t total = queue::total_length(wr);
  const bool atomic = device::is_atomic(wr.opcode) || wr.opcode == IBV_WR_ATOMIC_WRITE;
  const uint64_t most = atomic                         ? 8
                        : wr.opcode == newer::kWrFlush ? 0
                        : qp.type() == IBV_QPT_UD      ? device::mtu_bytes(qp.device().port.mtu())
                                                       : device::kMaxMessage;
  if (total > most || (atomic && total != most)) [[unlikely]]
    return device::Outcome::failed(IBV_WC_LOC_LEN_ERR, {Reason::kBadLength, "length", total, most});
  length = static_cast<uint32_t>(total);

  const bool fetches = device::is_fetch(wr.opcode);
  const mr::Use use{false, qp.pd_number(),
                    mr::KeyEntry::kLive | (fetches ? IBV_ACCESS_LOCAL_WRITE : 0)};
  for (const ibv_sge& sge : std::span(wr.sg_list, wr.num_sge)) {
    if (sge.length == 0) continue;
    mr::Extent extent{.address = sge.addr};
    if (!queue::is_inline(wr)) {
      if (const Fault fault = qp.device().shared.keys.resolve(sge.lkey, use, sge.addr, sge.length,
                                                              extent)) [[unlikely]]
        return device::Outcome::failed(IBV_WC_LOC_PROT_ERR, fault);
    }
    buffers.add(extent, sge.length);
  }
  return {};
}

// The same for a caller that touches all the bytes directly.
inline device::Outcome gather_present(device::Qp& qp, const ibv_send_wr& wr, Buffers& buffers,
                                      uint32_t& length) {
  const device::Outcome checked = gather(qp, wr, buffers, length);
  return checked.done() ? buffers.fault_in(device::is_fetch(wr.opcode)) : checked;
}

}  // namespace hv::transport
