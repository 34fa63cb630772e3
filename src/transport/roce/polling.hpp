// Decides which thread receives packets: the background thread, or the program's threads while they
// are busy polling a CQ.
//
// While the program polls, the busiest socket is taken out of epoll, so that a packet wakes no
// thread. A timer tick, which the pollers keep postponing, notices when they stop, and sends the
// ACKs that they have delayed.
#pragma once

#include <list>

#include "transport/roce/receiver.hpp"

namespace hv::roce {

// The RX lock guards it. The public methods take that lock, so their callers do not hold it.
class Polling final : public verbs::Poller {
 public:
  Polling(verbs::Driver& driver, Receiver& receiver, Shaper& shaper, TimerQueue& timers)
      : driver_(driver), receiver_(receiver), shaper_(shaper), timers_(timers) {}

  void add(UdpSocket& socket);
  void remove(const UdpSocket& socket);

  void poll(bool awake) override;
  void expect_sleep() override;
  void send_acks();
  // For a process that is about to end. Returns until when peers may still ask for a lost ACK.
  os::Instant wind_down();

  // The background thread calls these two. tick() also sets the timer again.
  void tick(os::Instant now);
  void receive_everywhere();

 private:
  struct Source {
    UdpSocket* socket;
    std::optional<os::EventLoop::Watch> watch;
  };

  // The caller of these holds the RX lock.
  bool receive(Source& source, bool delay_acks);
  void receive_all(Source& source);
  void postpone_tick();
  void end_polling();
  os::Instant review(os::Instant now);

  verbs::Driver& driver_;
  Receiver& receiver_;
  Shaper& shaper_;
  TimerQueue& timers_;

  // Guarded by the RX lock.
  std::list<Source> sources_;
  Source* busiest_ = nullptr;  // The only socket that pollers read.
  bool traffic_ = false;       // Packets have come since the last tick.
  bool lively_ = false;        // Packets have come since the tick was last postponed.
  uint32_t empty_polls_ = 0;
  unsigned quiet_ticks_ = 0;
  os::Instant no_polling_until_;

  // True while `busiest_` is out of epoll. Written under the RX lock.
  os::Relaxed<bool> polled_alone_;
  os::Relaxed<uint32_t> polls_;  // Empty polls of a CQ that is not armed, since the last tick.
};

}  // namespace hv::roce
