// Repeats what has just worked. Most requests are like the one before, and while neither process
// revokes or modifies anything, the rules would give the same verdict. Only bounds are then left to
// check. The shortcut never fails a request: it declines, with nothing changed, and Delivery
// decides.
#pragma once

#include "device/responder.hpp"
#include "link/local/peer.hpp"
#include "link/receiving.hpp"

namespace hv::link {

class Shortcut {
 public:
  // Grows whenever either epoch does. Read it before the checks whose verdict is to be kept.
  static uint64_t epochs(const device::Shared& own, const device::Shared& peer) {
    return own.load_epoch() + peer.load_epoch();
  }

  // For a connected QP. The peer outlives it.
  Shortcut(device::Shared& own, uint32_t own_pd, Peer& peer, uint32_t qpn, uint64_t since)
      : own_(own),
        peer_(peer),
        shared_(peer.side().shared),
        qp_(shared_.qps[device::index_of(qpn)]),
        list_(peer.side().segment, qp_.receives),
        ring_(peer.side().segment, qp_.load_inbox()),
        since_(since),
        own_pd_(own_pd),
        qpn_(qpn) {}

  static bool suits(const ibv_send_wr& wr) {
    return wr.num_sge == 1 && device::is_plain(wr.opcode);
  }

  [[nodiscard]] bool dates_from(uint64_t now) const { return now == since_; }
  // The target's QP has accepted this opcode, and would at any length.
  void allow(ibv_wr_opcode opcode) {
    if (opcode == IBV_WR_RDMA_WRITE || !ring_.stamped()) allowed_ |= 1U << opcode;
  }
  [[nodiscard]] bool allows(const ibv_send_wr& wr) const {
    return wr.num_sge == 1 && (allowed_ >> wr.opcode & 1);
  }
  [[nodiscard]] uint32_t key_for(const ibv_send_wr& wr) const {
    return wr.opcode == IBV_WR_RDMA_WRITE ? wr.wr.rdma.rkey : receive_.key;
  }

  // Asks for the line that the peer may be watching, so that the checks run while it is on its way.
  void prefetch(const ibv_send_wr& wr) const {
    if (wr.opcode == IBV_WR_RDMA_WRITE && target_.first)
      os::prefetch_for_write(target_.at(wr.wr.rdma.remote_addr));
  }

  enum class Result { kDeclined, kDone, kCqOverrun };

  // The caller of the rest has a visit that shows key_for().

  [[nodiscard]] bool holds() const {
    return dates_from(epochs(own_, shared_)) && device::QpRecord::can_receive(qp_.load_state()) &&
           peer_.alive();
  }

  Result run(const ibv_send_wr& wr, const device::Request& request, device::Visit& visit) {
    const std::byte* from = holds() ? source_of(wr) : nullptr;
    if (!from) [[unlikely]]
      return Result::kDeclined;
    const Result result = wr.opcode == IBV_WR_RDMA_WRITE ? write(wr, from, request.length)
                                                         : send(wr, request, from, visit);
    if (result == Result::kDone) expect(device::psn_after(request));
    return result;
  }

  // The steps of run(), for a caller that has several requests.

  const std::byte* source_of(const ibv_send_wr& wr) {
    const ibv_sge& sge = *wr.sg_list;
    if (sge.length - 1 >= device::kMaxMessage) [[unlikely]]
      return nullptr;
    if (wr.send_flags & IBV_SEND_INLINE) return reinterpret_cast<std::byte*>(sge.addr);
    return source_.has(sge) || learn_source(sge) ? source_.at(sge.addr) : nullptr;
  }

  Result write(const ibv_send_wr& wr, const std::byte* from, uint32_t length) {
    const ibv_sge to{wr.wr.rdma.remote_addr, length, wr.wr.rdma.rkey};
    if (!target_.has(to) && !learn_target(to)) return Result::kDeclined;
    memory::copy_in_order(target_.at(to.addr), from, length);
    return Result::kDone;
  }

  Result send(const ibv_send_wr& wr, const device::Request& request, const std::byte* from,
              device::Visit& visit) {
    queue::Receive receive;
    if (ring_.closed() || !list_.peek(receive) || receive.num_sge == 0 ||
        receive.sges[0].length < request.length) [[unlikely]] {
      return Result::kDeclined;
    }
    const ibv_sge to{receive.sges[0].addr, request.length, receive.sges[0].lkey};
    if (!receive_.has(to) && !learn_receive(to, visit)) return Result::kDeclined;
    const bool carried = carrier_ != nullptr;
    if (carried && (to.length > queue::kMaxCarried || !memory::may_carry(*carrier_, ring_.cq())))
        [[unlikely]] {
      receive_ = {};
      return Result::kDeclined;
    }
    if (!take_receive(peer_, list_, receive, qpn_)) return Result::kDeclined;

    Payload payload{};
    memory::copy_in_order(carried ? payload.data() : receive_.at(to.addr), from, to.length);
    queue::Report report = receive_report(wr, request.source_qpn, qpn_, receive, to.length);
    if (carried) report.flags |= queue::Report::kCarried;
    return complete_receive(peer_, ring_, report, payload) ? Result::kDone : Result::kCqOverrun;
  }

  void expect(uint32_t psn) { qp_.expected_psn = psn; }

 private:
  // Bytes that a key has been found to allow, and where we reach them.
  struct Grant {
    [[nodiscard]] bool has(const ibv_sge& sge) const {
      const uint64_t start = sge.addr - iova;
      return sge.lkey == key && start < length && sge.length <= length - start;
    }
    [[nodiscard]] std::byte* at(uint64_t address) const { return first + (address - iova); }

    uint32_t key = 0;
    uint64_t iova = 0;
    uint64_t length = 0;
    std::byte* first = nullptr;
  };

  bool learn_source(ibv_sge sge);
  bool learn_target(ibv_sge to);
  bool learn_receive(ibv_sge to, device::Visit& visit);
  Grant mapped_part(const memory::Extent& extent, const ibv_sge& sge);

  device::Shared& own_;
  Peer& peer_;
  device::Shared& shared_;
  device::QpRecord& qp_;
  queue::ReceiveList list_;
  queue::Inbox ring_;
  uint64_t since_;
  uint32_t own_pd_;
  uint32_t qpn_;
  uint32_t allowed_ = 0;
  Grant source_;
  Grant target_;
  Grant receive_;
  memory::KeyEntry* carrier_ = nullptr;  // The region of receive_, if it carries payloads.
};

}  // namespace hv::link
