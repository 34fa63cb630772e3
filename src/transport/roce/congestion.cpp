#include "transport/roce/congestion.hpp"

#include <algorithm>
#include <mutex>

namespace hv::roce {
namespace {

// While QPs compete, a turn is at most this part of the cwnd, so that one QP which waits for its
// RTO does not stop the others.
constexpr uint32_t kTurnsInCwnd = 4;
constexpr uint32_t kShortestTurn = 8;
constexpr uint32_t kLongestTurn = 64;  // A full TX batch.
// Longer than a responder of ours delays an ACK.
constexpr os::Duration kShortestRto = std::chrono::milliseconds(4);

}  // namespace

uint32_t Congestion::smallest() const {
  return kShortestTurn *
         std::clamp<uint32_t>(static_cast<uint32_t>(queue_.size()), 1, kTurnsInCwnd);
}

// For the first QP in the queue.
uint32_t Congestion::allowance() const {
  const uint32_t part = kAllCwnds / std::max(busy_.load(std::memory_order_relaxed), 1U);
  const uint32_t limit = std::max(std::min(cwnd_, part), smallest());
  const uint32_t room = limit - std::min(limit, in_flight_);
  if (queue_.size() <= 1) return room;
  // Whole turns only, or they would get ever shorter, and each costs a system call and an ACK.
  const uint32_t turn = std::clamp(limit / kTurnsInCwnd, kShortestTurn, kLongestTurn);
  return room >= turn ? turn : 0;
}

void Congestion::charge(Share& share, uint32_t in_flight) {
  const bool was_busy = in_flight_ > 0;
  in_flight_ += in_flight - std::exchange(share.charged_, in_flight);
  if (!was_busy && in_flight_ > 0) busy_.fetch_add(1, std::memory_order_relaxed);
  if (was_busy && in_flight_ == 0) busy_.fetch_sub(1, std::memory_order_relaxed);
}

void Congestion::dequeue(Share& share) {
  if (share.queued()) share.unqueued_.splice(share.unqueued_.end(), queue_, share.node_);
}

uint32_t Congestion::request(Share& share, uint32_t in_flight, os::Instant now) {
  const std::lock_guard held(lock_);
  charge(share, in_flight);
  queue_.splice(queue_.end(), share.unqueued_);
  const uint32_t packets = queue_.front() == &share ? allowance() : 0;
  if (packets == 0) return 0;
  dequeue(share);
  if (unanswered_since() == os::kNever) unanswered_since_ = now;
  return packets;
}

void Congestion::settle(Share& share, uint32_t in_flight, bool blocked) {
  const std::lock_guard held(lock_);
  charge(share, in_flight);
  if (!blocked) dequeue(share);
}

Congestion::Share* Congestion::next_turn() {
  const std::lock_guard held(lock_);
  return !queue_.empty() && allowance() > 0 ? queue_.front() : nullptr;
}

void Congestion::run_queue() {
  while (Share* share = next_turn()) share->take_turn();
}

void Congestion::acknowledged(uint32_t packets) {
  const std::lock_guard held(lock_);
  if (in_flight_ * 2 < cwnd_) return;  // A cwnd that is not used has not been shown to fit.
  if (cwnd_ < threshold_) {
    cwnd_ = std::min(cwnd_ + packets, threshold_);
  } else if ((credit_ += packets) >= cwnd_) {
    credit_ = 0;
    cwnd_ = std::min(cwnd_ + 1, kLargestCwnd);
  }
}

void Congestion::measured(os::Duration sample) {
  const std::lock_guard held(lock_);
  const os::Duration before = round_trip_;
  round_trip_ = before + (std::min(sample, kLongestRto) - before) / (sample > before ? 2 : 8);
}

void Congestion::lost(os::Instant sent, os::Instant now) {
  const std::lock_guard held(lock_);
  if (sent <= reduced_at_) return;
  reduced_at_ = now;
  cwnd_ = threshold_ = std::max(cwnd_ / 2, smallest());
}

void Congestion::timed_out(os::Instant sent, os::Instant now) {
  const std::lock_guard held(lock_);
  if (sent <= reduced_at_) return;
  reduced_at_ = now;
  // Often the peer was only kept from running, so slow start may regain most of the cwnd.
  if (cwnd_ > smallest()) threshold_ = std::max(cwnd_ * 3 / 4, smallest());
  cwnd_ = smallest();
}

os::Duration Congestion::rto() const {
  return std::min(kShortestRto + 3 * os::Duration(round_trip_), kLongestRto);
}

}  // namespace hv::roce
