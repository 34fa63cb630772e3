// Reads, writes, atomics and messages.
#include <endian.h>

#include "rpma/link.hpp"

namespace hostverbs::internal {
namespace {

constexpr uint64_t kWord = sizeof(uint64_t);

void check_remote(const RemoteSpan& remote, Usage needed, uint64_t length) {
  detail::check_range(0, length, remote.size);
  // An empty operation needs no region.
  if (!has(remote.usage, needed) && remote.size != 0) {
    fail(Errc::kInvalid, "the remote region lacks this usage");
  }
}

void check_word(const RemoteSpan& remote, Usage needed) {
  check_remote(remote, needed, kWord);
  if (remote.address % kWord != 0) fail(Errc::kInvalid, "an atomic needs an 8-byte boundary");
}

// Zeroing the whole of a request would cost as much as the rest of the library's work on it.
struct SendWr : ibv_send_wr {
  SendWr(ibv_wr_opcode code, const SgeList& sges, uint32_t immediate = 0) {
    opcode = code;
    send_flags = 0;
    imm_data = htobe32(immediate);
    sg_list = sges.entries;
    num_sge = sges.count;
  }

  SendWr& at(const RemoteSpan& remote) {
    wr.rdma = {remote.address, remote.key};
    return *this;
  }
};

}  // namespace

[[gnu::noinline]] Link::Room Link::make_room() {
  const bool unpolled = !cq_->reclaim();
  if (slots_->request_has_ended()) {
    // Fail the QP, as a failed FLUSH verb would, so that no later WR can publish data that is not
    // durable.
    ibv_qp_attr failed{.qp_state = IBV_QPS_ERR};
    if (cq_->request_failed()) check(ibv_modify_qp(qp_, &failed, IBV_QP_STATE), "ibv_modify_qp");
    slots_->reopen();
  }
  return slots_->has_room() ? Room::kFree : unpolled ? Room::kAfterPoll : Room::kLater;
}

bool Link::wait_for_room(Timeout timeout) {
  Room room = Room::kLater;
  const auto settled = [&] {
    const BiasedLock::Guard held(post_lock_);
    room = make_room();
    return room != Room::kLater;
  };
  if (!settled()) cq_->channel()->wait(timeout, settled);
  return room == Room::kFree;
}

void Link::require_messages() const {
  if (flush_requests_ != FlushRequests::kNone) {
    fail(Errc::kInvalid, "this connection's receive queues carry flush requests");
  }
}

Posted Link::transfer(Operation operation, ibv_wr_opcode opcode, const RemoteSpan& remote,
                      Pieces local, uint32_t immediate, Options options) {
  const bool read = operation == Operation::kRead;
  const Usage needed = read ? Usage::kReadDestination : Usage::kWriteSource;
  return with_sges(local, needed, max_pieces_, [&](const SgeList& sges) {
    check_remote(remote, read ? Usage::kReadSource : Usage::kWriteDestination, sges.length);
    return post_send(slot_for(operation, options), SendWr(opcode, sges, immediate).at(remote));
  });
}

Posted Link::send(ibv_wr_opcode opcode, Pieces from, uint32_t immediate, Options options) {
  require_messages();
  return with_sges(from, Usage::kSend, max_pieces_, [&](const SgeList& sges) {
    SendWr request(opcode, sges, immediate);
    return post_send(slot_for(Operation::kSend, options), request);
  });
}

// An aligned 8-byte write lands whole. The fence holds it behind earlier reads, and so flushes.
Posted Link::fenced_write(const RemoteSpan& to, const LocalSpan& from, unsigned flags,
                          Options options) {
  ibv_sge sge = sge_of(from, Usage::kWriteSource);
  SendWr request(IBV_WR_RDMA_WRITE, {&sge, 1, kWord});
  request.send_flags = IBV_SEND_FENCE | flags;
  return post_send(slot_for(Operation::kAtomicWrite, options), request.at(to));
}

Posted Link::atomic(Operation operation, const RemoteSpan& at, uint64_t operand, uint64_t swap,
                    const LocalSpan& old, Options options) {
  if (domain_->attributes.orig_attr.atomic_cap == IBV_ATOMIC_NONE) {
    fail(Errc::kUnsupported, "the device has no atomics");
  }
  check_word(at, Usage::kAtomic);
  ibv_sge sge = sge_of(old.subspan(0, kWord), Usage::kReadDestination);
  const bool add = operation == Operation::kFetchAdd;
  SendWr request(add ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP, {&sge, 1, kWord});
  request.wr.atomic = {at.address, operand, swap, at.key};
  return post_send(slot_for(operation, options), request);
}

}  // namespace hostverbs::internal

namespace hostverbs::rpma {

using namespace internal;

[[gnu::flatten]] Posted Connection::read(Pieces into, const RemoteSpan& from, Options options) {
  return state().transfer(Operation::kRead, IBV_WR_RDMA_READ, from, into, 0, options);
}

[[gnu::flatten]] Posted Connection::write(const RemoteSpan& to, Pieces from, Options options) {
  return state().transfer(Operation::kWrite, IBV_WR_RDMA_WRITE, to, from, 0, options);
}

Posted Connection::write_with_immediate(const RemoteSpan& to, Pieces from, uint32_t immediate,
                                        Options options) {
  state().require_messages();
  return state().transfer(Operation::kWrite, IBV_WR_RDMA_WRITE_WITH_IMM, to, from, immediate,
                          options);
}

[[gnu::flatten]] Posted Connection::send(Pieces from, Options options) {
  return state().send(IBV_WR_SEND, from, 0, options);
}

Posted Connection::send_with_immediate(Pieces from, uint32_t immediate, Options options) {
  return state().send(IBV_WR_SEND_WITH_IMM, from, immediate, options);
}

Posted Connection::receive(Pieces into, uint64_t context) {
  const Link& link = state();
  link.require_messages();
  if (link.srq_) fail(Errc::kInvalid, "this connection receives through a shared queue");
  return post_receive<ibv_post_recv>(link.qp_, into, link.max_pieces_, context);
}

Posted Connection::atomic_write(const RemoteSpan& to, uint64_t value, Options options) {
  Link& link = state();
  check_word(to, Usage::kWriteDestination);
  if (has(link.native_verbs_, kNativeAtomicWrite) && has(to.usage, kNativeAtomicWrite)) {
    return link.post_native(
        slot_for(Operation::kAtomicWrite, options), IBV_SEND_FENCE,
        [&](ibv_qp_ex* qp) { ibv_wr_atomic_write(qp, to.key, to.address, &value); });
  }
  const LocalSpan from{reinterpret_cast<uintptr_t>(&value), kWord, 0, Usage::kWriteSource};
  return link.fenced_write(to, from, IBV_SEND_INLINE, options);
}

Posted Connection::atomic_write(const RemoteSpan& to, const LocalSpan& from, Options options) {
  check_word(to, Usage::kWriteDestination);
  return state().fenced_write(to, from.subspan(0, kWord), 0, options);
}

Posted Connection::fetch_add(const RemoteSpan& at, uint64_t addend, const LocalSpan& old,
                             Options options) {
  return state().atomic(Operation::kFetchAdd, at, addend, 0, old, options);
}

Posted Connection::compare_swap(const RemoteSpan& at, uint64_t expected, uint64_t desired,
                                const LocalSpan& old, Options options) {
  return state().atomic(Operation::kCompareSwap, at, expected, desired, old, options);
}

bool Connection::wait_for_room(Timeout timeout) { return state().wait_for_room(timeout); }

}  // namespace hostverbs::rpma
