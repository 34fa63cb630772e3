#include "verbs/rq.hpp"

#include "verbs/qp.hpp"

namespace hv::verbs {

Rq::Rq(Qp& qp) : qp_(qp), srq_(qp.srq()), record_(qp.record()) {}

[[gnu::flatten, gnu::hot]] int Rq::post_recv(ibv_qp* handle, ibv_recv_wr* wr,
                                             ibv_recv_wr** bad_wr) {
  Rq& rq = Qp::of(handle).rq;
  if (wr && !wr->next && wr->num_sge == 1 && rq.own_lock_.enter_biased()) [[likely]] {
    queue::ReceiveQueue& queue = *rq.queue_;
    if (rq.posts_fast_ && !queue.is_full() && !queue.header().wanted) [[likely]] {
      queue.post(wr->wr_id, {wr->sg_list, 1});
      rq.own_lock_.leave_biased();
      return 0;
    }
    rq.own_lock_.leave_biased();
  }
  return rq.post_generally(wr, bad_wr);
}

[[gnu::flatten, gnu::noinline]] int Rq::post_generally(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  std::unique_lock held(own_lock_);
  if (srq_ || record_.load_state() == IBV_QPS_RESET) [[unlikely]] {
    *bad_wr = wr;
    return refused(EINVAL,
                   srq_ ? Fault{Reason::kBadValue, "a QP that has an SRQ"}
                        : Fault{Reason::kWrongState, "qp_state", IBV_QPS_RESET, IBV_QPS_INIT});
  }
  const int error = post_receives(qp_.driver(), *queue_, wr, bad_wr);
  const bool flushing = flushing_;
  const bool wanted = queue_->take_wanted();
  held.unlock();
  if (flushing) [[unlikely]] {
    const std::lock_guard completions(qp_.recv_cq().lock);
    flush();
  }
  if (wanted) [[unlikely]]
    qp_.driver().background.announce_receives();
  return error;
}

void Rq::make_queue() {
  const queue::ReceiveQueue::Shape shape{.depth = qp_.cap().max_recv_wr,
                                         .max_sge = qp_.cap().max_recv_sge,
                                         .pd = qp_.pd_number(),
                                         .exclusive = qp_.type() != IBV_QPT_UD};
  auto made = srq_ ? nullptr : std::make_unique<queue::ReceiveQueue>(qp_.driver().segment, shape);
  const std::lock_guard held(lock_);
  own_queue_ = std::move(made);
  queue_ = srq_ ? &srq_->receives : own_queue_.get();
  // Release: a requester that reads the new offset also finds the QP's new generation. Pairs with
  // the acquire fence in the constructor of transport::QpView.
  std::atomic_thread_fence(std::memory_order_release);
  record_.receives = queue_->offset();
}

void Rq::describe(QpEntry& entry) {
  entry.receive_lock = &lock_;
  entry.receives = queue_;
}

void Rq::allow_fast_posts(bool allowed) {
  const std::lock_guard held(lock_);
  posts_fast_ =
      allowed && !srq_ && !flushing_ && !qp_.driver().observers && qp_.cap().max_recv_sge > 0;
}

void Rq::start_flushing() {
  const std::lock_guard held(lock_);
  flushing_ = true;
  posts_fast_ = false;
  if (srq_) return_to_srq();
}

// Posts again the SRQ's WQEs that were taken for messages which will now never end. The caller
// holds `lock_`.
void Rq::return_to_srq() {
  queue_->repost(
      [&](queue::Token, uint32_t tag) { return index_of(tag) == index_of(qp_.number()); });
}

[[gnu::noinline]] void Rq::flush() {
  Cq& cq = qp_.recv_cq();
  assert(cq.lock.is_locked() && !srq_);
  const std::lock_guard held(lock_);
  if (!flushing_) return;
  queue_->withdraw([&](uint16_t index, uint64_t wr_id) {
    const queue::Cqe cqe{.qp_tag = index_of(qp_.number()),
                         .wqe = index,
                         .status = IBV_WC_WR_FLUSH_ERR,
                         .opcode = IBV_WC_RECV};
    if (!cq.complete({.wr_id = wr_id, .cqe = cqe})) queue_->release(index);
  });
}

void Rq::clear() {
  const std::lock_guard held(lock_);
  flushing_ = false;
  if (srq_) {
    return_to_srq();
  } else {
    uint32_t count = 0;
    queue_->withdraw([&](uint16_t index, uint64_t) { queue_->release(index), ++count; });
    qp_.observers.tell(&QpObserver::discarded_receives, count);
  }
}

void Rq::forget(queue::Token token) {
  if (srq_) return;  // The SRQ does this once, for all its QPs.
  const std::lock_guard held(lock_);
  queue_->repost([&](queue::Token taker, uint32_t) { return taker == token; });
}

}  // namespace hv::verbs
