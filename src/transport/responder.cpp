#include "transport/responder.hpp"

#include "verbs/mw.hpp"

namespace hv::transport {

using queue::Cqe;
using verbs::WakeUp;

namespace {

// A receive that was taken for a message which will never end.
struct AbandonedReceive {
  // `owner` is null for this process. False while the receive's CQ is being resized.
  bool flush(verbs::Driver& driver, Peer* owner, shm::HazardHint& hint) const {
    const shm::Hazard hazard(hint, qpn, 0);
    const QpView resources(owner ? Owner(driver, *owner) : Owner(driver), qpn);
    if (!resources.can_receive() || resources.word.generation() != generation) return true;
    if (resources.cq().closed()) return owner && owner->closed();
    Cqe cqe = resources.cqe_for({IBV_WR_SEND, xrc_qpn, 0, 0, xrc_qpn != 0 ? Cqe::kXrc : uint8_t{0}},
                                receive);
    cqe.status = IBV_WC_WR_FLUSH_ERR;
    resources.cq().push(resources.owner.token(), cqe, [now = os::ticks()](std::byte* payload) {
      std::memcpy(payload, &now, sizeof now);
    });
    resources.owner.notify({WakeUp::Kind::kCq, resources.cq().cq()});
    return true;
  }

  queue::Cursor receive;
  uint32_t qpn;
  uint32_t generation;
  uint32_t xrc_qpn;
};

}  // namespace

void ResponderState::hold_receive(const QpView& resources, queue::Cursor receive) {
  receive_ = receive;
  receive_of_ = resources.qpn;
  receive_generation_ = resources.word.generation();
  if (Peer* owner = resources.owner.peer(); owner != receive_owner_.get())
    receive_owner_ = owner ? owner->shared_from_this() : nullptr;
}

Outcome ResponderState::collect(verbs::Driver& driver, Buffers buffers, uint64_t length) {
  buffers.skip(moved_);
  Outcome outcome;
  const uint64_t before = moved_;
  const int error =
      ring_of_->side().ring->collect(length - moved_, [&](const std::byte* result, uint32_t size) {
        if (result && outcome.done()) outcome = buffers.write(driver.regions.memory, result, size);
        moved_ += size;
      });
  // Later WRs of a list may be in the ring too, so keep it while it gives EINPROGRESS. The error
  // itself is dropped: a request that failed in the ring fails again, with its cause, when it is
  // retried.
  if (error != EINPROGRESS) ring_of_.reset();
  return error == EINPROGRESS && moved_ == before ? Outcome::busy() : outcome;
}

void ResponderState::conclude(const Outcome& outcome) {
  if (outcome.kind == Outcome::Kind::kBusy) return;
  moved_ = 0;
  flush_asked = false;
  if (!outcome.done()) release_ring();
}

void ResponderState::release_ring() {
  if (ring_of_) std::exchange(ring_of_, nullptr)->side().ring->abandon();
}

void ResponderState::flush_receive(verbs::Driver& driver, shm::HazardHint& hint, uint32_t xrc_qpn) {
  if (receive_of_ == 0) return;
  const AbandonedReceive abandoned{receive_, std::exchange(receive_of_, 0), receive_generation_,
                                   xrc_qpn};
  if (abandoned.flush(driver, receive_owner_.get(), hint)) return;
  // The CQ is being resized. Do not wait: the resize may need a lock that the caller holds, or its
  // process may be stopped.
  try {
    driver.waiters.defer(
        [&driver, abandoned, is_ours = !receive_owner_, owner = std::weak_ptr(receive_owner_)] {
          const std::shared_ptr<Peer> peer = owner.lock();
          shm::HazardHint fresh(driver.shared.hazards, true);
          return (!is_ours && !peer) || abandoned.flush(driver, peer.get(), fresh);
        });
  } catch (const std::bad_alloc&) {
    // The owner takes the receive back when this process ends.
  }
}

Outcome Responder::arrive(const Request& request) {
  // After a cancellation the owner may have reset the QP without waiting, so the views may be
  // stale.
  if (!resources_.owner.is_this_process() && hazard_.take_cancellation()) [[unlikely]]
    return cancelled_ = true, Outcome::busy();
  const ibv_qp_state state = target_.word.state();
  if (const Fault fault = ignores(target_.record, state, request)) [[unlikely]]
    return Outcome::unanswered(fault);
  if (state == IBV_QPS_RTR && request.type != IBV_QPT_UD && !target_.progress.established)
      [[unlikely]] {
    target_.progress.established = 1;
    target_.owner.notify({WakeUp::Kind::kQp, target_.qpn});
  }
  if (logs_payloads()) state_.payloads.follow(target_);
  if (state_.receive_of_ == resources_.qpn &&
      state_.receive_generation_ != resources_.word.generation()) {
    state_.receive_of_ = 0;
    // The reset has discarded the receive, and the bytes in it.
    state_.conclude(Outcome::unanswered({}));
  }
  return {};
}

Outcome Responder::admit(const Request& request) {
  const Fault fault = finds_invalid(target_.record, request);
  return fault ? reject(invalid_request(fault)) : Outcome{};
}

Outcome Responder::admit_srq(uint32_t srqn) {
  Fault fault = check_xrc_srq(target_.record, resources_.record, resources_.word.state(), srqn);
  if (state_.receive_of_ != 0 && state_.receive_of_ != srqn)
    fault = {Reason::kBadValue, "remote_srqn", srqn, state_.receive_of_};
  return fault ? reject(invalid_request(fault)) : Outcome{};
}

Outcome Responder::admit_range(ibv_wr_opcode opcode, const ibv_sge& remote) {
  // Hardware does not look at the key of an empty request.
  if (remote.length == 0 || state_.moved_ == remote.length) return {};
  // A write of one packet takes its receive first, and copy() then checks the range.
  if (takes_receive_first(target_.record, opcode, remote.length)) return {};
  MrAccess access{};
  const Fault fault = resolve(opcode, resources_.record.pd, remote, access);
  return fault ? reject(access_error(fault)) : Outcome{};
}

Fault Responder::resolve(ibv_wr_opcode opcode, uint32_t pd, const ibv_sge& bytes,
                         MrAccess& access) {
  hazard_.use(bytes.lkey);
  mr::Extent extent{};
  const Fault fault = resources_.owner.shared().keys.resolve(
      bytes.lkey, use_for(opcode, pd, resources_.qpn), bytes.addr, bytes.length, extent);
  if (fault) [[unlikely]] {
    resources_.record.last_nak.key = bytes.lkey;
    resources_.record.last_nak.length = bytes.length;
  }
  access = {is_write(opcode) ? IBV_WR_RDMA_WRITE : opcode,
            bytes.lkey,
            pd,
            resources_.tag,
            extent.address - bytes.addr,
            extent.region};
  return fault;
}

Outcome Responder::reject(const Nak& nak) {
  const bool has_receive = nak.for_receive != IBV_WC_SUCCESS;
  target_.record.last_nak.note(nak.fault);
  if (&resources_ != &target_) resources_.record.last_nak.note(nak.fault);
  if (witness_ && (!has_receive || is_write(message.opcode))) witness_->refused(nak.fault);
  // UC and UD drop a bad packet, unless it has used up a receive.
  if (has_receive || is_reliable(target_.record.type)) {
    target_.owner.shared().fail(target_.record, target_.word, nak.event);
    target_.owner.notify({WakeUp::Kind::kQp, target_.qpn});
  }
  // The QP has failed before the receive's CQE appears, as a program expects. The flushes come
  // after that CQE, since they wait for our hazard pointer.
  const Outcome pushed = has_receive ? push(nak) : Outcome{};
  return pushed.done() ? Outcome::failed(nak.for_requester, nak.fault) : pushed;
}

Outcome Responder::take_receive(bool asleep) {
  if (resources_.being_resized()) [[unlikely]]
    return Outcome::busy();
  // The owner of a CQ with a channel is probably asleep, so fetch the cache lines for the CQE now,
  // while the bytes move.
  if (const queue::CqRing cq = resources_.cq(); cq.channel() != 0)
    cq.prepare_claim(), cq.prepare_wake();
  const queue::ReceiveList list = resources_.receives();
  if (state_.receive_of_ != 0) return list.read(state_.receive_.index(), receive_), Outcome{};
  for (unsigned tries = 0; tries < list.kMaxTries; ++tries) {
    if (list.peek(receive_)) [[likely]] {
      if (resources_.take(list, receive_))
        return state_.hold_receive(resources_, receive_), Outcome{};
    } else if (std::exchange(asleep, false)) {
      // Ask for a wake-up, and look once more. ibv_post_recv has no fence, so it can still miss the
      // flag; the waiters' timer then retries.
      resources_.owner.driver().shared.wants_wake = 1;
      list.header().wanted = 1;
      std::atomic_thread_fence(std::memory_order_seq_cst);
    } else {
      break;
    }
  }
  return Outcome::not_ready(target_.record.min_rnr_timer);
}

Outcome Responder::scatter(Buffers& buffers, uint32_t length) {
  if (const Fault fault = check_room(receive_, message.length)) return reject(receive_error(fault));
  const uint32_t pd = resources_.receives().header().pd;
  uint32_t offset = message.length - length;
  for (const ibv_sge& sge : std::span(receive_.sges).first(receive_.num_sge)) {
    const uint32_t skipped = std::min(offset, sge.length);
    const ibv_sge part{sge.addr + skipped, std::min(sge.length - skipped, length), sge.lkey};
    offset -= skipped;
    length -= part.length;
    if (part.length == 0) continue;
    MrAccess access{};
    if (const Fault fault = resolve(IBV_WR_SEND, pd, part, access)) return refuse_bytes(fault);
    if (const Outcome moved = move(access, part, buffers); !moved.done()) return moved;
  }
  return {};
}

bool Responder::goes_in_cell(const MrAccess& access, bool stream) {
  const Owner& owner = resources_.owner;
  if (owner.is_this_process() || message.length > shm::kLongestPayload) return false;
  if (access.region->export_id != 0) {
    if (!hazard_.begin(shm::Touch::kDirect)) return cancelled_ = true, false;
    const bool mapped = owner.import_of(*access.region, true) != nullptr;
    hazard_.end();
    if (mapped) return false;
  }
  // A cell costs two copies, so a long send takes one only if a stream overlaps them, if system
  // calls are refused, or to stay behind earlier payloads.
  return message.length <= shm::RequestRing::kLongestRequest || stream ||
         owner.peer()->side().refuses_calls || (logs_payloads() && state_.payloads.pending());
}

Outcome Responder::send(Buffers& buffers, bool stream) {
  const uint32_t length = message.length;
  const ibv_sge& first = receive_.sges[0];
  const queue::CqRing cq = resources_.cq();
  MrAccess access{};
  // No payload travels on XRC: the next request may come through another QP, and could overtake it.
  if (length == 0 || &resources_ != &target_ || state_.moved_ != 0 || state_.holds_ring() ||
      receive_.num_sge == 0 || length > first.length ||
      resolve(IBV_WR_SEND, resources_.receives().header().pd, {first.addr, length, first.lkey},
              access))
    return scatter(buffers, length);

  const mr::Extent extent{first.addr + access.offset, access.region};
  const bool is_inline = length <= queue::kMaxInlinePayload && !cq.stamped();
  const bool travels = (is_inline || goes_in_cell(access, stream)) &&
                       extent.region->accepts_payload(extent.bytes(length), cq.cq()) &&
                       (!logs_payloads() || state_.payloads.make_room());
  if (cancelled_) return Outcome::busy();
  const std::optional<shm::Cell> cell =
      travels && !is_inline ? resources_.owner.peer()->side().cells->take(length) : std::nullopt;
  if (!cell && !(travels && is_inline)) return scatter(buffers, length);

  const os::SegmentView segment = resources_.owner.segment();
  const Outcome outcome =
      buffers.read(resources_.owner.driver().regions.memory,
                   cell ? segment.at<std::byte>(cell->bytes) : payload_.bytes.data(), length);
  if (cell) payload_.cell = *cell;
  payload_.flag = cell ? Cqe::kInCell : Cqe::kInline;
  payload_.address = extent.address;
  if (cell && !outcome.done()) cell->release(segment);
  statistics_.note(shm::QpStatistics::kRing);
  return outcome;
}

Outcome Responder::copy(ibv_wr_opcode opcode, const ibv_sge& remote, Buffers& buffers) {
  if (remote.length == 0) return {};
  MrAccess access{};
  const Fault fault = resolve(opcode, resources_.record.pd, remote, access);
  // A request whose bytes have all landed has succeeded, even if the target has revoked the key on
  // seeing them.
  if (fault && state_.moved_ == remote.length) return {};
  return fault ? refuse_bytes(fault) : move_one_sided(access, remote, buffers);
}

Outcome Responder::atomic(const mr::Atomic& atomic, uint32_t rkey, uint64_t address,
                          Buffers& result) {
  if (const Fault fault = check_alignment(address)) return reject(invalid_request(fault));
  const ibv_sge word{address, 8, rkey};
  MrAccess access{};
  if (const Fault fault = resolve(atomic.opcode, resources_.record.pd, word, access))
    return refuse_bytes(fault);
  access.compare_add = atomic.compare_add;
  access.swap = atomic.swap;
  return move_one_sided(access, word, result);
}

Outcome Responder::move_one_sided(const MrAccess& access, const ibv_sge& remote, Buffers& buffers) {
  const Outcome outcome = move(access, remote, buffers);
  if (outcome.done()) target_.record.peer_traffic.count(access.opcode, remote.length);
  return outcome;
}

// The NAK for bytes that cannot be reached depends on whether they have used up a receive.
Outcome Responder::refuse_bytes(const Fault& fault) {
  if (is_send(message.opcode)) return reject(receive_error(fault));
  const bool has_receive = has_immediate(message.opcode) && state_.receive_of_ != 0;
  return reject(has_receive ? late_access_error(fault) : access_error(fault));
}

bool Responder::await_payloads(os::Range bytes) {
  return !logs_payloads() || !state_.payloads.overlaps(bytes) ||
         state_.payloads.settle(target_, hazard_);
}

Outcome Responder::move(const MrAccess& access, ibv_sge remote, Buffers& buffers) {
  if (state_.holds_ring() && state_.moved_ < passed_ + remote.length) [[unlikely]] {
    const Outcome collected =
        state_.collect(resources_.owner.driver(), buffers, passed_ + remote.length);
    if (!collected.done()) return collected;
  }
  if (!await_payloads(access.extent_of({remote.addr}).bytes(remote.length))) [[unlikely]]
    return Outcome::busy();
  // Skip what earlier tries have moved.
  buffers.skip(std::min<uint64_t>(state_.moved_ - passed_, remote.length));
  for (;;) {
    const auto behind =
        static_cast<uint32_t>(std::min<uint64_t>(state_.moved_ - passed_, remote.length));
    passed_ += behind;
    remote = {remote.addr + behind, remote.length - behind, remote.lkey};
    if (remote.length == 0) return {};
    int error = 0;
    if (const Outcome local = move_some(access, remote, buffers, error); !local.done())
      return local;
    if (error == 0) [[likely]]
      continue;
    if (error == EFAULT) {
      const uint64_t address = access.offset + remote.addr + (state_.moved_ - passed_);
      return refuse_bytes({Reason::kUnmapped, "registered address", address});
    }
    if (error == ESRCH)
      return Outcome::failed(IBV_WC_RETRY_EXC_ERR, {Reason::kPeerDead, "dest_qp_num"});
    if (error == EINPROGRESS) state_.hold_ring(*resources_.owner.peer());
    cancelled_ = error == ECANCELED;
    return Outcome::busy();
  }
}

// Makes one Owner::transfer(), whose errno goes to `error`. The outcome is about the local buffers,
// which go through a bounce buffer if a plain access to them could fault.
Outcome Responder::move_some(const MrAccess& access, const ibv_sge& remote, Buffers& buffers,
                             int& error) {
  constexpr uint32_t kLongestBounce = 16 * shm::RequestRing::kLongestRequest;
  mr::OwnMemory& own = resources_.owner.driver().regions.memory;
  const bool fetches = is_fetch(access.opcode);
  Pieces pieces;
  uint32_t length = 0;
  std::array<std::byte, 256> near;
  std::unique_ptr<std::byte[]> far;
  std::byte* bounce = nullptr;
  if (buffers.cautious() || is_one_instruction(access.opcode)) {
    length = std::min(remote.length, kLongestBounce);
    if (length > near.size()) far.reset(new (std::nothrow) std::byte[length]);
    if (!(bounce = length > near.size() ? far.get() : near.data())) return Outcome::busy();
    if (!fetches && access.opcode != IBV_WR_ATOMIC_WRITE) {
      if (const Outcome read = buffers.read(own, bounce, length); !read.done()) return read;
    }
    pieces.add({remote.addr, bounce, length});
  }
  while (!bounce && length < remote.length && !pieces.full()) {
    const std::span<std::byte> local = buffers.take(remote.length - length);
    if (!local.empty())
      pieces.add({remote.addr + length, local.data(), static_cast<uint32_t>(local.size())});
    length += static_cast<uint32_t>(local.size());
  }
  error = resources_.owner.transfer(access, pieces, hazard_, statistics_);
  if (!pieces.empty()) length = static_cast<uint32_t>(pieces.front().iova - remote.addr);
  state_.moved_ += length;
  return bounce && fetches ? buffers.write(own, bounce, length) : Outcome{};
}

[[gnu::noinline]] Outcome Responder::flush(const Flush& flush) {
  hazard_.use(flush.rkey);
  os::Range bytes;
  if (const Nak nak = flush.resolve(resources_.owner.shared(), resources_.record.pd, bytes);
      nak.fault)
    return reject(nak);
  if (!await_payloads(bytes)) return Outcome::busy();
  if (!flush.persistent()) return {};  // Writes are visible as they are made.
  return ask_for_flush(flush);
}

Outcome Responder::ask_for_flush(const Flush& flush) {
  // The release of `flushes_asked` publishes the fields to FlushWorker::serve(). The acquire of
  // `flushes_made` gets `flush_error` from FlushWorker::sync_oldest().
  shm::QpRecord& record = resources_.record;
  const uint32_t asked = record.flushes_asked.load(std::memory_order_relaxed);
  if (state_.flush_asked) {
    if (record.flushes_made.load(std::memory_order_acquire) != asked) return Outcome::busy();
    const int error = record.flush_error;
    return error == 0 ? Outcome{} : reject(sync_error(error));
  }
  // All incarnations share these fields, so no straggler may write them: Touch::kDirect makes the
  // owner wait.
  if (!hazard_.begin(shm::Touch::kDirect)) return cancelled_ = true, Outcome::busy();
  record.flush_key = flush.rkey;
  record.flush_address = flush.address;
  record.flush_length = flush.length;
  record.flush_level = flush.level;
  record.flushes_asked.store(asked + 1, std::memory_order_release);
  hazard_.end();
  state_.flush_asked = true;
  resources_.owner.driver().shared.wants_wake = 1;
  resources_.owner.notify({WakeUp::Kind::kQp, resources_.qpn});
  return Outcome::busy();
}

Outcome Responder::invalidate() {
  if (message.opcode != IBV_WR_SEND_WITH_INV) [[likely]]
    return {};
  // The window gets a hazard pointer of its own, since the first must go on protecting the
  // payload's MR.
  shm::HazardHint hint(resources_.owner.driver().shared.hazards, true);
  shm::Hazard window(hint, resources_.qpn, message.immediate, shm::Touch::kDirect);
  Outcome outcome;
  if (resources_.record.load_word().generation() != resources_.word.generation()) {
    outcome = Outcome::unanswered({Reason::kPeerMissing, "dest_qp_num"});
  } else if (const Fault fault =
                 verbs::invalidate_remotely(resources_.owner.shared(), resources_.record.pd,
                                            resources_.qpn, message.immediate)) {
    return reject(late_access_error(fault));
  }
  if (!outcome.done() && payload_.flag == Cqe::kInCell)
    payload_.cell.release(resources_.owner.segment());
  return outcome;
}

Outcome Responder::publish() {
  if (const Outcome pushed = push({}); !pushed.done()) return pushed;
  if (!logs_payloads() || !hazard_.take_cancellation()) [[likely]]
    return {};
  state_.payloads.lose_track(target_.progress.produced);  // The payload's MR may have gone.
  return target_.has_missed_cqe(payload_.flag != 0 ? receive_.sges[0] : ibv_sge{})
             ? Outcome::unanswered({Reason::kPeerMissing, "dest_qp_num"})
             : Outcome{};
}

Outcome Responder::push(const Nak& nak) {
  Cqe cqe = resources_.cqe_for(message, state_.receive_);
  cqe.flags |= payload_.flag;
  if (&resources_ != &target_) {
    cqe.src_qp = target_.qpn;
    cqe.flags |= Cqe::kXrc;
  }
  if (nak.fault) {
    cqe.status = static_cast<uint8_t>(nak.for_receive);
    cqe.reason = nak.fault.reason;
    cqe.flags |= Cqe::kSolicited;
  }
  queue::CqRing cq = resources_.cq();
  if (cq.stamped()) {
    const uint64_t now = os::ticks();
    std::memcpy(payload_.bytes.data(), &now, sizeof now);
  }
  const bool in_cell = payload_.flag == Cqe::kInCell;
  if (in_cell)
    std::memcpy(&payload_.bytes[queue::CqRingEntry::kCellAt], &payload_.cell, sizeof payload_.cell);

  state_.receive_of_ = 0;
  solicited_ = cqe.flags & Cqe::kSolicited;
  published_ = cq.push(resources_.owner.token(), cqe, [&](std::byte* payload) {
    std::memcpy(payload, payload_.bytes.data(), payload_.bytes.size());
  });
  const os::SegmentView segment = resources_.owner.segment();
  if (!published_->entry) [[unlikely]] {
    if (in_cell) payload_.cell.release(segment);
    return Outcome::failed(IBV_WC_REM_OP_ERR, {Reason::kCqOverrun, "the receiver's CQ"});
  }
  if (is_connected()) target_.progress.produced.add();
  if (message.opcode == IBV_WR_RDMA_WRITE_WITH_IMM && !nak.fault)
    target_.record.peer_traffic.written_with_immediate_bytes.add(message.length);
  if (payload_.flag != 0 && logs_payloads()) {
    state_.payloads.add(
        target_.progress.produced, payload_.address, message.length,
        in_cell ? segment.at<std::byte>(payload_.cell.bytes) : published_->entry->payload.data());
  }
  return {};
}

void Responder::wake() {
  if (!published_) return;
  const queue::CqRing::Place place = *std::exchange(published_, std::nullopt);
  queue::CqRing cq = resources_.cq();
  if (!place.entry) return resources_.owner.notify({WakeUp::Kind::kCq, cq.cq()});
  if (cq.channel() != 0) resources_.owner.wake(cq, place, solicited_);
  cq.fetch_ahead(place);
}

}  // namespace hv::transport
