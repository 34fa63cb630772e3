#include "transport/roce/wire.hpp"

#include <fmt/format.h>

#include "os/complain.hpp"

namespace hv::roce {
namespace {

using namespace std::chrono_literals;

constexpr size_t kTxBatches = 4;
constexpr os::Duration kTick = 1ms;
// So many empty polls in a tick show a program that spins.
constexpr uint32_t kSpinning = 16;
// After this many ticks without traffic, polling makes no system call again.
constexpr unsigned kCoolingTicks = 20;
// For a program that polls and then waits for a write, which only we can make.
constexpr os::Duration kPollingPause = 100ms;
constexpr os::Duration kLongestDiscovery = 50ms;

}  // namespace

Wire::Lease::Lease(Wire& wire) {
  for (os::Backoff backoff; !tx_; backoff.pause()) {
    for (TxBatch& tx : wire.tx_batches_) {
      if (!tx.lock.try_lock()) continue;
      tx_ = &tx;
      return;
    }
  }
}

Wire::Lease::~Lease() {
  tx_->flush();
  tx_->lock.unlock();
}

Wire::Wire(device::Device& device, transport::PostOffice& post, uint32_t block,
           const os::Settings& settings)
    : device_(device),
      post_(post),
      block_(block),
      pushes_directly_(!settings.doorbell),
      counters_(device.shared.wire),
      capture_(settings.pcap),
      buffer_(os::Mapping::zeroed(transport::Letter::kLongestBody)),
      answers_(post, capture_, device.port_down),
      timer_(device.loop, [this] { tick(); }) {
  for (size_t i = 0; i < kTxBatches; ++i)
    tx_batches_.emplace_back(post, capture_, device.port_down);
}

std::shared_ptr<UdpSocket> Wire::open(const os::Address& address) {
  if (const auto known = openings_.find(address); known != openings_.end()) {
    return known->second.socket.lock();
  }
  std::shared_ptr<UdpSocket> socket;
  try {
    socket = {new UdpSocket(device_.port.interface_of(address)),
              [this](UdpSocket* last) { close(last); }};
  } catch (const Refusal& refusal) {
    if (refusal.error == EADDRINUSE) {
      os::complain(fmt::format("UDP port {} of {}", os::kRocePort, address.text()).c_str(),
                   "another program or user has it, so other hosts cannot be reached from there");
    }
    throw;
  }
  Opening& opening = openings_[address];
  opening.socket = socket;
  opening.watch.emplace(device_.loop, socket->fd(), [this, opened = socket.get()] {
    {
      const std::lock_guard held(receiving_);
      drain(*opened);
    }
    run_errands();
  });
  wake_at(socket->steering.attend(*socket, block_, os::Clock::now()));
  return socket;
}

void Wire::close(UdpSocket* socket) {
  std::unique_ptr<UdpSocket> owned(socket);
  const transport::Letter notice{.kind = transport::Letter::Kind::kLeft,
                                 .source = socket->address()};
  const std::set<uint32_t> neighbours = std::move(socket->steering.neighbours);
  {
    const std::lock_guard held(receiving_);
    if (busiest_ == socket) {
      end_polling();
      busiest_ = nullptr;
    }
    openings_.erase(socket->address());
  }
  owned.reset();
  for (const uint32_t block : neighbours) post_.post(block, notice, {});
}

void Wire::drain_all() {
  const std::lock_guard held(receiving_);
  for (const auto& [address, opening] : openings_) drain(*opening.socket.lock());
}

void Wire::await_steering() {
  std::unique_lock control(device_.control);
  steered_.wait_for(control, kLongestDiscovery, [&] {
    return std::ranges::none_of(openings_, [](const auto& entry) {
      return entry.second.socket.lock()->steering.unsettled();
    });
  });
}

void Wire::send_mad(const device::Correspondent& receiver, const device::Mad& mad) {
  const auto opening = openings_.find(receiver.ours);
  if (opening == openings_.end()) return;
  const std::shared_ptr<UdpSocket> socket = opening->second.socket.lock();
  const Packet header{.type = IBV_QPT_UD,
                      .opcode = IBV_WR_SEND,
                      .qpn = device::kManagementQpn,
                      .qkey = device::kManagementQkey,
                      .source_qpn = device::kManagementQpn};
  const Lease tx(*this);
  std::ranges::copy(
      mad, tx->begin({socket.get(), {receiver.ours, receiver.theirs}}, header, mad.size()));
  tx->commit();
}

void Wire::add(Transport& transport) {
  const std::lock_guard held(receiving_);
  // Room for all, so that the data path allocates nothing.
  const size_t room = std::bit_ceil(transports_.size() + 1);
  touched_.reserve(room);
  owing_.reserve(room);
  {
    const std::lock_guard timing(timing_);
    timed_.reserve(room);
    expired_.reserve(room);
  }
  // A QP that was reset and connected again may find its own ghost, which then stays out of use.
  transports_[transport.qpn()] = &transport;
}

void Wire::remove(Transport& transport) {
  std::optional<Ghost> replaced;  // Its socket may close, which takes the lock.
  const std::lock_guard held(receiving_);
  flush_acks();
  transports_.erase(transport.qpn());
  {
    const std::lock_guard timing(timing_);
    if (transport.timed) std::erase(timed_, &transport);
  }
  const os::Instant until = transport.last_request + transport.linger();
  if (until <= os::Clock::now() || transport.sockets().empty()) return;
  try {
    replaced = std::exchange(
        ghosts_[transport.qpn()],
        {transport.route(), transport.sockets().front(), transport.last_ack(), until});
    wake_at(until);
  } catch (const std::bad_alloc&) {
    // The peer's retries then run out, as they would against an adapter.
  }
}

os::Instant Wire::wind_down() {
  // Another thread, or the code that a signal interrupted, may never let go.
  for (const os::Instant end = os::Clock::now() + 100ms; !receiving_.try_lock();) {
    if (os::Clock::now() > end) return {};
    std::this_thread::yield();
  }
  const std::lock_guard held(receiving_, std::adopt_lock);
  end_polling();
  os::Instant until;
  for (const auto& [qpn, ghost] : ghosts_) until = std::max(until, ghost.until);
  for (const auto& [qpn, transport] : transports_) {
    until = std::max(until, transport->last_request + transport->linger());
  }
  return until;
}

void Wire::wake_at(os::Instant when) {
  const std::lock_guard timing(timing_);
  needed_at_ = std::min(needed_at_, when);
  if (when < wake_at_) timer_.set(wake_at_ = when);
}

// A tick would interrupt the poller, and while that is at work has nothing to do.
void Wire::postpone_tick() {
  const os::Instant now = os::Clock::now();
  const std::lock_guard timing(timing_);
  if (wake_at_ > now + kTick / 2 || !std::exchange(lively_, false)) return;
  os::Instant next = std::min(needed_at_, now + 2 * kTick);
  for (const Transport* transport : timed_) next = std::min(next, transport->due);
  if (next <= wake_at_) return;
  timer_.set(wake_at_ = next);
  polls_ = 0;
}

void Wire::schedule(Transport& transport, os::Instant due) {
  const std::lock_guard timing(timing_);
  transport.due = due;
  if (due == os::kNever) return;
  if (!std::exchange(transport.timed, true)) timed_.push_back(&transport);
  if (due < wake_at_) timer_.set(wake_at_ = due);
}

void Wire::heat() {
  traffic_ = lively_ = true;
  if (device_.poller) return;
  device_.poller = this;
  wake_at(os::Clock::now() + kTick);
}

void Wire::poll(bool awake) {
  if (awake) polls_ = polls_ + 1;
  const std::unique_lock held(receiving_, std::try_to_lock);
  if (!held) {
    if (receiving_.wanted()) std::this_thread::yield();  // The waiter may need this processor.
    return;
  }
  if (!busiest_ || receive(*busiest_, awake && polled_alone_)) return;
  flush_acks();
  if (polled_alone_ && awake && ++empty_polls_ % kSpinning == 0) postpone_tick();
}

void Wire::expect_sleep() {
  polls_ = 0;
  if (!polled_alone_) return;
  const std::lock_guard held(receiving_);
  end_polling();
}

void Wire::end_polling() {
  polled_alone_ = false;
  flush_acks();
  if (suspended_) std::exchange(suspended_, nullptr)->resume();
}

void Wire::send_acks() {
  if (!polled_alone_) return;
  const std::lock_guard held(receiving_);
  flush_acks();
}

os::Instant Wire::review_polling(os::Instant now) {
  if (!device_.poller) return os::kNever;
  const uint32_t polls = polls_;
  polls_ = 0;
  quiet_ticks_ = traffic_ ? 0 : quiet_ticks_ + 1;
  traffic_ = false;
  const bool cold = quiet_ticks_ >= kCoolingTicks;
  // A poller that has the lock is at work, and may be waiting for this processor.
  const std::unique_lock held(receiving_, std::try_to_lock);
  if (!held) return now + kTick;

  flush_acks();
  if (polled_alone_ && (polls == 0 || cold)) {
    end_polling();
    if (busiest_ && receive(*busiest_, false)) no_polling_until_ = now + kPollingPause;
  } else if (!polled_alone_ && !cold && busiest_ && polls >= kSpinning &&
             now >= no_polling_until_) {
    suspended_ = &openings_.at(busiest_->address()).watch.value();
    suspended_->suspend();
    polled_alone_ = true;
  }
  if (!cold) return now + kTick;
  quiet_ticks_ = 0;
  device_.poller = nullptr;
  return os::kNever;
}

os::Instant Wire::expire_transports(os::Instant now) {
  os::Instant next = os::kNever;
  {
    const std::lock_guard timing(timing_);
    std::erase_if(timed_, [&](Transport* transport) {
      if (transport->due <= now) expired_.push_back(transport);
      transport->timed = transport->due > now && transport->due != os::kNever;
      if (transport->timed) next = std::min(next, transport->due);
      return !transport->timed;
    });
  }
  if (expired_.empty()) return next;
  drain_all();  // If this process was kept from running, the answers are waiting.
  for (Transport* transport : expired_) transport->expire(now);
  expired_.clear();
  return next;
}

void Wire::tick() {
  const os::Instant now = os::Clock::now();
  {
    const std::lock_guard timing(timing_);
    wake_at_ = needed_at_ = os::kNever;
  }
  const os::Instant movable = std::min(review_polling(now), expire_transports(now));
  os::Instant next = device_.observers ? release_delayed(now) : os::kNever;
  for (const auto& [address, opening] : openings_) {
    const std::shared_ptr<UdpSocket> socket = opening.socket.lock();
    next = std::min(next, socket->steering.attend(*socket, block_, now));
  }
  steered_.notify_all();
  // Only holders of the control mutex change the ghosts, and a socket must close without the lock.
  for (auto ghost = ghosts_.begin(); ghost != ghosts_.end();) {
    if (ghost->second.until > now) {
      next = std::min(next, ghost++->second.until);
      continue;
    }
    const std::shared_ptr<UdpSocket> socket = ghost->second.socket;
    const std::lock_guard held(receiving_);
    ghost = ghosts_.erase(ghost);
  }
  {
    const std::lock_guard timing(timing_);
    needed_at_ = std::min(needed_at_, next);
    if (next = std::min(next, movable); next < wake_at_) timer_.set(wake_at_ = next);
  }
  if (has_errands_) run_errands();
}

}  // namespace hv::roce
