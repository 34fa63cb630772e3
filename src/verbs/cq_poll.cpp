// ibv_poll_cq: how CQEs are taken in, have their payloads placed, and become work completions.
#include "verbs/cq.hpp"
#include "verbs/qp.hpp"

namespace hv::verbs {

using queue::Completion;
using queue::Cqe;

// Fills in a work completion, field by field for the reason that Cqe::assign() gives.
inline void Cq::describe(uint64_t id, const Cqe& fields, uint32_t qpn, ibv_wc& wc) const {
  wc.wr_id = id;
  wc.status = static_cast<ibv_wc_status>(fields.status);
  wc.opcode = static_cast<ibv_wc_opcode>(fields.opcode);
  wc.vendor_err = static_cast<uint32_t>(fields.reason);
  wc.byte_len = fields.byte_len;
  wc.imm_data = fields.imm_data;
  wc.qp_num = qpn;
  wc.src_qp = fields.src_qp;
  wc.wc_flags = fields.flags & unsigned{IBV_WC_GRH | IBV_WC_WITH_IMM | IBV_WC_WITH_INV};
  wc.pkey_index = 0;
  wc.slid = source_lid_;
  wc.sl = 0;
  wc.dlid_path_bits = 0;
}

void Cq::describe(const Completion& completion, ibv_wc& wc) const {
  const Cqe& fields = completion.cqe;
  describe(completion.wr_id, fields,
           fields.flags & Cqe::kXrc ? fields.src_qp : qps_[index_of(fields.qp_tag)].qpn, wc);
  if (!completion.is_receive()) wc.src_qp = 0;
  // Mellanox adapters put the kind of header here, and UCX 1.13 relies on it.
  if (fields.flags & Cqe::kIpv4) wc.sl = 2;
}

// Polls the oldest completion, if it is the CQE of a send WR that succeeded.
inline bool Cq::take_send(ibv_wc& wc) {
  const Completion* oldest = ring_.lone_completion();
  if (!oldest || oldest->is_receive() || oldest->cqe.status != IBV_WC_SUCCESS) return false;
  const Cqe& fields = oldest->cqe;
  describe(oldest->wr_id, {.byte_len = fields.byte_len, .opcode = fields.opcode}, fields.src_qp,
           wc);
  wc.wc_flags = fields.flags;
  oldest->sends->retired = oldest->send_count;
  ring_.drop_completion();
  return true;
}

// Polls a run of one QP's ordinary receive CQEs, from `entry` at the head of the shared ring. They
// skip the private queue, so this is accept() and Qp::retire_request() in one.
inline int Cq::take_receives(const queue::CqRingEntry* entry, int most, ibv_wc* wcs) {
  const uint16_t tag = entry->cqe.qp_tag;
  const QpEntry& target = qps_[index_of(tag)];
  if (target.recv_cq != this || target.tag != tag || may_be_armed_ ||
      !target.receive_lock->enter_biased()) [[unlikely]]
    return 0;
  queue::ReceiveQueue& receives = *target.receives;
  shm::Consumption& progress = *target.consumption;
  int taken = 0;
  for (;;) {
    // A peer could change the entry meanwhile, so each field that is checked is read once.
    const volatile Cqe& given = entry->cqe;
    const uint8_t flags = given.flags;
    const uint16_t wqe = given.wqe;
    const uint32_t length = given.byte_len;
    queue::ReceiveQueue::PostedWr* posted = receives.find(wqe);
    if (given.status != IBV_WC_SUCCESS || (flags & (Cqe::kXrc | Cqe::kIpv4)) || !posted ||
        (Scatter::has_payload(flags) &&
         !scatter_.try_place(*entry, flags, length, posted->first_sge, progress))) [[unlikely]]
      break;
    describe(posted->wr_id,
             {.byte_len = length,
              .imm_data = given.imm_data,
              .src_qp = given.src_qp,
              .opcode = given.opcode,
              .flags = flags},
             target.qpn, wcs[taken]);
    receives.complete(*posted);
    receives.release(wqe);
    target.statistics->received_bytes.add(length);
    if (Scatter::consume(progress)) [[unlikely]]
      scatter_.await_takeover(target.qpn, progress);
    scatter_.release_cell(*entry, flags);
    ring_.drop_entry();
    if (++taken == most || !(entry = ring_.lone_entry()) || entry->cqe.qp_tag != tag) break;
    ring_.fetch_ahead();
  }
  if (taken > 2) receives.fetch_free(taken);
  target.receive_lock->leave_biased();
  return taken;
}

// The fast path of ibv_poll_cq, for the thread to which the CQ's lock is biased.
[[gnu::flatten, gnu::hot]] int Cq::poll_cq(ibv_cq* handle, int most, ibv_wc* wcs) {
  Cq& cq = of(handle);
  if (cq.one_by_one_ || most <= 0 || cq.shared_.active_ring != 0 || cq.waiting.size() != 0 ||
      cq.driver().poller || !cq.lock.enter_biased()) [[unlikely]]
    return cq.poll(most, wcs);
  if (const queue::CqRingEntry* entry = cq.ring_.lone_entry())
    return most == 1 ? cq.poll_receive(*entry, wcs) : cq.take_and_unlock(most, wcs, 0);
  const bool taken = cq.take_send(*wcs);
  if (taken ? most == 1 : cq.ring_.idle()) [[likely]] {
    if (taken) cq.ring_.give_room();
    cq.lock.leave_biased();
    return taken;
  }
  return cq.take_and_unlock(most, wcs, taken);
}

[[gnu::flatten, gnu::hot, gnu::noinline]] int Cq::poll_receive(const queue::CqRingEntry& entry,
                                                               ibv_wc* wcs) {
  if (take_receives(&entry, 1, wcs) == 0) [[unlikely]]
    return take_and_unlock(1, wcs, 0);
  ring_.give_room();
  lock.leave_biased();
  return 1;
}

[[gnu::hot, gnu::noinline]] int Cq::poll(int most, ibv_wc* wcs, uint64_t* ticks) {
  driver().serve_requests();
  if (waiting.size() != 0 || driver().poller) [[unlikely]] {
    const os::InLibrary in_library;
    if (waiting.size() != 0) waiting.retry_next(true);
    if (Poller* poller = driver().poller; poller && ring_.idle()) poller->poll(!armed());
  }
  if (one_by_one_) [[unlikely]]
    return take_observed(most, wcs, ticks);
  if (ring_.idle() || most <= 0) return 0;
  lock.lock();
  return take_and_unlock(most, wcs, 0);
}

// Finishes a poll that has filled `wcs` up to `taken`. The caller has taken the CQ's lock, which
// this releases.
[[gnu::flatten, gnu::hot, gnu::noinline]] int Cq::take_and_unlock(int most, ibv_wc* wcs,
                                                                  int taken) {
  const std::lock_guard held(lock, std::adopt_lock);
  for (int more = 1; more > 0 && taken < most; taken += more) {
    if (const queue::CqRingEntry* entry = ring_.lone_entry()) {
      more = take_receives(entry, most - taken, wcs + taken);
    } else if (ring_.has_absorbed() && ring_.peek(0).is_receive()) {
      take_oldest(wcs[taken]);
      more = 1;
    } else {
      more = take_send(wcs[taken]);
    }
  }
  if (taken < most && !ring_.idle()) taken += take_generally(most - taken, wcs + taken);
  ring_.give_room();
  return taken;
}

[[gnu::flatten, gnu::noinline]] void Cq::take_oldest(ibv_wc& wc) {
  const Completion& oldest = ring_.peek(0);
  describe(oldest, wc);
  qps_[index_of(oldest.cqe.qp_tag)].qp->retire_request(oldest);
  ring_.drop_oldest();
}

[[gnu::flatten, gnu::noinline]] int Cq::take_generally(int most, ibv_wc* wcs) {
  const auto admit = [&](const queue::CqRingEntry& entry, Completion& completion) {
    return accept(entry, completion);
  };
  ring_.absorb(most, admit);
  // A stale CQE that was dropped must not hide the CQEs behind it.
  if (count() < static_cast<uint32_t>(most) && !ring_.idle()) absorb();
  int taken = 0;
  for (; taken < most && ring_.has_absorbed(); ++taken) take_oldest(wcs[taken]);
  return taken;
}

[[gnu::noinline]] int Cq::take_observed(int most, ibv_wc* wcs, uint64_t* ticks) {
  if (most > 0) observers.tell(&CqObserver::polling);
  if (ring_.idle() || most <= 0) return 0;
  const os::InLibrary in_library;
  const std::lock_guard held(lock);
  absorb();
  observers.tell(&CqObserver::absorbed, true);
  if (ring_.overrun()) observers.tell(&CqObserver::overran);
  int taken = 0;
  for (; taken < most && visible() > 0; ++taken) {
    // Copy one completion at a time, since an observer may absorb more.
    const Completion completion = ring_.peek(0);
    ring_.drop_oldest();
    observers.tell(&CqObserver::removing, 0U);
    Qp& qp = *driver().objects.qp_entry(completion.cqe.qp_tag).qp;
    describe(completion, wcs[taken]);
    if (ticks && stamped_) *ticks = completion.ticks;
    qp.observers.tell(&QpObserver::polled, completion, wcs[taken]);
    qp.retire_request(completion);
  }
  ring_.give_room();
  observers.tell(&CqObserver::polled, taken);
  return taken;
}

// Turns a peer's ring entry into a completion, and places its payload. False drops a stale CQE.
bool Cq::accept(const queue::CqRingEntry& entry, Completion& completion) {
  Cqe& fields = completion.cqe;
  fields.assign(entry.cqe);
  const QpEntry& target = qps_[index_of(fields.qp_tag)];
  ibv_sge buffer{};
  uint32_t pd = 0;
  const auto find_receive = [&](queue::ReceiveQueue& receives) {
    queue::ReceiveQueue::PostedWr* posted = receives.find(fields.wqe);
    if (!posted) [[unlikely]]
      return false;
    receives.complete(*posted);
    completion.wr_id = posted->wr_id;
    buffer = posted->first_sge;
    pd = receives.shape().pd;
    return true;
  };
  // A straggler's CQE is for a QP that has since been flushed or reset.
  if (target.recv_cq != this || target.tag != fields.qp_tag ||
      !target.qp->rq.with_queue(find_receive)) [[unlikely]] {
    scatter_.release_cell(entry, fields.flags);
    return false;
  }
  if (!scatter_.place(entry, fields, buffer, pd, *target.consumption)) [[unlikely]] {
    fields.status = IBV_WC_LOC_PROT_ERR;
    fields.reason = Reason::kUnknownKey;
    // The CQE is not counted as consumed, so its sender sees the failure too.
    target.qp->fail_soon();
  } else if (Scatter::consume(*target.consumption)) [[unlikely]] {
    scatter_.await_takeover(target.qpn, *target.consumption);
  }
  scatter_.release_cell(entry, fields.flags);
  completion.sends = nullptr;
  std::memcpy(&completion.ticks, entry.payload.data(), sizeof completion.ticks);
  target.qp->observers.tell(&QpObserver::received, fields);
  if (may_be_armed_) [[unlikely]]
    notify(fields);
  return true;
}

}  // namespace hv::verbs
