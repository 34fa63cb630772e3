// ibv_post_send, and the whole of a warm send.
#include "transport/local/fast_path.hpp"

namespace hv::transport {
namespace {

using queue::Cqe;
using shm::QpStatistics;
using shm::Touch;

constexpr bool is_plain_send(ibv_wr_opcode opcode) {
  return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
}

}  // namespace

ibv_send_wr* FastPath::post_run(ibv_send_wr* wr) {
  switch (wr->opcode) {
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM:
      return post_sends(wr);
    case IBV_WR_RDMA_WRITE:
      return post_one_sided<IBV_WR_RDMA_WRITE>(wr);
    case IBV_WR_RDMA_READ:
      return post_one_sided<IBV_WR_RDMA_READ>(wr);
    case IBV_WR_ATOMIC_CMP_AND_SWP:
      return post_one_sided<IBV_WR_ATOMIC_CMP_AND_SWP>(wr);
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
      return post_one_sided<IBV_WR_ATOMIC_FETCH_AND_ADD>(wr);
    default:
      return wr;
  }
}

[[gnu::hot]] ibv_send_wr* FastPath::post(ibv_send_wr* wr) {
  while (is_open() && qp_.sq.takes_simply(*wr)) {
    ibv_send_wr* rest = post_run(wr);
    if (!rest || rest == wr) return rest;
    wr = rest;
  }
  return wr;
}

// A lone WR, from the thread to which the send lock is biased, skips the loops.
[[gnu::flatten, gnu::hot]] int FastPath::post_send(ibv_qp* handle, ibv_send_wr* wr,
                                                   ibv_send_wr** bad_wr) {
  verbs::Qp& qp = verbs::Qp::of(handle);
  if (!qp.sq.own_lock.enter_biased()) [[unlikely]]
    return qp.sq.post(wr, bad_wr);
  auto* self = static_cast<FastPath*>(qp.sq.direct);
  if (!self || !wr || wr->next || !qp.sq.takes_simply(*wr))
    return qp.sq.post_and_unlock(wr, bad_wr);
  if (wr->opcode == IBV_WR_SEND) return self->post_short(wr, bad_wr);
  if (wr->opcode == IBV_WR_RDMA_WRITE) return self->post_lone<IBV_WR_RDMA_WRITE>(wr, bad_wr);
  if (wr->opcode == IBV_WR_RDMA_READ) return self->post_lone<IBV_WR_RDMA_READ>(wr, bad_wr);
  if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
    return self->post_lone<IBV_WR_ATOMIC_FETCH_AND_ADD>(wr, bad_wr);
  return qp.sq.post_and_unlock(wr, bad_wr);
}

// The commonest WR, a send of a few bytes. It makes no call, and its only locked instructions are
// those of the hazard pointer and of the CQ entry's claim.
[[gnu::flatten, gnu::hot, gnu::noinline]] int FastPath::post_short(ibv_send_wr* wr,
                                                                   ibv_send_wr** bad_wr) {
  verbs::Qp& qp = qp_;
  const uint32_t length = wr->sg_list->length;
  os::QueueLock& completions = qp.sq.cq().lock;
  if (length >= short_below_ || !completions.enter_biased())
    return qp.sq.post_and_unlock(wr, bad_wr);

  target_->ring.prepare_claim();
  shm::HazardRecord& hazard = hint_.record();
  uint64_t shown = 0;
  queue::CqRing::Place place;
  if (hazard.acquire(short_hazard_, shown)) [[likely]] {
    if (is_current()) [[likely]]
      place = publish_short(*wr, length);
    if (!place.entry) [[unlikely]]
      hazard.release(shown);
  }
  if (!place.entry) [[unlikely]] {
    completions.leave_biased();
    return qp.sq.post_and_unlock(wr, bad_wr);
  }
  if (hazard.cancelled() || target_->ring.channel() != 0) return finish_short(*wr, place, bad_wr);
  advance_psn(1);
  target_->ring.fetch_ahead(place);
  hazard.release(shown);
  qp.sq.post_done(*wr, IBV_WR_SEND, length, qp.sq.signals(*wr));
  completions.leave_biased();
  qp.rq.prefetch();
  qp.sq.own_lock.leave_biased();
  return 0;
}

// Takes the receive and publishes the CQE of a short send; or gives no entry, and has done nothing.
queue::CqRing::Place FastPath::publish_short(const ibv_send_wr& wr, uint32_t length) {
  CachedQp& target = *target_;
  const ibv_sge& sge = *wr.sg_list;
  uint64_t from = sge.addr;
  if (!(wr.send_flags & IBV_SEND_INLINE)) {
    if (!local_.covers(sge.lkey, from, length)) [[unlikely]]
      return {};
    from = local_.address(from);
  }
  queue::Cursor receive{};
  ibv_sge buffer;
  uint16_t link = 0;
  if (!target.list.peek_first(receive, buffer, link) || length > buffer.length ||
      !receive_.covers(buffer.lkey, buffer.addr, length) || !state_.payloads.has_room())
      [[unlikely]]
    return {};
  const queue::CqRing::Place place = target.ring.try_claim(target.owner.token());
  if (!place.entry) [[unlikely]]
    return {};

  // The target polls this cache line, and would take it back if we paused, so write it in one
  // burst.
  const mr::Dma dma;
  Cqe& cqe = place.entry->cqe;
  cqe = short_cqe_;
  cqe.byte_len = length;
  cqe.wqe = receive.index();
  if (wr.send_flags & IBV_SEND_SOLICITED) cqe.flags |= Cqe::kSolicited;
  mr::copy_short(place.entry->payload.data(), reinterpret_cast<const std::byte*>(from), length);
  target.ring.publish(place);

  target.list.take_alone(receive, link);
  const uint64_t number = target.progress.produced + 1;
  target.progress.produced = number;
  state_.payloads.add(number, receive_.address(buffer.addr), length, place.entry->payload.data());
  return place;
}

// The end of post_short() when that needs calls. The caller has the hazard pointer and both locks.
[[gnu::noinline]] int FastPath::finish_short(const ibv_send_wr& wr, queue::CqRing::Place place,
                                             ibv_send_wr** bad_wr) {
  bool missed = false;
  {
    shm::Hazard hazard(hint_.record(), std::adopt_lock);
    missed = was_missed(hazard, true);
    if (!missed) {
      advance_psn(1);
      qp_.sq.post_done(wr, IBV_WR_SEND, wr.sg_list->length, qp_.sq.signals(wr));
    }
    qp_.sq.cq().lock.leave_biased();
    if (target_->ring.channel() != 0)
      target_->owner.wake(target_->ring, place, wr.send_flags & IBV_SEND_SOLICITED);
    target_->ring.fetch_ahead(place);
  }
  return qp_.sq.post_and_unlock(missed ? const_cast<ibv_send_wr*>(&wr) : nullptr, bad_wr);
}

[[gnu::flatten, gnu::hot, gnu::noinline]] ibv_send_wr* FastPath::post_sends(ibv_send_wr* wr) {
  shm::Hazard hazard(hint_, qpn_, receive_.key);
  if ((!is_current() && !refresh(hazard)) || !(opcodes_ & 1U << IBV_WR_SEND)) [[unlikely]]
    return wr;
  for (unsigned run = 1; send(*wr, hazard); ++run) {
    wr = wr->next;
    if (!wr || !is_open() || run == kLongestRun || !is_plain_send(wr->opcode) ||
        !qp_.sq.takes_simply(*wr))
      break;
  }
  return wr;
}

bool FastPath::send(const ibv_send_wr& wr, shm::Hazard& hazard) {
  const CachedQp& target = *target_;
  const uint32_t length = wr.sg_list->length;
  target.ring.prepare_claim();
  const std::byte* from = local_bytes(wr, false);
  queue::Cursor receive{};
  ibv_sge buffer;
  uint16_t link = 0;
  if (!from || !target.list.peek_first(receive, buffer, link) || length > buffer.length)
      [[unlikely]]
    return false;
  if (!receive_.covers(buffer.lkey, buffer.addr, length) &&
      !learn(receive_, IBV_WR_SEND, {buffer.addr, length, buffer.lkey}, hazard)) [[unlikely]]
    return false;

  const mr::Dma dma;
  if (length <= queue::kMaxInlinePayload && receive_.takes_payloads) [[likely]] {
    return state_.payloads.make_room() && target.take(target.list, receive) &&
           complete_send(wr, receive, buffer, Cqe::kInline, nullptr, hazard,
                         [&](std::byte* payload) { mr::copy_short(payload, from, length); });
  }

  if (receive_.mapped) {
    const uint64_t address = receive_.address(buffer.addr);
    if (length > kMaxMessage || state_.payloads.overlaps({address, address + length}) ||
        !hazard.begin(Touch::kDirect))
      return false;
    const bool taken = target.take(target.list, receive);
    if (taken) mr::copy_in_order(receive_.ours(buffer.addr), from, length);
    hazard.end();
    return taken && complete_send(wr, receive, buffer, 0, nullptr, hazard, [](std::byte*) {});
  }

  if (!receive_.takes_payloads || length > shm::RequestRing::kLongestRequest ||
      !state_.payloads.make_room())
    return false;
  const std::optional<shm::Cell> cell = peer_->side().cells->take(length);
  if (!cell) return false;
  std::byte* bytes = target.owner.segment().at<std::byte>(cell->bytes);
  std::memmove(bytes, from, length);  // GCC would make a slow `rep movsq` of a memcpy.
  if (!target.take(target.list, receive)) return cell->release(target.owner.segment()), false;
  if (complete_send(wr, receive, buffer, Cqe::kInCell, bytes, hazard, [&](std::byte* payload) {
        std::memcpy(payload + queue::CqRingEntry::kCellAt, &*cell, sizeof *cell);
      })) [[likely]]
    return true;
  if (state_.receive_of() != 0) cell->release(target.owner.segment());  // No CQE names it.
  return false;
}

// Writes both CQEs of a send whose receive has been taken. `fill` writes the ring entry's payload.
template <class Fill>
bool FastPath::complete_send(const ibv_send_wr& wr, queue::Cursor receive, const ibv_sge& buffer,
                             uint8_t flag, const std::byte* cell, shm::Hazard& hazard, Fill fill) {
  CachedQp& target = *target_;
  const uint32_t length = wr.sg_list->length;
  Cqe cqe = target.cqe_for(RecvInfo::of(wr, qp_.number(), length), receive);
  cqe.flags |= flag;
  // Programs expect a send's completion before that of the reply.
  const bool signaled = qp_.sq.signals(wr);
  std::unique_lock completions(qp_.sq.cq().lock, std::defer_lock);
  if (signaled) completions.lock();
  const queue::CqRing::Place place = target.ring.push(target.owner.token(), cqe, fill);
  if (!place.entry) [[unlikely]]
    return hand_over(receive), false;
  target.progress.produced.add();
  if (flag != 0) {
    state_.payloads.add(target.progress.produced, receive_.address(buffer.addr), length,
                        cell ? cell : place.entry->payload.data());
  }
  if (hazard.cancelled() && was_missed(hazard, flag != 0)) [[unlikely]]
    return false;
  advance_psn(packets_of(length, mtu_));
  qp_.sq.post_done(wr, wr.opcode, length, signaled);
  if (signaled) completions.unlock();
  qp_.statistics().note(flag != 0 ? QpStatistics::kRing : QpStatistics::kMapped);
  if (target.ring.channel() != 0)
    target.owner.wake(target.ring, place, cqe.flags & Cqe::kSolicited);
  target.ring.fetch_ahead(place);
  return true;
}

// Leaves a receive that has been taken to the responder, which will report the CQ's overrun.
[[gnu::noinline]] void FastPath::hand_over(queue::Cursor receive) {
  const os::InLibrary in_library;
  state_.hold_receive(*target_, receive);
  close();
}

// After a CQE was published under a cancelled hazard pointer: true if the target has gone on
// without that CQE.
[[gnu::noinline]] bool FastPath::was_missed(shm::Hazard& hazard, bool has_payload) {
  // An owner advances its epoch before it cancels. If the epoch stands, the cancellation was
  // another peer's, for an earlier use of this hazard record.
  if (!hazard.take_cancellation() || is_current()) return false;
  const os::InLibrary in_library;
  const ibv_sge buffer{receive_.iova, 0, has_payload ? receive_.key : 0};
  state_.payloads.lose_track(target_->progress.produced);  // The payload's MR may have gone.
  close();
  return target_->has_missed_cqe(buffer);
}

}  // namespace hv::transport
