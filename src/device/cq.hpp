// A completion queue, and the channel that tells of its completions.
#pragma once

#include "device/context.hpp"
#include "queue/completion_ring.hpp"
#include "queue/receive_queue.hpp"

namespace hv::device {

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
  Cq(Context& opened, int64_t entries, void* user_context, Channel* events, int64_t vector);

  static Cq& of(ibv_cq* cq) { return *static_cast<Cq*>(reinterpret_cast<ibv_cq_ex*>(cq)); }
  ibv_cq* base() { return ibv_cq_ex_to_cq(this); }

  int poll(int most, ibv_wc* wcs) {
    device().waiters.try_one();
    if (Poller* poller = device().poller; poller && ring_.idle()) [[unlikely]]
      poller->poll(!armed());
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

  [[nodiscard]] uint32_t inbox() const { return ring_.offset(); }
  [[nodiscard]] bool armed() const { return armed_ != queue::Arm::kNo; }

  // Adds a completion that this process made. False if the CQ has overrun.
  bool complete(const queue::Completion& completion) {
    if (!ring_.push(completion)) [[unlikely]] {
      note_overrun();
      return false;
    }
    if (armed()) [[unlikely]]
      notify(completion.report);
    return true;
  }

  // Takes in all that peers have written so far.
  void absorb();
  // Removes a QP's completions, and frees their receive descriptors.
  void purge(Qp& qp);

  // Also guards the send queues, and the QPs' own receive queues, that complete here.
  os::SpinLock lock;

  // For ibv_start_poll, whose caller may post while it reads.
  os::SpinLock reading;
  ibv_wc current{};

 private:
  enum class Payload { kWrite, kWriteIfMapped, kDrop };

  void retire() override;
  void await_acknowledgements() override;

  bool attend(Qp** held_back);
  int take(int most, ibv_wc* wcs);
  bool accept(const queue::Slot& slot, queue::Completion& completion, Payload payload);
  bool await_producers(os::Instant deadline = os::kNever);
  void scatter(const queue::Slot& slot, const ibv_sge& sge, uint32_t pd, queue::Report& report,
               bool polling);
  void notify(const queue::Report& report);
  void note_overrun();

  Hold<Channel> channel_;
  os::PooledNumber number_;
  queue::CompletionRing ring_;
  os::Relaxed<queue::Arm> armed_;
  Qp** held_back_ = nullptr;  // If set, takes the QP of an event in place of the channel.
  bool overrun_noted_ = false;
  bool overrun_raised_ = false;
  os::EventSource channel_events_;
  std::mutex resizing_;
  Listing<Cq> listing_;
};

}  // namespace hv::device
