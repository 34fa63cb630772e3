#include "transport/roce/congestion.hpp"

#include <algorithm>
#include <cassert>
#include <mutex>
#include <utility>

namespace hv::roce {
namespace {

// While QPs compete, a turn is at most this part of the cwnd, so that one QP which waits for its
// RTO does not stop the others.
constexpr uint32_t kTurnsInCwnd = 4;
constexpr uint32_t kShortestTurn = 8;
constexpr uint32_t kLongestTurn = 64;  // A full TX batch.
// Longer than a hostverbs responder delays an ACK.
constexpr os::Duration kShortestRto = std::chrono::milliseconds(4);
// An RTO adds strikes and a turn takes one away. The limit is reached when well over one turn in
// five times out, and after eight RTOs at the soonest. The waiting QPs would then probably waste
// their turns too.
constexpr uint32_t kStrikesOfAnRto = 5;
constexpr uint32_t kMostStrikes = 32;

}  // namespace

Congestion::Share::Share() {
  Queue one{{os::Instant(), this}};
  spare_ = one.extract(one.begin());
}

uint32_t Congestion::smallest() const {
  return kShortestTurn *
         std::clamp<uint32_t>(static_cast<uint32_t>(turns_.queue.size()), 1, kTurnsInCwnd);
}

// How many packets the first QP in the lane's queue may send.
uint32_t Congestion::allowance(const Lane& lane) const {
  if (&lane == &probes_) return lane.in_flight < kProbes ? 1 : 0;
  const uint32_t part = kAllCwnds / std::max(busy_.load(std::memory_order_relaxed), 1U);
  const uint32_t limit = std::max(std::min(cwnd_, part), smallest());
  const uint32_t room = limit - std::min(limit, lane.in_flight);
  if (lane.queue.size() <= 1) return room;
  // Give only whole turns. Otherwise turns would get ever shorter, and each costs a system call and
  // an ACK.
  const uint32_t turn = std::clamp(limit / kTurnsInCwnd, kShortestTurn, kLongestTurn);
  return room >= turn ? turn : 0;
}

// Accounts for a QP whose packets in flight in the lane have gone from `before` to `after`.
void Congestion::count(Lane& lane, uint32_t before, uint32_t after) {
  const bool was_busy = turns_.in_flight > 0;
  lane.in_flight += after - before;
  if (!was_busy && turns_.in_flight > 0) busy_.fetch_add(1, std::memory_order_relaxed);
  if (was_busy && turns_.in_flight == 0) busy_.fetch_sub(1, std::memory_order_relaxed);
}

void Congestion::charge(Share& share, uint32_t in_flight) {
  assert(lock_.is_locked());
  Lane& lane = share.probing() ? probes_ : turns_;
  if (share.lane_ && share.lane_ != &lane) {
    dequeue(share);
    count(*share.lane_, std::exchange(share.charged_, 0), 0);
  }
  share.lane_ = &lane;
  count(lane, std::exchange(share.charged_, in_flight), in_flight);
}

void Congestion::enqueue(Share& share) {
  if (share.queued()) return;
  Queue& queue = share.lane_->queue;
  share.spare_.key() = share.lane_ == &probes_ ? share.progress_at_ : os::Instant();
  share.place_ = queue.insert(queue.end(), std::exchange(share.spare_, {}));
}

void Congestion::dequeue(Share& share) {
  if (share.queued()) share.spare_ = share.lane_->queue.extract(share.place_);
}

uint32_t Congestion::request(Share& share, uint32_t in_flight, os::Instant now) {
  const std::lock_guard held(lock_);
  charge(share, in_flight);
  Lane& lane = *share.lane_;
  if (!lane.queue.empty()) enqueue(share);
  const bool first = lane.queue.empty() || lane.queue.begin()->second == &share;
  const uint32_t packets = first ? allowance(lane) : 0;
  if (packets == 0) return enqueue(share), 0;
  dequeue(share);
  if (&lane == &probes_) share.progress_at_ = {};
  if (&lane == &turns_ && strikes_ > 0) --strikes_;
  if (os::Instant(lane.unanswered_since) == os::kNever) lane.unanswered_since = now;
  return packets;
}

void Congestion::settle(Share& share, uint32_t in_flight, bool blocked) {
  const std::lock_guard held(lock_);
  charge(share, in_flight);
  if (!blocked) dequeue(share);
}

Congestion::Share* Congestion::next_turn() {
  const std::lock_guard held(lock_);
  for (const Lane* lane : {&turns_, &probes_}) {
    if (!lane->queue.empty() && allowance(*lane) > 0) return lane->queue.begin()->second;
  }
  return nullptr;
}

void Congestion::run_queue() {
  while (Share* share = next_turn()) share->take_turn();
}

void Congestion::answered(const Share& share) {
  turns_.unanswered_since = os::kNever;
  if (!share.probing()) return;
  const std::lock_guard held(lock_);
  // One answer among lost probes does not get the queue moving.
  if (!std::exchange(probe_lost_, false) || probes_.queue.empty())
    probes_.unanswered_since = os::kNever;
}

void Congestion::acknowledged(Share& share, uint32_t packets, os::Instant now) {
  const std::lock_guard held(lock_);
  share.probing_ = false;
  share.progress_at_ = now;
  if (turns_.in_flight * 2 < cwnd_) return;  // A cwnd that is not used has not been shown to fit.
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

// Thousands of QPs whose peer QPs are gone would each hold a turn for an RTO. So each waiting QP
// must get a probe answered first. A QP with packets in flight is left alone, since those packets
// serve as its probe.
void Congestion::doubt_waiting_qps() {
  for (auto next = turns_.queue.begin(); next != turns_.queue.end();) {
    Share& share = *next++->second;
    if (share.charged_ > 0) continue;
    share.start_probing();
    charge(share, 0);
    enqueue(share);
  }
}

void Congestion::timed_out(const Share& share, os::Instant sent, os::Instant now) {
  const std::lock_guard held(lock_);
  if (share.probing()) {
    probe_lost_ = true;
    return;  // A probe's loss tells nothing new about the path.
  }
  strikes_ = std::min(strikes_ + kStrikesOfAnRto, kMostStrikes);
  if (strikes_ == kMostStrikes) doubt_waiting_qps();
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
