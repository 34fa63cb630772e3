#include "link/local/delivery.hpp"

#include <cstring>

#include "os/complain.hpp"

namespace hv::local {
namespace {

using device::Nak;
using device::Notice;
using device::Outcome;
using memory::Extent;
using memory::KeyEntry;
using queue::Report;

[[gnu::cold, gnu::noinline]] Fault copy_fault(int error, uint64_t address) {
  if (error == EFAULT) return {Reason::kUnmapped, "registered address", address};
  if (error == ESRCH) return {Reason::kPeerDead, "dest_qp_num"};
  os::complain("cannot reach a peer's memory with process_vm_writev (see `hostverbs doctor`)",
               strerrordesc_np(error));
  return {Reason::kMemoryDenied, "process_vm_writev", static_cast<uint64_t>(error)};
}

uint64_t atomic_result(const ibv_send_wr& wr, uint64_t before) {
  if (wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) return before + wr.wr.atomic.compare_add;
  return before == wr.wr.atomic.compare_add ? wr.wr.atomic.swap : before;
}

}  // namespace

Outcome Delivery::run() {
  const device::Request& request = order_.request;
  const ibv_qp_state state = qp_.load_state();
  if (const Fault fault = device::ignores(qp_, state, request)) [[unlikely]]
    return Outcome::unanswered(fault);
  if (state == IBV_QPS_RTR && request.type != IBV_QPT_UD && !qp_.established) [[unlikely]] {
    qp_.established = 1;
    peer_.notify({Notice::Kind::kQp, order_.qpn});
  }
  if (const Fault fault = device::finds_invalid(qp_, request)) [[unlikely]]
    return reject(device::invalid_request(fault));

  const ibv_wr_opcode opcode = request.opcode;
  const Outcome outcome = opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_READ
                              ? read_or_write()
                          : opcode == IBV_WR_RDMA_WRITE_WITH_IMM ? write_with_immediate()
                          : device::is_atomic(opcode)            ? atomic()
                                                                 : send();
  if (outcome.done() && request.type != IBV_QPT_UD) qp_.expected_psn = device::psn_after(request);
  return outcome;
}

Outcome Delivery::reject(const Nak& nak) {
  if (nak.fault.reason == Reason::kPeerDead)
    return Outcome::failed(IBV_WC_RETRY_EXC_ERR, nak.fault);
  // UC and UD drop a bad packet, unless it has used up a receive.
  if (order_.request.type == IBV_QPT_RC || nak.for_receive != IBV_WC_SUCCESS) {
    qp_.fail(nak.event);
    peer_.notify({Notice::Kind::kQp, order_.qpn});
  }
  return Outcome::failed(nak.for_requester, nak.fault);
}

Fault Delivery::resolve_remote(uint32_t rkey, uint64_t address, Extent& extent) {
  const device::Request& request = order_.request;
  if (request.length == 0) return {};  // Hardware does not look at the key of an empty request.
  visit_.use(rkey);
  const uint32_t access = device::access_needed(request.opcode) | KeyEntry::kLive;
  return side_.shared.keys.resolve(rkey, {true, qp_.pd, access}, address, request.length, extent);
}

Fault Delivery::copy(Extent extent, uint32_t length) {
  const bool reading = order_.request.opcode == IBV_WR_RDMA_READ;
  const int error = order_.buffers.consume(length, [&](std::byte* data, size_t size) {
    const int result =
        reading ? side_.memory.read(extent, data, size) : side_.memory.write(extent, data, size);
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
  queue::Inbox ring(side_.segment, qp_.load_inbox());
  if (ring.closed()) return Outcome::busy();
  const queue::ReceiveList list(side_.segment, qp_.receives);
  queue::Receive receive;
  unsigned tries = 0;
  do {
    if (++tries > list.kMaxTries || !peek(list, receive))
      return Outcome::not_ready(qp_.min_rnr_timer);
  } while (!take_receive(peer_, list, receive, order_.qpn));

  Nak nak;
  if (const Fault fault = copy(extent, order_.request.length)) {
    nak = {fault, IBV_WC_REM_ACCESS_ERR, std::nullopt, IBV_WC_LOC_ACCESS_ERR};
  }
  return complete(ring, receive, nak, false);
}

Outcome Delivery::atomic() {
  const ibv_send_wr& wr = order_.wr;
  if (const Fault fault = device::check_alignment(wr.wr.atomic.remote_addr)) {
    return reject(device::invalid_request(fault));
  }
  Extent extent{};
  if (const Fault fault = resolve_remote(wr.wr.atomic.rkey, wr.wr.atomic.remote_addr, extent)) {
    return reject(device::access_error(fault));
  }
  // Another requester may reach the same word by a read and a write, so all take this lock.
  auto& locks = side_.shared.locks.atomics;
  os::RobustMutex& mutex = locks[extent.address / 8 % locks.size()];
  if (!mutex.same_kind(own_.locks.alive)) {
    return Outcome::failed(IBV_WC_REM_OP_ERR, {Reason::kBadValue, "a peer's atomic lock"});
  }
  for (os::Backoff backoff; !mutex.try_lock(); backoff.pause()) {
    if (!backoff.spinning()) return Outcome::busy();
  }
  std::unique_lock held(mutex, std::adopt_lock);

  uint64_t before = 0;
  const auto bytes = [](uint64_t& word) { return reinterpret_cast<std::byte*>(&word); };
  int error = 0;
  if (std::byte* place = side_.memory.mapped(extent, 8); place && extent.address % 8 == 0) {
    // Also atomic against the target's own processor, which costs nothing more.
    const std::atomic_ref word(*reinterpret_cast<uint64_t*>(place));
    before = wr.wr.atomic.compare_add;
    if (wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
      before = word.fetch_add(before);
    } else {
      word.compare_exchange_strong(before, wr.wr.atomic.swap);
    }
  } else if (error = side_.memory.read(extent, bytes(before), 8); error == 0) {
    uint64_t after = atomic_result(wr, before);
    if (after != before) error = side_.memory.write(extent, bytes(after), 8);
  }
  held.unlock();
  if (error != 0) return reject(device::access_error(copy_fault(error, extent.address)));

  const std::byte* result = bytes(before);
  order_.buffers.consume(8, [&](std::byte* data, size_t size) {
    memory::copy_in_order(data, std::exchange(result, result + size), size);
    return 0;
  });
  return {};
}

bool Delivery::peek(const queue::ReceiveList& list, queue::Receive& receive) {
  if (list.peek(receive)) [[likely]]
    return true;
  if (!order_.asleep || order_.request.type != IBV_QPT_RC) return false;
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

Delivery::Plan Delivery::plan(const queue::Receive& receive, uint32_t pd, uint32_t cq,
                              uint32_t length) {
  Plan result{.fault = device::check_room(receive, length)};
  for (uint32_t i = 0, left = length; left > 0 && !result.fault; ++i) {
    const uint32_t part = std::min(left, receive.sges[i].length);
    if (part == 0) continue;
    Extent extent{};
    if ((result.fault = resolve(receive.sges[i], pd, part, extent))) break;
    if (left == length) result.first = extent;
    if (i == 0 && part == length && length <= queue::kMaxCarried &&
        memory::may_carry(*extent.entry, cq)) {
      result.carried = true;
    } else if (!memory::may_write(*extent.entry)) {
      own_.wants_wake = 1;
      peer_.notify({Notice::Kind::kDrain, extent.entry->lkey});
      result.held_back = true;
    }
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
  queue::Inbox ring(side_.segment, qp_.load_inbox());
  if (ring.closed()) [[unlikely]]
    return Outcome::busy();
  const queue::ReceiveList list(side_.segment, qp_.receives);
  const uint32_t pd = list.header().pd;
  const uint32_t length = order_.header_length + order_.request.length;
  queue::Receive receive;
  // A receive cannot be given back, so whatever could make us wait comes before taking it.
  for (unsigned tries = 0; tries < list.kMaxTries && peek(list, receive); ++tries) {
    Plan planned = plan(receive, pd, ring.cq(), length);
    if (planned.held_back && !planned.fault) [[unlikely]]
      return Outcome::busy();
    if (!take_receive(peer_, list, receive, order_.qpn)) [[unlikely]]
      continue;
    if (!planned.fault && !planned.carried)
      planned.fault = scatter(receive, pd, planned.first, length);
    return complete(ring, receive, planned.fault ? device::receive_error(planned.fault) : Nak{},
                    planned.carried);
  }
  return Outcome::not_ready(qp_.min_rnr_timer);
}

Outcome Delivery::complete(queue::Inbox& ring, const queue::Receive& receive, const Nak& nak,
                           bool carried) {
  Report report = receive_report(order_.wr, order_.request.source_qpn, order_.qpn, receive,
                                 order_.header_length + order_.request.length);
  report.status = static_cast<uint8_t>(nak.for_receive);
  report.reason = nak.fault.reason;
  report.flags |= static_cast<uint8_t>(order_.flags | (nak.fault ? Report::kSolicited : 0) |
                                       (carried ? Report::kCarried : 0));
  Payload payload{};
  if (carried) order_.buffers.copy_to(payload.data(), report.byte_len);
  // Whoever polls a failed receive finds the QP failed. Its flushes wait for the end of our visit.
  const Outcome outcome = nak.fault ? reject(nak) : Outcome{};
  return complete_receive(peer_, ring, report, payload) ? outcome : receiver_overrun();
}

}  // namespace hv::local
