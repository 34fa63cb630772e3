#include "transport/local/delivery.hpp"

#include <cstring>

#include "device/flush.hpp"
#include "os/complain.hpp"
#include "transport/atomics.hpp"

namespace hv::transport {
namespace {

using device::Nak;
using device::Notice;
using device::Outcome;
using mr::Extent;
using mr::KeyEntry;
using queue::Cqe;

[[gnu::cold, gnu::noinline]] Fault copy_fault(int error, uint64_t address) {
  if (error == EFAULT) return {Reason::kUnmapped, "registered address", address};
  if (error == ESRCH) return {Reason::kPeerDead, "dest_qp_num"};
  os::complain("cannot reach a peer's memory with process_vm_writev (see `hostverbs doctor`)",
               strerrordesc_np(error));
  return {Reason::kMemoryDenied, "process_vm_writev", static_cast<uint64_t>(error)};
}

}  // namespace

Outcome Delivery::run() {
  const device::Request& request = order_.request;
  const ibv_qp_state state = qp_.load_state();
  if (const Fault fault = device::ignores(qp_, state, request)) [[unlikely]]
    return Outcome::unanswered(fault);
  note_arrival(peer_, qp_, state, order_.qpn);
  if (const Fault fault = device::finds_invalid(qp_, request)) [[unlikely]]
    return reject(device::invalid_request(fault));
  if (request.type == IBV_QPT_XRC_RECV) [[unlikely]] {
    if (const Fault fault = device::check_inlet(qp_, home_, order_.wr.qp_type.xrc.remote_srqn))
      return reject(device::invalid_request(fault));
  }

  const ibv_wr_opcode opcode = request.opcode;
  const Outcome outcome = opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_READ
                              ? read_or_write()
                          : device::is_send(opcode)              ? send()
                          : opcode == IBV_WR_RDMA_WRITE_WITH_IMM ? write_with_immediate()
                          : opcode == newer::kWrFlush            ? flush()
                                                                 : atomic();
  if (outcome.done() && request.type != IBV_QPT_UD) qp_.expected_psn = device::psn_after(request);
  return outcome;
}

Outcome Delivery::reject(const Nak& nak) {
  if (nak.fault.reason == Reason::kPeerDead)
    return Outcome::failed(IBV_WC_RETRY_EXC_ERR, nak.fault);
  note_rejection(peer_, qp_, nak, order_.qpn);
  return Outcome::failed(nak.for_requester, nak.fault);
}

Fault Delivery::resolve_remote(uint32_t rkey, uint64_t address, Extent& extent) {
  const device::Request& request = order_.request;
  return transport::resolve_remote(side_.shared, home_, home_qpn_, visit_, request.opcode,
                                   {address, request.length, rkey}, extent);
}

Fault Delivery::copy(Extent extent, uint32_t length) {
  const bool reading = order_.request.opcode == IBV_WR_RDMA_READ;
  if (length > 0) order_.statistics.copies.add();
  const int error = order_.buffers.consume(length, [&](std::byte* data, size_t size) {
    const int result = mr::system_copy(side_.thread, !reading, extent.address, data, size);
    extent.address += size;
    return result;
  });
  return error == 0 ? Fault{} : copy_fault(error, extent.address);
}

Outcome Delivery::read_or_write() {
  Extent extent{};
  Fault fault = resolve_remote(order_.wr.wr.rdma.rkey, order_.wr.wr.rdma.remote_addr, extent);
  if (!fault) [[likely]]
    fault = copy(extent, order_.request.length);
  return fault ? reject(device::access_error(fault)) : Outcome{};
}

Outcome Delivery::write_with_immediate() {
  Extent extent{};
  if (const Fault fault =
          resolve_remote(order_.wr.wr.rdma.rkey, order_.wr.wr.rdma.remote_addr, extent)) {
    return reject(device::access_error(fault));
  }
  queue::CqRing ring(side_.segment, home_.load_cq());
  if (being_resized(side_.segment, home_, ring)) return Outcome::busy();
  const queue::ReceiveList list(side_.segment, home_.receives);
  queue::Receive receive;
  unsigned tries = 0;
  do {
    if (++tries > list.kMaxTries || !peek(list, receive))
      return Outcome::not_ready(qp_.min_rnr_timer);
  } while (!take_receive(owner_, list, receive, home_qpn_));

  Nak nak;
  if (const Fault fault = copy(extent, order_.request.length)) {
    nak = device::late_access_error(fault);
  }
  return complete(ring, receive, nak, false);
}

Outcome Delivery::atomic() {
  const ibv_send_wr& wr = order_.wr;
  const bool writes = wr.opcode == IBV_WR_ATOMIC_WRITE;
  const uint64_t address = device::remote_address_of(wr);
  if (const Fault fault = device::check_alignment(address)) {
    return reject(device::invalid_request(fault));
  }
  Extent extent{};
  if (const Fault fault = resolve_remote(device::rkey_of(wr), address, extent)) {
    return reject(device::access_error(fault));
  }
  Atomic atomic{wr.opcode, wr.wr.atomic.compare_add, wr.wr.atomic.swap};
  if (writes) order_.buffers.copy_to(reinterpret_cast<std::byte*>(&atomic.swap), 8);
  order_.statistics.copies.add();
  uint64_t before = 0;
  const int error = execute_atomic(own_, side_.shared, side_.thread, extent, atomic, before);
  if (error == EBUSY) return Outcome::busy();
  if (error == EINVAL) {
    return Outcome::failed(IBV_WC_REM_OP_ERR, {Reason::kBadValue, "a peer's atomic lock"});
  }
  if (error != 0) return reject(device::access_error(copy_fault(error, extent.address)));
  if (!writes) order_.buffers.copy_from(reinterpret_cast<std::byte*>(&before), 8);
  return {};
}

[[gnu::noinline]] Outcome Delivery::flush() {
  const auto flush = device::Flush::of(order_.wr);
  visit_.use(flush.rkey);
  os::Range bytes;
  if (const Nak nak = flush.resolve(side_.shared, qp_.pd, bytes); nak.fault) return reject(nak);
  if (!flush.persistent()) return {};  // Our writes are visible as they are made.

  // Acquire and release pair with those in Qp::serve_flush().
  const uint32_t asked = qp_.flushes_asked.load(std::memory_order_relaxed);
  if (!std::exchange(order_.flush_asked, true)) {
    qp_.flush_key = flush.rkey;
    qp_.flush_address = flush.address;
    qp_.flush_length = flush.length;
    qp_.flush_level = flush.level;
    qp_.flushes_asked.store(asked + 1, std::memory_order_release);
    own_.wants_wake = 1;
    peer_.notify({Notice::Kind::kQp, order_.qpn});
    return Outcome::busy();
  }
  if (qp_.flushes_made.load(std::memory_order_acquire) != asked) return Outcome::busy();
  order_.flush_asked = false;
  const int error = qp_.flush_error;
  return error == 0 ? Outcome{} : reject(device::sync_error(error));
}

bool Delivery::peek(const queue::ReceiveList& list, queue::Receive& receive) {
  if (list.peek(receive)) [[likely]]
    return true;
  if (!order_.asleep || !device::is_reliable(order_.request.type)) return false;
  // The owner posts without a fence, so it can miss this. The timer then tries again.
  own_.wants_wake = 1;
  list.header().wanted = 1;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return list.peek(receive);
}

Fault Delivery::resolve(const ibv_sge& sge, uint32_t pd, uint32_t length, Extent& extent) {
  visit_.use(sge.lkey);
  return resolve_receive(side_.shared, pd, {sge.addr, length, sge.lkey}, extent);
}

Delivery::Plan Delivery::plan(const queue::Receive& receive, uint32_t pd, const queue::CqRing&,
                              uint32_t length) {
  Plan result{.fault = device::check_room(receive, length)};
  for (uint32_t i = 0, left = length; left > 0 && !result.fault; ++i) {
    const uint32_t part = std::min(left, receive.sges[i].length);
    if (part == 0) continue;
    Extent extent{};
    if ((result.fault = resolve(receive.sges[i], pd, part, extent))) break;
    if (left == length) result.first = extent;
    left -= part;
  }
  return result;
}

Fault Delivery::scatter(const queue::Receive& receive, uint32_t pd, Extent first, uint32_t length) {
  // With one SGE the visit has shown its key ever since plan().
  if (length > 0 && length <= receive.sges[0].length) return copy(first, length);
  for (uint32_t i = 0; length > 0; ++i) {
    const uint32_t part = std::min(length, receive.sges[i].length);
    if (part == 0) continue;
    Extent extent{};
    if (const Fault fault = resolve(receive.sges[i], pd, part, extent)) return fault;
    if (const Fault fault = copy(extent, part)) return fault;
    length -= part;
  }
  return {};
}

Outcome Delivery::send() {
  queue::CqRing ring(side_.segment, home_.load_cq());
  if (being_resized(side_.segment, home_, ring)) [[unlikely]]
    return Outcome::busy();
  const queue::ReceiveList list(side_.segment, home_.receives);
  const uint32_t pd = list.header().pd;
  const uint32_t length = order_.header_length + order_.request.length;
  queue::Receive receive;
  // A receive cannot be given back, so whatever could make us wait comes before taking it.
  for (unsigned tries = 0; tries < list.kMaxTries && peek(list, receive); ++tries) {
    Plan planned = plan(receive, pd, ring, length);
    if (planned.held_back && !planned.fault) [[unlikely]]
      return Outcome::busy();
    if (!take_receive(owner_, list, receive, home_qpn_)) [[unlikely]]
      continue;
    if (!planned.fault && !planned.carried)
      planned.fault = scatter(receive, pd, planned.first, length);
    Nak nak = planned.fault ? device::receive_error(planned.fault) : Nak{};
    if (!nak.fault && order_.request.opcode == IBV_WR_SEND_WITH_INV)
      nak = invalidate(side_.shared, home_, home_qpn_, visit_, order_.wr.invalidate_rkey);
    return complete(ring, receive, nak, planned.carried);
  }
  return Outcome::not_ready(qp_.min_rnr_timer);
}

Outcome Delivery::complete(queue::CqRing& ring, const queue::Receive& receive, const Nak& nak,
                           bool carried) {
  Cqe cqe = receive_cqe(order_.wr, order_.request.source_qpn, home_qpn_, receive,
                        order_.header_length + order_.request.length);
  cqe.flags |= static_cast<uint8_t>(order_.flags | (carried ? Cqe::kCarried : 0));
  if (order_.request.type == IBV_QPT_XRC_RECV) mark_passed_on(cqe, order_.qpn);
  if (nak.fault) mark_failed(cqe, nak);
  Payload payload = stamp_for(ring);
  if (carried) order_.buffers.copy_to(payload.data(), cqe.byte_len);
  // Whoever polls a failed receive finds the QP failed. Its flushes wait for the end of our visit.
  const Outcome outcome = nak.fault ? reject(nak) : Outcome{};
  return complete_receive(owner_, ring, cqe, payload) ? outcome : receiver_overrun();
}

}  // namespace hv::transport
