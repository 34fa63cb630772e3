// A completion queue, and the channel that tells of its completions.
#pragma once

#include "device/pd.hpp"
#include "queue/completion_ring.hpp"
#include "queue/receive_queue.hpp"

namespace hv::device {

constexpr uint64_t kTimestampFlags =
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

class Channel : public ibv_comp_channel, public Object {
 public:
  explicit Channel(Context& opened) : ibv_comp_channel{opened.handle()}, Object(opened) {
    fd = events.fd();
  }

  os::EventQueue<Cq*> events;
};

// ibv_cq_ex begins with the fields of ibv_cq.
class Cq : public ibv_cq_ex, public Object {
 public:
  // Reads only those of the later fields that the masks name.
  Cq(Context& opened, const ibv_cq_init_attr_ex& init);

  static Cq& of(ibv_cq* cq) { return *static_cast<Cq*>(reinterpret_cast<ibv_cq_ex*>(cq)); }
  ibv_cq* base() { return ibv_cq_ex_to_cq(this); }

  // `ticks` takes the time of the last completion, if the CQ has timestamps.
  int poll(int most, ibv_wc* wcs, uint64_t* ticks = nullptr) {
    device().waiters.try_one();
    if (Poller* poller = device().poller; poller && ring_.idle()) [[unlikely]]
      poller->poll(!armed());
    if (one_by_one_) [[unlikely]]
      return take_observed(most, wcs, ticks);
    return ring_.idle() || most <= 0 ? 0 : take(most, wcs);
  }
  void arm(bool solicited_only);
  void acknowledge(unsigned events);
  void resize(int64_t entries);

  // Answers a doorbell. False if the CQ has overrun.
  bool attend() { return attend(nullptr); }
  // The same for a peer's doorbell, under the control mutex.
  bool attend_in_order();
  void forget(queue::Token token);

  // The caller of the rest holds `lock`.

  [[nodiscard]] uint32_t ring_offset() const { return ring_.offset(); }
  [[nodiscard]] bool armed() const { return armed_ != queue::Arm::kNo; }

  // Adds a completion that this process made. False if the CQ has overrun.
  bool complete(const queue::Completion& completion) {
    if (!ring_.push(completion)) [[unlikely]] {
      note_overrun();
      return false;
    }
    if (stamped_) [[unlikely]]
      stamp();
    if (armed()) [[unlikely]]
      notify(completion.cqe);
    return true;
  }

  // Takes in all that peers have written so far.
  void absorb();
  // Removes a QP's completions, and frees their receive descriptors.
  void purge(Qp& qp);

  // Completions that have been taken in, and not yet polled.
  [[nodiscard]] uint32_t count() const { return ring_.count(); }
  // Those at the end that count as still on their way, as they do on an awkward device.
  [[nodiscard]] uint32_t hidden() const { return late_ ? count() - revealed_ : 0; }
  const queue::Completion& peek_hidden(uint32_t place) { return ring_.peek(revealed_ + place); }
  void reveal(uint32_t place);
  // Raises the event if the CQ is armed for such a completion.
  void wake(const queue::Cqe& fields);

  [[nodiscard]] Channel* events() const { return channel_; }

  Observers<CqObserver> observers;
  os::Relaxed<bool> was_polled;  // Set by every poll if there are observers, who may clear it.
  // Also guards the send queues, and the QPs' own receive queues, that complete here.
  os::SpinLock lock;

  // For ibv_start_poll, whose caller may post while it reads.
  os::SpinLock reading;
  ibv_wc current{};
  uint64_t current_ticks = 0;

 private:
  enum class Payload { kWrite, kWriteIfMapped, kDrop };

  void retire() override;
  void await_acknowledgements() override;

  bool attend(Qp** held_back);
  int take(int most, ibv_wc* wcs);
  int take_observed(int most, ibv_wc* wcs, uint64_t* ticks);
  void describe(const Qp& qp, const queue::Completion& completion, ibv_wc& wc) const;
  void await_arrivals();
  bool accept(const queue::Slot& slot, queue::Completion& completion, Payload payload);
  void notify(const queue::Cqe& fields);
  void stamp();
  void note_overrun();

  Hold<Channel> channel_;
  Hold<Pd> parent_domain_;
  os::PooledNumber number_;
  queue::CompletionRing ring_;
  os::Relaxed<queue::Arm> armed_;
  Qp** held_back_ = nullptr;  // If set, takes the QP of an event in place of the channel.
  const bool stamped_;
  bool one_by_one_ = false;  // It has observers, or timestamps.
  const bool late_;
  const uint16_t source_lid_;
  uint32_t revealed_ = 0;
  bool overrun_noted_ = false;
  bool overrun_raised_ = false;
  os::EventSource channel_events_;
  std::mutex resizing_;
  Listing<Cq> listing_;
};

}  // namespace hv::device
