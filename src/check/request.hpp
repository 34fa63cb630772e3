// What observers keep of a send WR, since the program's own copy is gone once the post returns.
#pragma once

#include <span>

#include "base/opcodes.hpp"
#include "os/mapping.hpp"
#include "queue/request_store.hpp"

namespace hv::check {

inline os::Range range_of(const ibv_sge& sge) { return {sge.addr, sge.addr + sge.length}; }

// A WR's SGEs. Nearly every WR has one, which costs no allocation here.
class KeptSges {
 public:
  void assign(std::span<const ibv_sge> sges) {
    size_ = sges.size();
    if (size_ == 1) only_ = sges.front();
    if (size_ > 1) several_.assign(sges.begin(), sges.end());
  }

  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] const ibv_sge* begin() const { return size_ > 1 ? several_.data() : &only_; }
  [[nodiscard]] const ibv_sge* end() const { return begin() + size_; }
  [[nodiscard]] const ibv_sge& front() const { return *begin(); }
  const ibv_sge& operator[](size_t index) const { return begin()[index]; }
  ibv_sge* begin() { return size_ > 1 ? several_.data() : &only_; }
  ibv_sge* end() { return begin() + size_; }

 private:
  size_t size_ = 0;
  ibv_sge only_{};
  std::vector<ibv_sge> several_;
};

// It does not change after its post, so no lock guards it.
struct SendRecord {
  explicit SendRecord(const ibv_send_wr& wr)
      : id(wr.wr_id),
        opcode(wr.opcode),
        fenced(wr.send_flags & IBV_SEND_FENCE),
        length(queue::total_length(wr)) {
    if (!queue::is_inline(wr)) buffers.assign(std::span(wr.sg_list, wr.num_sge));
    for (uint64_t left = length; ibv_sge & sge : buffers) {
      sge.length = static_cast<uint32_t>(std::min<uint64_t>(sge.length, left));
      left -= sge.length;
    }
    if (is_write(opcode) || is_answered(opcode)) {
      remote = {remote_address_of(wr), static_cast<uint32_t>(length), rkey_of(wr)};
    }
  }

  // The first range of local bytes that both WRs use. Empty if there is none.
  [[nodiscard]] os::Range shared_locally(const SendRecord& other) const {
    for (const ibv_sge& ours : buffers) {
      for (const ibv_sge& theirs : other.buffers) {
        if (const os::Range both = range_of(ours) & range_of(theirs); !both.empty()) return both;
      }
    }
    return {};
  }

  // The remote bytes that this WR, if unfenced, may change before an earlier read or atomic has
  // fetched them.
  [[nodiscard]] os::Range may_overtake(const SendRecord& fetch) const {
    const bool changes = is_write(opcode) || opcode == IBV_WR_ATOMIC_WRITE ||
                         (is_atomic(opcode) && fetch.opcode == IBV_WR_RDMA_READ);
    return changes && remote.lkey == fetch.remote.lkey ? range_of(remote) & range_of(fetch.remote)
                                                       : os::Range();
  }

  uint64_t id;
  ibv_wr_opcode opcode;
  bool fenced;
  uint64_t length;
  KeptSges buffers;  // Its SGEs, cut to `length`. None for an inline WR.
  ibv_sge remote{};  // The target of a one-sided WR, with the rkey as its `lkey`.
};

// How many earlier WRs a rule compares a new WR with. The bound keeps a post cheap on a deep queue.
constexpr size_t kLookBack = 256;

}  // namespace hv::check
