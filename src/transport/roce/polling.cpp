#include "transport/roce/polling.hpp"

#include "mr/memory_events.hpp"

namespace hv::roce {
namespace {

using namespace std::chrono_literals;

constexpr os::Duration kTick = 1ms;
// This many empty polls in one tick mean that the program is spinning.
constexpr uint32_t kSpinning = 16;
// After this many ticks without traffic, ibv_poll_cq stops reading the socket.
constexpr unsigned kCoolingTicks = 20;
// A program may poll and then spin on memory for an RDMA WRITE, which only a receiving thread can
// make. After that has happened, the socket stays in epoll for this long.
constexpr os::Duration kPollingPause = 100ms;
constexpr int kBatchesAtATime = 64;

}  // namespace

void Polling::add(UdpSocket& socket) {
  const auto readable = [this, opened = &socket] {
    const std::lock_guard held(receiver_.lock);
    // The socket may have been closed since epoll returned.
    const auto source = std::ranges::find(sources_, opened, &Source::socket);
    if (source != sources_.end()) receive_all(*source);
  };
  std::list<Source> added(1);
  added.front().socket = &socket;
  added.front().watch.emplace(driver_.loop, socket.fd(), readable, os::EventLoop::Ready::kToRead,
                              os::EventLoop::Needs::kNoLock);
  const std::lock_guard held(receiver_.lock);
  sources_.splice(sources_.end(), added);
}

void Polling::remove(const UdpSocket& socket) {
  const std::lock_guard held(receiver_.lock);
  if (busiest_ && busiest_->socket == &socket) {
    receiver_.flush_acks();
    polled_alone_ = false;
    busiest_ = nullptr;
  }
  shaper_.flush(socket);
  sources_.remove_if([&](const Source& source) { return source.socket == &socket; });
}

bool Polling::receive(Source& source, bool delay_acks) {
  assert(receiver_.lock.is_locked());
  const Receiver::Got got = receiver_.receive(*source.socket, delay_acks);
  if (got != Receiver::Got::kQpPackets) return got != Receiver::Got::kNothing;
  if (!polled_alone_) busiest_ = &source;
  if (&source != busiest_) return true;
  traffic_ = lively_ = true;
  if (!driver_.poller) {
    driver_.poller = this;
    timers_.set_tick(os::Clock::now() + kTick);
  }
  return true;
}

void Polling::receive_all(Source& source) {
  int batches = 0;
  while (batches < kBatchesAtATime && receive(source, true)) ++batches;
  // An ICMP error has made the socket readable, but a send may have consumed its errno.
  if (batches == 0) receiver_.receive_bounces(*source.socket);
  receiver_.flush_acks();
}

void Polling::receive_everywhere() {
  const std::lock_guard held(receiver_.lock);
  for (Source& source : sources_) receive_all(source);
}

void Polling::poll(bool awake) {
  if (awake) polls_ = polls_ + 1;
  if (!receiver_.lock.try_lock_or_yield()) return;
  const std::lock_guard held(receiver_.lock, std::adopt_lock);
  shaper_.send_due();
  receiver_.receive_due();
  // An ACK may be delayed beyond this poll only if libc's calls reach the shim, which sends it at
  // _exit and exec.
  if (!busiest_ || receive(*busiest_, awake && polled_alone_ && mr::events::hears_mappings)) return;
  receiver_.flush_acks();
  if (polled_alone_ && awake && ++empty_polls_ % kSpinning == 0) postpone_tick();
}

// A tick would interrupt the poller, and has nothing to do while the poller receives.
void Polling::postpone_tick() {
  const os::Instant now = os::Clock::now();
  if (timers_.armed_for() > now + kTick / 2 || !std::exchange(lively_, false)) return;
  timers_.set_tick(now + 2 * kTick);
  polls_ = 0;
}

void Polling::expect_sleep() {
  polls_ = 0;
  if (!polled_alone_) return;
  const std::lock_guard held(receiver_.lock);
  end_polling();
}

void Polling::end_polling() {
  assert(receiver_.lock.is_locked());
  receiver_.flush_acks();
  // If epoll refuses the socket, the ticks go on receiving, and try again.
  if (polled_alone_ && busiest_->watch->resume()) polled_alone_ = false;
}

void Polling::send_acks() {
  if (!polled_alone_) return;
  const std::lock_guard held(receiver_.lock);
  receiver_.flush_acks();
}

os::Instant Polling::wind_down() {
  // Another thread, or the code that a signal has interrupted, may never release the lock.
  if (!receiver_.lock.try_lock_until(os::Clock::now() + 100ms)) return {};
  const std::lock_guard held(receiver_.lock, std::adopt_lock);
  os::Instant until;
  shaper_.flush_all([&] { until = receiver_.flush_last_acks(); });
  end_polling();
  return until;
}

void Polling::tick(os::Instant now) {
  // Do not wait for the lock. A poller that holds it is receiving, and may need this processor.
  const std::unique_lock held(receiver_.lock, std::try_to_lock);
  timers_.set_tick(held ? review(now) : now + kTick);
}

// Returns when the next tick is due.
os::Instant Polling::review(os::Instant now) {
  assert(receiver_.lock.is_locked());
  if (!driver_.poller) return os::kNever;
  const uint32_t polls = polls_;
  polls_ = 0;
  quiet_ticks_ = std::exchange(traffic_, false) ? 0 : quiet_ticks_ + 1;
  const bool cold = quiet_ticks_ >= kCoolingTicks;

  receiver_.flush_acks();
  if (polled_alone_ && (polls == 0 || cold)) {
    end_polling();
    if (receive(*busiest_, false)) no_polling_until_ = now + kPollingPause;
  } else if (!polled_alone_ && !cold && busiest_ && polls >= kSpinning &&
             now >= no_polling_until_) {
    busiest_->watch->suspend();
    polled_alone_ = true;
  }
  if (!cold || polled_alone_) return now + kTick;
  quiet_ticks_ = 0;
  driver_.poller = nullptr;
  return os::kNever;
}

}  // namespace hv::roce
