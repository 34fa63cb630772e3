// The local buffers of a send WR, and the check of their lkeys.
#pragma once

#include <span>

#include "base/opcodes.hpp"
#include "verbs/qp.hpp"

namespace hv::transport {

// A WR's SGEs, checked and translated. They are consumed from the front as bytes move.
class Buffers {
 public:
  Buffers() = default;
  // For bytes in the library's own memory, such as a packet's payload.
  explicit Buffers(std::span<const std::byte> bytes) {
    add({reinterpret_cast<uintptr_t>(bytes.data())}, bytes.size());
  }

  // An extent with no MR is inline data.
  void add(const mr::Extent& extent, size_t length) {
    pieces_[end_++] = {extent, length};
    cautious_ |= extent.region && extent.cautions(length) != 0;
  }
  // Puts a datagram's GRH before the payload. There is room for one such header.
  void add_front(std::span<const std::byte> header) {
    pieces_[--begin_] = {{reinterpret_cast<uintptr_t>(header.data())}, header.size()};
  }

  // True if the program has changed these pages, so that a plain access might raise a signal. Only
  // read() and write() may then touch them.
  [[nodiscard]] bool cautious() const { return cautious_; }

  // Fails a request before it has any effect, if an on-demand MR has no pages behind it.
  [[nodiscard]] Outcome fault_in(bool write) const {
    if (!cautious_) [[likely]]
      return {};
    for (const auto& [extent, size] : std::span(pieces_).subspan(begin_, end_ - begin_)) {
      if (extent.region && extent.region->on_demand() && !mr::fault_in(extent.bytes(size), write))
        return unmapped(extent.address);
    }
    return {};
  }

  // The next contiguous bytes, up to `most`.
  std::span<std::byte> take(size_t most) {
    const mr::Extent extent = pieces_[begin_].extent;
    return {extent.data(), advance(most)};
  }

  void skip(size_t length) {
    while (length > 0 && begin_ != end_) length -= advance(length);
  }

  // read() and write() give an error, never a signal, whatever the program has done to its
  // mappings.
  Outcome read(mr::OwnMemory& own, std::byte* to, size_t length) {
    return consume(length, [&](const mr::Extent& extent, size_t size) {
      std::byte* next = std::exchange(to, to + size);
      return extent.region ? own.read(extent, next, size)
                           : (std::memcpy(next, extent.data(), size), 0);
    });
  }

  Outcome write(mr::OwnMemory& own, const std::byte* from, size_t length) {
    return consume(length, [&](const mr::Extent& extent, size_t size) {
      const std::byte* next = std::exchange(from, from + size);
      return extent.region ? own.write(extent, next, size)
                           : (std::memcpy(extent.data(), next, size), 0);
    });
  }

 private:
  // No member initializers, since they would clear the whole array for each WR.
  struct LocalSge {
    mr::Extent extent;
    size_t size;
  };

  static Outcome unmapped(uint64_t address) {
    return Outcome::failed(IBV_WC_LOC_PROT_ERR, {Reason::kUnmapped, "sg_list", address});
  }

  size_t advance(size_t most) {
    LocalSge& piece = pieces_[begin_];
    const size_t size = std::min(most, piece.size);
    piece.extent.address += size;
    if ((piece.size -= size) == 0) ++begin_;
    return size;
  }

  template <class Use>
  Outcome consume(size_t length, Use use) {
    while (length > 0 && begin_ != end_) {
      const mr::Extent extent = pieces_[begin_].extent;
      const size_t size = advance(length);
      if (size > 0 && use(extent, size) != 0) return unmapped(extent.address);
      length -= size;
    }
    return {};
  }

  uint32_t begin_ = 1;
  uint32_t end_ = 1;
  bool cautious_ = false;
  std::array<LocalSge, 1 + kMaxSge> pieces_;
};

// A WR's Q_Key. One with its top bit set stands for the sending QP's own.
inline uint32_t qkey_of(const ibv_send_wr& wr, const ibv_qp_attr& attr) {
  return wr.wr.ud.remote_qkey >> 31 ? attr.qkey : wr.wr.ud.remote_qkey;
}

// Checks a WR's length and lkeys, under the caller's hazard pointer, and fills in `buffers`.
inline Outcome gather(verbs::Qp& qp, const ibv_send_wr& wr, Buffers& buffers, uint32_t& length) {
  const uint64_t total = queue::total_length(wr);
  const bool atomic = is_atomic(wr.opcode) || wr.opcode == IBV_WR_ATOMIC_WRITE;
  const uint64_t most = atomic                         ? 8
                        : wr.opcode == newer::kWrFlush ? 0
                        : qp.type() == IBV_QPT_UD      ? mtu_bytes(qp.device().port.mtu())
                                                       : qp.driver().profile.max_msg_sz;
  if (total > most || (atomic && total != most)) [[unlikely]]
    return Outcome::failed(IBV_WC_LOC_LEN_ERR,
                           {Reason::kBadLength, atomic ? "length" : "longest", total, most});
  length = static_cast<uint32_t>(total);

  const bool fetches = is_fetch(wr.opcode);
  mr::Use use{false, qp.pd_number(), mr::KeyEntry::kLive | (fetches ? IBV_ACCESS_LOCAL_WRITE : 0)};
  // On iWARP the response to a READ is a tagged write into the requester's MR (RFC 5040).
  if (wr.opcode == IBV_WR_RDMA_READ && qp.driver().profile.iwarp)
    use.access |= IBV_ACCESS_REMOTE_WRITE;
  uint32_t left = length;
  for (int i = 0; i < wr.num_sge; ++i) {
    ibv_sge sge = wr.sg_list[i];
    sge.length = std::min(sge.length, left);
    left -= sge.length;
    if (sge.length == 0) continue;
    mr::Extent extent{.address = sge.addr};
    if (!queue::is_inline(wr)) {
      if (const Fault fault = qp.driver().shared.keys.resolve(sge.lkey, use, sge.addr, sge.length,
                                                              extent)) [[unlikely]]
        return Outcome::failed(IBV_WC_LOC_PROT_ERR, fault, static_cast<uint8_t>(i));
    }
    buffers.add(extent, sge.length);
  }
  return {};
}

// True if a WR that gather() has failed must be sent all the same. An adapter looks at the lkeys of
// a read or an atomic only when the response comes, so an error at the target is reported first.
inline bool fails_at_response(const ibv_send_wr& wr, const Outcome& gathered) {
  return gathered.status == IBV_WC_LOC_PROT_ERR && is_fetch(wr.opcode);
}

// gather(), for a WR that is executed in one step, and whose on-demand pages must therefore be
// there now.
inline Outcome gather_present(verbs::Qp& qp, const ibv_send_wr& wr, Buffers& buffers,
                              uint32_t& length) {
  const Outcome checked = gather(qp, wr, buffers, length);
  return checked.done() ? buffers.fault_in(is_fetch(wr.opcode)) : checked;
}

}  // namespace hv::transport
