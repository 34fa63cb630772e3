#include "transport/roce/shaper.hpp"

namespace hv::roce {
namespace {

// More is dropped, as by a switch whose buffer is full.
constexpr size_t kMostHeldBytes = size_t{64} << 20;
// How far ahead of the rate a UC or UD sender may get. It covers a late wake-up.
constexpr os::Duration kLongestBacklog = std::chrono::milliseconds(4);

}  // namespace

bool ShapedMark::applies_to(const Flow& flow, verbs::Driver& driver) {
  if (flow.source == flow.destination) return true;
  const verbs::Device* device = driver.devices.with_gid(flow.source);
  return device && device == driver.devices.with_gid(flow.destination);
}

bool Shaper::send(const Route& route, Bytes bytes, size_t segment) {
  if (driver_.devices.is_down_at(route.flow.source)) return true;
  if (capture_) capture_.record({route.flow, bytes, segment});
  if (page_.is_impaired()) [[unlikely]]
    return send_impaired(route, bytes, segment);
  return transmit(route, bytes, segment);
}

[[gnu::noinline]] bool Shaper::send_impaired(Route route, Bytes bytes, size_t segment) {
  Flow& flow = route.flow;
  const fabric::Crossing crossing = driver_.links.outbound(flow.source, flow.destination);
  if (crossing.blocked) return true;
  if (crossing.any() && ShapedMark::applies_to(flow, driver_))
    flow.traffic_class = ShapedMark::added_to(flow.traffic_class);
  if (!crossing.takes_time() || ending_) return transmit(route, bytes, segment);
  hold(route, bytes, segment, crossing);
  return true;
}

void Shaper::hold(const Route& route, Bytes bytes, size_t segment,
                  const fabric::Crossing& crossing) try {
  if (held_bytes_ + bytes.size() > kMostHeldBytes) return;
  const os::Instant due = crossing.book(os::Clock::now(), bytes.size()) + crossing.delay;
  HeldBatches one;
  one.emplace(due, HeldBatch{route, {bytes.begin(), bytes.end()}, segment});
  const std::lock_guard held(lock_);
  held_.merge(one);
  held_bytes_.add(bytes.size());
  if (held_.begin()->first == due) timers_.schedule_exactly(*this, due);
} catch (const std::bad_alloc&) {
  // The packets are lost.
}

std::optional<os::Instant> Shaper::pause_for(const Flow& flow) const {
  if (!page_.is_impaired()) return std::nullopt;
  const os::Instant free_at = driver_.links.outbound(flow.source, flow.destination).free_at();
  if (free_at <= os::Clock::now() + kLongestBacklog) return std::nullopt;
  return free_at - kLongestBacklog;
}

Shaper::HeldBatches::node_type Shaper::take_due(os::Instant now) {
  const std::lock_guard held(lock_);
  if (held_.empty() || held_.begin()->first > now) return {};
  held_bytes_ = held_bytes_ - held_.begin()->second.bytes.size();
  return held_.extract(held_.begin());
}

void Shaper::send_due() {
  if (held_bytes_ == 0) return;
  const os::Instant now = os::Clock::now();
  while (const HeldBatches::node_type due = take_due(now)) release(due.mapped());
}

os::Instant Shaper::next_due() {
  const std::lock_guard held(lock_);
  return held_.empty() ? os::kNever : held_.begin()->first;
}

void Shaper::expire() {
  TimerQueue::await(next_due());
  send_due();
  const std::lock_guard held(lock_);
  if (!held_.empty()) timers_.schedule(*this, held_.begin()->first);
}

void Shaper::flush(const UdpSocket& socket) {
  const std::lock_guard held(lock_);
  for (auto& [due, batch] : held_) {
    if (batch.route.socket == &socket) release(batch);
  }
}

void Shaper::release(HeldBatch& batch) {
  if (!std::exchange(batch.released, true)) transmit(batch.route, batch.bytes, batch.segment);
}

bool Shaper::transmit(const Route& route, Bytes bytes, size_t segment) {
  const Flow& flow = route.flow;
  if (route.socket) return route.socket->send(flow.destination, flow.traffic_class, bytes, segment);
  return post_.post(route.block, message_for(transport::IpcMessage::Kind::kPackets, flow, segment),
                    bytes);
}

}  // namespace hv::roce
