// A completion queue. cq.cpp has its set-up, events and resizing, and cq_poll.cpp its data path.
#pragma once

#include "os/queue_lock.hpp"
#include "queue/completion_ring.hpp"
#include "queue/receive_queue.hpp"
#include "verbs/channel.hpp"
#include "verbs/pd.hpp"
#include "verbs/scatter.hpp"

namespace hv::verbs {

constexpr uint64_t kTimestampFlags =
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

// `lock` guards it. ibv_cq_ex begins with the fields of ibv_cq, so one object serves as both.
class Cq : public ibv_cq_ex, public Object {
 public:
  using Struct = ibv_cq;
  static constexpr const char* kKind = "cq";

  // Reads only those fields of `init` that its masks name, since the program's struct may be
  // shorter.
  Cq(Context& opened, const ibv_cq_init_attr_ex& init);

  static Cq& of(ibv_cq* cq) { return static_cast<Cq&>(*reinterpret_cast<ibv_cq_ex*>(cq)); }
  ibv_cq* base() { return ibv_cq_ex_to_cq(this); }

  [[nodiscard]] uint32_t number() const { return number_; }

  static int poll_cq(ibv_cq* handle, int most, ibv_wc* wcs);
  // The general path of ibv_poll_cq. `ticks` gets the time of the last completion, if the CQ has
  // timestamps.
  int poll(int most, ibv_wc* wcs, uint64_t* ticks = nullptr);
  void arm(bool solicited_only);
  void acknowledge(unsigned events);
  void resize(int64_t entries);

  // For the background thread: takes in the peers' CQEs, and raises the event if it is due. False
  // if the CQ has overrun.
  bool attend();
  // Frees the ring entries that a dead peer had claimed.
  void forget(queue::Token token);
  // Any thread may ask, with no lock.
  [[nodiscard]] bool armed() const { return may_be_armed_ && ring_.arming().armed(); }

  // The caller of the following methods holds `lock`.

  [[nodiscard]] uint32_t ring_offset() const { return ring_.offset(); }
  [[nodiscard]] uint32_t entries_offset() const { return ring_.entries_offset(); }

  // Adds a completion that this process made. False if the CQ has overrun.
  bool complete(const queue::Completion& completion) {
    assert(lock.is_locked());
    queue::Completion* added = ring_.push();
    if (!added) [[unlikely]]
      return note_overrun(), false;
    added->wr_id = completion.wr_id;
    added->sends = completion.sends;
    added->send_count = completion.send_count;
    added->cqe.assign(completion.cqe);
    if (stamped_ || may_be_armed_) [[unlikely]]
      announce(*added);
    return true;
  }

  // Moves all the CQEs that peers have written so far to the private queue, and places their
  // payloads.
  void absorb();
  // Removes a QP's completions, and frees their receive WQEs.
  void purge(Qp& qp);

  // How many completions have been absorbed, and not yet polled.
  [[nodiscard]] uint32_t count() const { return ring_.count(); }
  // How many of the absorbed completions the program may poll now.
  [[nodiscard]] uint32_t visible() const;
  // For an observer that withholds completions. peek() gives the absorbed completion that has
  // `place` others before it, and promote() moves that completion forward to place `to`.
  const queue::Completion& peek(uint32_t place) { return ring_.peek(place); }
  void promote(uint32_t place, uint32_t to) { ring_.promote(place, to); }
  // Raises the event if the CQ is armed for such a completion.
  void wake(const queue::Cqe& fields);

  [[nodiscard]] Channel* events() const { return channel_; }

  Observers<CqObserver> observers;
  os::QueueLock lock;
  WaitList waiting;  // The send queues with waiting WRs, of the QPs that use this CQ.

  // Held from ibv_start_poll to ibv_end_poll, and guards the current completion. It is not `lock`,
  // since the program may post in between.
  os::SpinLock reading;
  ibv_wc current{};
  uint64_t current_ticks = 0;

 private:
  void retire() override;
  void await_acknowledgements() override;

  bool take_send(ibv_wc& wc);
  int take_receives(const queue::CqRingEntry* entry, int most, ibv_wc* wcs);
  int poll_receive(const queue::CqRingEntry& entry, ibv_wc* wcs);
  int take_and_unlock(int most, ibv_wc* wcs, int taken);
  void take_oldest(ibv_wc& wc);
  int take_generally(int most, ibv_wc* wcs);
  int take_observed(int most, ibv_wc* wcs, uint64_t* ticks);
  void describe(uint64_t id, const queue::Cqe& fields, uint32_t qpn, ibv_wc& wc) const;
  void describe(const queue::Completion& completion, ibv_wc& wc) const;
  bool accept(const queue::CqRingEntry& entry, queue::Completion& completion);
  queue::Arm disarm();
  void rearm(queue::Arm wanted);
  void notify(const queue::Cqe& fields);
  void announce(queue::Completion& added);
  void note_overrun();

  Hold<Channel> channel_;
  Hold<Pd> parent_domain_;
  PooledNumber number_;
  queue::CompletionRing ring_;
  Scatter scatter_{driver()};
  const QpEntry* const qps_ = &driver().objects.qp_entry(0);
  const shm::SegmentHeader& shared_ = driver().shared;
  // False once the CQ is known to be disarmed. It saves reading the ring's shared arming word,
  // which is the truth.
  os::Relaxed<bool> may_be_armed_;
  const bool stamped_;
  bool one_by_one_ = false;  // Polls take the slow path, for observers or timestamps.
  bool withholds_ = false;   // One of its observers may withhold completions.
  const uint16_t source_lid_;
  bool overrun_noted_ = false;
  bool overrun_raised_ = false;
  Channel::Source source_{{}, this};
  std::mutex resizing_;  // Serializes ibv_resize_cq, and comes before the control mutex.
  TableEntry<Cq> table_entry_;
};

}  // namespace hv::verbs
