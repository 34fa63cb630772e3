#include "transport/local/fast_path.hpp"

namespace hv::transport {
namespace {

using device::QpStatistics;
using queue::Cqe;
using shm::Touch;

// Requests of a list share a hazard pointer, up to so many. A grace period waits for them all.
constexpr unsigned kLongestRun = shm::kMaxPieces;

constexpr bool is_plain_send(ibv_wr_opcode opcode) {
  return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
}

}  // namespace

void FastPath::open(Peer& peer) {
  if (std::exchange(qp_.direct, this) == this) return;
  peer_ = &peer;
  shared_ = &peer.side().shared;
  qpn_ = qp_.attributes().dest_qp_num;
  epochs_ = kNoEpoch;
  short_below_ = 0;
}

[[gnu::hot]] ibv_send_wr* FastPath::post(ibv_send_wr* wr) {
  while (is_open() && qp_.takes_simply(*wr)) {
    ibv_send_wr* rest = is_plain_send(wr->opcode) ? post_sends(wr) : post_one_sided(wr);
    if (!rest || rest == wr) return rest;
    wr = rest;
  }
  return wr;
}

bool FastPath::is_current() const {
  return epochs_ == own_.load_epoch() + shared_->load_epoch() && shared_->alive.held();
}

// The commonest request, with no call and no locked instruction but those of the hazard pointer and
// the claim: a lone send of a few bytes, by the one thread that uses the QP.
[[gnu::flatten, gnu::hot]] int FastPath::post_send(ibv_qp* handle, ibv_send_wr* wr,
                                                   ibv_send_wr** bad_wr) {
  device::Qp& qp = device::Qp::of(handle);
  if (!qp.own_send_lock.enter_biased()) [[unlikely]]
    return qp.post_send(wr, bad_wr);
  auto* self = static_cast<FastPath*>(qp.direct);
  if (!self || !wr || wr->next || wr->opcode != IBV_WR_SEND || !qp.takes_simply(*wr))
    return qp.post_and_unlock(wr, bad_wr);
  const uint32_t length = wr->sg_list->length;
  os::QueueLock& completions = qp.send_cq().lock;
  if (length >= self->short_below_ || !completions.enter_biased())
    return qp.post_and_unlock(wr, bad_wr);

  shm::HazardRecord& hazard = self->hint_.record();
  uint64_t shown = 0;
  queue::CqRing::Place place;
  if (hazard.acquire(self->short_hazard_, shown)) [[likely]] {
    if (self->is_current()) [[likely]]
      place = self->publish_short(*wr, length);
    if (!place.slot) [[unlikely]]
      hazard.release(shown);
  }
  if (!place.slot) [[unlikely]] {
    completions.leave_biased();
    return qp.post_and_unlock(wr, bad_wr);
  }
  if (hazard.cancelled() || self->target_->ring.channel() != 0)
    return self->finish_short(*wr, place, bad_wr);
  self->advance_psn(1);
  self->target_->ring.fetch_ahead(place);
  hazard.release(shown);
  qp.post_done(*wr, IBV_WR_SEND, length, qp.signals(*wr));
  completions.leave_biased();
  qp.prepare_receive();
  qp.own_send_lock.leave_biased();
  return 0;
}

// Takes the receive and publishes the CQE of such a send; or gives no slot, and has done nothing.
queue::CqRing::Place FastPath::publish_short(const ibv_send_wr& wr, uint32_t length) {
  Target& target = *target_;
  const ibv_sge& sge = *wr.sg_list;
  uint64_t from = sge.addr;
  if (!(wr.send_flags & IBV_SEND_INLINE)) {
    if (!local_.covers(sge.lkey, from, length)) [[unlikely]]
      return {};
    from = local_.address(from);
  }
  queue::Cursor receive{};
  ibv_sge buffer;
  if (!target.list.peek_first(receive, buffer) || length > buffer.length ||
      !receive_.covers(buffer.lkey, buffer.addr, length) || !state_.payloads.has_room())
      [[unlikely]]
    return {};
  const queue::CqRing::Place place = target.ring.try_claim(target.owner.token());
  if (!place.slot) [[unlikely]]
    return {};

  const mr::Dma dma;
  target.list.take_alone(receive);
  Cqe& cqe = place.slot->cqe;
  cqe = short_cqe_;
  cqe.byte_len = length;
  cqe.wqe = receive.index();
  if (wr.send_flags & IBV_SEND_SOLICITED) cqe.flags |= Cqe::kSolicited;
  mr::copy_short(place.slot->payload.data(), reinterpret_cast<const std::byte*>(from), length);
  target.ring.publish(place);
  const uint64_t number = target.progress.produced + 1;
  target.progress.produced = number;
  state_.payloads.add(number, receive_.address(buffer.addr), length, place.slot->payload.data());
  return place;
}

// The end of post_send(), where that takes calls. It has the hazard pointer and both locks.
[[gnu::noinline]] int FastPath::finish_short(const ibv_send_wr& wr, queue::CqRing::Place place,
                                             ibv_send_wr** bad_wr) {
  bool missed = false;
  {
    shm::Hazard hazard(hint_.record(), std::adopt_lock);
    missed = was_missed(hazard, true);
    if (!missed) {
      advance_psn(1);
      qp_.post_done(wr, IBV_WR_SEND, wr.sg_list->length, qp_.signals(wr));
    }
    qp_.send_cq().lock.leave_biased();
    if (target_->ring.channel() != 0)
      target_->owner.wake(target_->ring, place, wr.send_flags & IBV_SEND_SOLICITED);
    target_->ring.fetch_ahead(place);
  }
  return qp_.post_and_unlock(missed ? const_cast<ibv_send_wr*>(&wr) : nullptr, bad_wr);
}

void FastPath::post_done(const ibv_send_wr& wr, uint32_t length) {
  advance_psn(device::packets_of(length, mtu_));
  if (!qp_.signals(wr)) return qp_.post_done(wr, wr.opcode, length, false);
  const std::lock_guard held(qp_.send_cq().lock);
  qp_.post_done(wr, wr.opcode, length, true);
}

// Null unless a plain access to the request's one SGE is right.
std::byte* FastPath::local_bytes(const ibv_send_wr& wr, bool fetches) {
  const ibv_sge& sge = *wr.sg_list;
  if (!fetches && (wr.send_flags & IBV_SEND_INLINE)) return reinterpret_cast<std::byte*>(sge.addr);
  const bool known = local_.covers(sge.lkey, sge.addr, sge.length) &&
                     (!fetches || (local_.access & IBV_ACCESS_LOCAL_WRITE));
  return known || learn_local(sge, fetches) ? local_.data(sge.addr) : nullptr;
}

void FastPath::advance_psn(uint32_t packets) {
  uint32_t& psn = qp_.attributes().sq_psn;
  target_->progress.expected_psn = psn = (psn + packets) & device::kPsnMask;
}

[[gnu::flatten, gnu::hot, gnu::noinline]] ibv_send_wr* FastPath::post_sends(ibv_send_wr* wr) {
  shm::Hazard hazard(hint_, qpn_, receive_.key);
  if ((!is_current() && !refresh(hazard)) || !(opcodes_ & 1U << IBV_WR_SEND)) [[unlikely]]
    return wr;
  for (unsigned run = 1; send(*wr, hazard); ++run) {
    wr = wr->next;
    if (!wr || !is_open() || run == kLongestRun || !is_plain_send(wr->opcode) ||
        !qp_.takes_simply(*wr))
      break;
  }
  return wr;
}

bool FastPath::send(const ibv_send_wr& wr, shm::Hazard& hazard) {
  const Target& target = *target_;
  const uint32_t length = wr.sg_list->length;
  const std::byte* from = local_bytes(wr, false);
  queue::Cursor receive{};
  ibv_sge buffer;
  if (!from || !target.list.peek_first(receive, buffer) || length > buffer.length) [[unlikely]]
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
    if (length > device::kMaxMessage || state_.payloads.overlaps({address, address + length}) ||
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
  std::memcpy(bytes, from, length);
  if (!target.take(target.list, receive)) return cell->release(target.owner.segment()), false;
  if (complete_send(wr, receive, buffer, Cqe::kInCell, bytes, hazard, [&](std::byte* payload) {
        std::memcpy(payload + queue::Slot::kCellAt, &*cell, sizeof *cell);
      })) [[likely]]
    return true;
  if (state_.receive_of() != 0) cell->release(target.owner.segment());  // No CQE names it.
  return false;
}

// Both CQEs of a send whose receive has been taken. `fill` writes the slot's payload.
template <class Fill>
bool FastPath::complete_send(const ibv_send_wr& wr, queue::Cursor receive, const ibv_sge& buffer,
                             uint8_t flag, const std::byte* cell, shm::Hazard& hazard, Fill fill) {
  Target& target = *target_;
  const uint32_t length = wr.sg_list->length;
  Cqe cqe = target.cqe_for(Message::of(wr, qp_.number(), length), receive);
  cqe.flags |= flag;
  // Programs expect a send's completion before that of the reply.
  const bool signaled = qp_.signals(wr);
  std::unique_lock completions(qp_.send_cq().lock, std::defer_lock);
  if (signaled) completions.lock();
  const queue::CqRing::Place place = target.ring.push(target.owner.token(), cqe, fill);
  if (!place.slot) [[unlikely]]
    return hand_over(receive), false;
  target.progress.produced.add();
  if (flag != 0) {
    state_.payloads.add(target.progress.produced, receive_.address(buffer.addr), length,
                        cell ? cell : place.slot->payload.data());
  }
  if (hazard.cancelled() && was_missed(hazard, flag != 0)) [[unlikely]]
    return false;
  advance_psn(device::packets_of(length, mtu_));
  qp_.post_done(wr, wr.opcode, length, signaled);
  if (signaled) completions.unlock();
  qp_.statistics().note(flag != 0 ? QpStatistics::kRing : QpStatistics::kMapped);
  if (target.ring.channel() != 0)
    target.owner.wake(target.ring, place, cqe.flags & Cqe::kSolicited);
  target.ring.fetch_ahead(place);
  return true;
}

// The local bytes of a request that is like the first of its run, and needs only the cached rkey.
std::byte* FastPath::check_one_sided(const ibv_send_wr& wr, ibv_wr_opcode opcode, uint32_t ahead) {
  if (wr.opcode != opcode || !qp_.takes_simply(wr, ahead)) return nullptr;
  const uint64_t iova = device::remote_address_of(wr);
  const uint32_t length = wr.sg_list->length;
  const uint64_t address = remote_.address(iova);
  if (length - 1 >= device::kMaxMessage || !remote_.covers(device::rkey_of(wr), iova, length) ||
      (device::is_atomic(opcode) && (length != 8 || (iova | address) % 8 != 0)) ||
      state_.payloads.overlaps({address, address + length})) [[unlikely]]
    return nullptr;
  return local_bytes(wr, opcode != IBV_WR_RDMA_WRITE);
}

Access FastPath::access_for(const ibv_send_wr& wr) const {
  return {wr.opcode,      remote_.key,    target_->record.pd,       target_->tag,
          remote_.offset, remote_.region, wr.wr.atomic.compare_add, wr.wr.atomic.swap};
}

[[gnu::flatten, gnu::hot, gnu::noinline]] ibv_send_wr* FastPath::post_one_sided(ibv_send_wr* wr) {
  const ibv_wr_opcode opcode = wr->opcode;
  if (opcode != IBV_WR_RDMA_WRITE && !device::is_fetch(opcode)) return wr;
  const ibv_sge bytes{device::remote_address_of(*wr), wr->sg_list->length, device::rkey_of(*wr)};
  shm::Hazard hazard(hint_, qpn_, bytes.lkey, remote_.mapped ? Touch::kDirect : Touch::kNothing);
  if ((!is_current() && !refresh(hazard)) || !(opcodes_ >> opcode & 1)) [[unlikely]]
    return wr;
  const bool known = remote_.covers(bytes.lkey, bytes.addr, bytes.length) &&
                     (remote_.access & device::access_needed(opcode)) &&
                     (!remote_.fragile ||
                      (remote_.thread == __builtin_thread_pointer() && remote_.fragile->intact()));
  if (!known && !learn(remote_, opcode, bytes, hazard)) [[unlikely]]
    return wr;
  if (!remote_.mapped) return post_unmapped(wr, hazard);

  qp_.statistics().note(QpStatistics::kMapped);
  for (unsigned run = 0; wr && run < kLongestRun; ++run, wr = wr->next) {
    std::byte* local = check_one_sided(*wr, opcode, 0);
    if (!local) [[unlikely]]
      break;
    const Piece piece{device::remote_address_of(*wr), local, wr->sg_list->length};
    access_for(*wr).apply(remote_.ours(piece.iova), piece);
    if (remote_.fragile && !remote_.fragile->intact()) [[unlikely]]
      break;
    post_done(*wr, piece.length);
  }
  return wr;
}

// A run of small requests is one turn of the request ring, or one system call.
[[gnu::flatten, gnu::noinline]] ibv_send_wr* FastPath::post_unmapped(ibv_send_wr* wr,
                                                                     shm::Hazard& hazard) {
  // Either is one batch of the ring, so if that has to wait, the responder finds none of it
  // collected.
  constexpr uint32_t kSmall = 2048;
  constexpr uint32_t kLongest = 16 * shm::RequestRing::kLongestRequest;
  Pieces pieces;
  uint32_t count = 0;
  for (const ibv_send_wr* one = wr; one && !pieces.full(); one = one->next) {
    std::byte* local = check_one_sided(*one, wr->opcode, count);
    if (!local || one->sg_list->length > (count == 0 ? kLongest : kSmall)) break;
    pieces.add({device::remote_address_of(*one), local, one->sg_list->length});
    ++count;
    if (one->sg_list->length > kSmall || device::is_atomic(one->opcode)) break;
  }
  if (count == 0) return wr;
  if (target_->owner.transfer(access_for(*wr), pieces, hazard, qp_.statistics()) == EINPROGRESS)
      [[unlikely]] {
    state_.hold_ring(*peer_);
    close();
  }
  for (count = pieces.finished(); count > 0; --count, wr = wr->next) {
    post_done(*wr, wr->sg_list->length);
  }
  return wr;
}

// Asks the responder's rules anew.
[[gnu::noinline]] bool FastPath::refresh(shm::Hazard& hazard) {
  const uint64_t epochs = own_.load_epoch() + shared_->load_epoch();
  epochs_ = kNoEpoch;
  local_ = {};
  receive_ = remote_ = {};
  short_below_ = 0;
  const QpView seen(Owner(qp_.device(), *peer_), qpn_);
  const ibv_qp_attr& attr = qp_.attributes();
  device::Request request{.type = qp_.type(),
                          .source_qpn = qp_.number(),
                          .psn = attr.sq_psn,
                          .mtu = mtu_ = device::packet_mtu(qp_.type(), attr)};
  if (hazard.take_cancellation() || !peer_->alive() || qp_.state() != IBV_QPS_RTS ||
      qp_.has_waiting_sends() || device::ignores(seen.record, seen.word.state(), request) ||
      seen.record.mtu != mtu_ || (seen.word.state() == IBV_QPS_RTR && !seen.progress.established) ||
      seen.being_resized())
    return false;
  target_.emplace(seen);
  state_.payloads.follow(seen);
  opcodes_ = 0;
  for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                     IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
    request.opcode = opcode;
    if (!device::finds_invalid(seen.record, request)) opcodes_ |= 1U << opcode;
  }
  opcodes_ &=
      static_cast<uint32_t>(qp_.opcodes()) & ~(target_->ring.stamped() ? 1U << IBV_WR_SEND : 0);
  epochs_ = epochs;
  return true;
}

[[gnu::noinline]] bool FastPath::learn_local(const ibv_sge& sge, bool fetches) {
  const mr::Use use{false, qp_.pd_number(),
                    mr::KeyEntry::kLive | (fetches ? IBV_ACCESS_LOCAL_WRITE : 0)};
  mr::Extent extent{};
  if (own_.keys.resolve(sge.lkey, use, sge.addr, sge.length, extent) ||
      extent.region->has_cautions())
    return false;
  local_ = mr::Translation::of(own_.keys, sge.lkey);
  return true;
}

// For an rkey that turns out to be mapped, it leaves the hazard pointer showing Touch::kDirect.
[[gnu::noinline]] bool FastPath::learn(Remote& remote, ibv_wr_opcode opcode, ibv_sge bytes,
                                       shm::Hazard& hazard) {
  const os::InLibrary in_library;
  const Target& target = *target_;
  const bool sends = opcode == IBV_WR_SEND;
  remote = {};
  if (sends) short_below_ = 0;
  hazard.end();
  hazard.use(bytes.lkey);
  const uint32_t pd = sends ? target.list.header().pd : target.record.pd;
  mr::Extent extent{};
  if (shared_->keys.resolve(bytes.lkey, device::use_for(opcode, pd, qpn_), bytes.addr, bytes.length,
                            extent))
    return false;
  Remote found{mr::Translation::of(shared_->keys, bytes.lkey), extent.region};
  if (!found.covers(bytes.lkey, bytes.addr, bytes.length)) return false;
  const uint64_t first = found.address(found.iova);
  const bool plain = !extent.region->has_cautions();
  found.takes_payloads =
      sends && extent.region->accepts_payload({first, first + found.length}, target.ring.cq());
  if (target.owner.is_this_process()) {
    found.mapped = plain;
    found.mapping = found.offset;
  } else if (extent.region->export_id != 0) {
    if (!hazard.begin(Touch::kDirect)) return false;
    const mr::Import* import = target.owner.import_of(*extent.region, opcode != IBV_WR_RDMA_READ);
    const std::byte* ours = import ? import->find(first, found.length) : nullptr;
    // A send could not give its receive back after a fault.
    if (ours && !(sends && import->may_fault)) {
      found.mapped = true;
      found.mapping = reinterpret_cast<uintptr_t>(ours) - found.iova;
      found.fragile = import->may_fault ? import : nullptr;
      found.thread = __builtin_thread_pointer();
      if (!import->writable) found.access &= IBV_ACCESS_REMOTE_READ;
    }
    if (sends || !found.mapped) hazard.end();
  }
  if (!found.mapped && !plain) return false;
  remote = found;
  if (found.takes_payloads && target.list.header().exclusive) {
    short_cqe_ = target.cqe_for({IBV_WR_SEND, qp_.number(), 0, 0, Cqe::kInline}, {});
    short_hazard_ = shm::Hazard::word_for(qpn_, found.key);
    short_below_ = queue::kMaxInlinePayload + 1;
  }
  return true;
}

// Leaves a receive that has been taken to the responder.
[[gnu::noinline]] void FastPath::hand_over(queue::Cursor receive) {
  const os::InLibrary in_library;
  state_.hold_receive(*target_, receive);
  close();
}

// After a CQE was published under a hazard pointer that its owner has cancelled.
[[gnu::noinline]] bool FastPath::was_missed(shm::Hazard& hazard, bool has_payload) {
  if (!hazard.take_cancellation()) return false;
  const os::InLibrary in_library;
  const ibv_sge buffer{receive_.iova, 0, has_payload ? receive_.key : 0};
  state_.payloads.lose_track(target_->progress.produced);  // Its MR may have gone.
  close();
  return target_->has_missed_cqe(buffer);
}

}  // namespace hv::transport
