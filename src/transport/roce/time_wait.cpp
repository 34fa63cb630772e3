#include "transport/roce/time_wait.hpp"

#include <cassert>
#include <mutex>

namespace hv::roce {

void LastAck::answer(const Packet& packet, const RxBatch& batch, TxBatch& tx) const {
  if (packet.type == ack.type && packet.is_request() && packet.wants_ack &&
      !is_answered(packet.opcode) && ack.msn > 0 && route.leads_back(batch) &&
      psn_distance(packet.psn, ack.psn) <= 0 && os::Clock::now() < until) {
    tx.add(route, ack);
  }
}

void TimeWait::add(uint32_t qpn, const LastAck& last, std::shared_ptr<UdpSocket> socket) {
  Remains remains{last, std::move(socket)};
  const std::lock_guard held(lock_);
  try {
    std::swap(by_qpn_[qpn], remains);
    end_ = std::max(end_, last.until);
  } catch (const std::bad_alloc&) {
    // The peer's retries then run out, as they would against an adapter.
  }
}

os::Instant TimeWait::expire(os::Instant now) {
  constexpr os::Duration kBetweenSweeps = std::chrono::milliseconds(10);
  os::Instant next = os::kNever;
  for (auto entry = by_qpn_.begin(); entry != by_qpn_.end();) {
    if (entry->second.last.until > now) {
      next = std::min(next, entry++->second.last.until);
      continue;
    }
    const std::shared_ptr<UdpSocket> socket = entry->second.socket;
    const std::lock_guard held(lock_);
    entry = by_qpn_.erase(entry);
  }
  return std::max(next, now + kBetweenSweeps);
}

const LastAck* TimeWait::find(uint32_t qpn) const {
  assert(lock_.is_locked());
  const auto found = by_qpn_.find(qpn);
  return found == by_qpn_.end() ? nullptr : &found->second.last;
}

}  // namespace hv::roce
