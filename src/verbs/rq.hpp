// A QP's receive side: its own receive queue, or its use of an SRQ's.
#pragma once

#include "verbs/cq.hpp"
#include "verbs/srq.hpp"

namespace hv::verbs {

// The receive lock guards it, which is the SRQ's lock if the QP has an SRQ. No caller holds that
// lock: the methods that need it take it.
class Rq {
 public:
  explicit Rq(Qp& qp);

  // ibv_post_recv.
  static int post_recv(ibv_qp* handle, ibv_recv_wr* wr, ibv_recv_wr** bad_wr);
  // Prefetches the next free WQE after a send, while the peer works on its reply. The caller holds
  // the send lock, so that make_queue() cannot free the queue.
  void prefetch() const {
    if (own_queue_) own_queue_->fetch_upcoming();
  }
  // Frees the WQE of a receive CQE that has been polled or purged.
  void retire(const queue::Cqe& cqe) {
    if (cqe.status == IBV_WC_SUCCESS) [[likely]] {
      record_.statistics.received_bytes.add(cqe.byte_len);
    } else if (cqe.status != IBV_WC_WR_FLUSH_ERR) {
      record_.statistics.receive_errors.add();
    }
    const std::lock_guard held(lock_);
    queue_->release(cqe.wqe);
  }
  template <class Use>
  auto with_queue(Use use) {
    const std::lock_guard held(lock_);
    return use(*queue_);
  }

  // The rest is for the QP's changes of state, whose caller holds the locks of Qp::AllLocks.

  // Gives the QP a new, empty queue, and shows it to requesters.
  void make_queue();
  // Tells polls of the receive CQ where the queue and its lock are.
  void describe(QpEntry& entry);
  // Lets ibv_post_recv take its fast path, if the QP is of a kind that can; or stops that.
  void allow_fast_posts(bool allowed);
  // True from start_flushing() to clear(). It takes no lock: the control mutex is enough to read
  // it.
  [[nodiscard]] bool is_flushing() const { return flushing_; }
  // For a QP in the error state whose requesters have left: each receive that is posted, now or
  // later, completes with IBV_WC_WR_FLUSH_ERR. What the QP had taken of an SRQ goes back.
  void start_flushing();
  // Flushes the receives that are posted now. The receive CQ's lock is enough for this call.
  void flush();
  // Discards the posted receives, with no completions. What the QP had taken of an SRQ goes back.
  void clear();
  // Posts again the receives that a peer had taken when it died.
  void forget(queue::Token token);

 private:
  int post_generally(ibv_recv_wr* wr, ibv_recv_wr** bad_wr);
  void return_to_srq();

  os::QueueLock own_lock_;
  queue::ReceiveQueue* queue_ = nullptr;  // Either `own_queue_`, or the SRQ's.
  bool posts_fast_ = false;               // A post needs no check but that for room.
  bool flushing_ = false;
  std::unique_ptr<queue::ReceiveQueue> own_queue_;
  Qp& qp_;
  Srq* const srq_;
  shm::QpRecord& record_;
  os::QueueLock& lock_ = srq_ ? srq_->lock : own_lock_;
};

}  // namespace hv::verbs
