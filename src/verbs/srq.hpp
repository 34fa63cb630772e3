// A shared receive queue.
#pragma once

#include "os/queue_lock.hpp"
#include "queue/receive_queue.hpp"
#include "verbs/pd.hpp"

namespace hv::verbs {

// Tells the observers of a receive WR, and returns the mark that its WQE is to keep.
uint16_t mark_receive(const Driver& driver, const queue::ReceiveQueue& receives,
                      const ibv_recv_wr& wr);

// Posts a list of WRs to a QP's receive queue or an SRQ. The caller holds that queue's lock.
inline int post_receives(const Driver& driver, queue::ReceiveQueue& receives, ibv_recv_wr* wr,
                         ibv_recv_wr** bad_wr) {
  for (; wr; wr = wr->next) {
    if (const Fault fault = receives.check(*wr)) [[unlikely]] {
      *bad_wr = wr;
      return refused(fault.reason == Reason::kQueueFull ? ENOMEM : EINVAL, fault);
    }
    const uint16_t mark = driver.observers ? mark_receive(driver, receives, *wr) : 0;
    receives.post(wr->wr_id, {wr->sg_list, static_cast<size_t>(wr->num_sge)}).mark = mark;
  }
  return 0;
}

// How many SGEs a queue gets for each WR. Refuses too many, by the name of the caller's `field`.
uint32_t granted_sges(const Profile& profile, const char* field, uint32_t wanted);

// `lock` guards `receives`. `modifying_` serializes ibv_modify_srq.
class Srq : public ibv_srq, public Object {
 public:
  using Struct = ibv_srq;
  static constexpr const char* kKind = "srq";

  // Writes the actual capacities back to `attr`.
  Srq(Context& opened, Pd& domain, ibv_srq_attr& attr, void* user_context);

  [[nodiscard]] uint32_t number() const { return number_; }

  int post(ibv_recv_wr* wr, ibv_recv_wr** bad_wr);
  void modify(const ibv_srq_attr& attr, int mask);
  [[nodiscard]] ibv_srq_attr query();

  // Raises IBV_EVENT_SRQ_LIMIT_REACHED if a requester has crossed the limit. The caller holds the
  // control mutex.
  void attend();
  // ReceiveQueue::repost(), under `lock`.
  void repost(const std::function<bool(queue::Token, uint32_t)>& lost);

 private:
  void resize(uint32_t depth);

  std::mutex modifying_;
  Hold<Pd> pd_;
  PooledNumber number_;
  TableEntry<Srq> table_entry_;

 public:
  Qp* xrc_context = nullptr;  // Only an XRC SRQ has one: see kXrcSrqType.
  os::QueueLock lock;
  queue::ReceiveQueue receives;
};

}  // namespace hv::verbs
