#include "fabric/crossing.hpp"

#include <algorithm>
#include <random>

namespace hv::fabric {
namespace {

template <class Record>
SharedImpairment* impairment_of(Record* record) {
  return record ? &record->impairment : nullptr;
}

}  // namespace

Crossing::Crossing(const End& sender, const End& receiver) {
  const auto port_of = [](const End& end) {
    return end.page && end.page->is_impaired() ? end.page->port_for(end.address) : nullptr;
  };
  const auto pair_of = [](const End& end, const End& other) {
    return end.page && end.page->is_impaired() ? end.page->find_pair(end.address, other.address)
                                               : nullptr;
  };
  PortRecord* from = port_of(sender);
  PortRecord* to = port_of(receiver);
  const bool same_address = sender.address == receiver.address;
  add(impairment_of(from), impairment_of(to),
      same_address || (from && to && from->address == to->address));
  add(impairment_of(pair_of(sender, receiver)), impairment_of(pair_of(receiver, sender)),
      same_address);
  if (to && to->is_down()) blocked = kPeerPortDown;
  if (from && from->is_down()) blocked = kOwnPortDown;
}

void Crossing::add(SharedImpairment* senders, SharedImpairment* receivers, bool same) {
  if (same) {
    // A run that was started after `hostverbs link` lacks the setting, so take the one that has it.
    SharedImpairment* either = senders && senders->load().any() ? senders : receivers;
    if (either) add({either, Direction::kOut, Direction::kOut});
    return;
  }
  if (senders) add({senders, Direction::kOut, Direction::kIn});
  if (receivers) add({receivers, Direction::kIn, Direction::kOut});
}

void Crossing::add(const Limit& limit) {
  const Impairment one = limit.shared->load();
  if (one.drop >= 1) blocked = kLossyLink;
  if (one.cut) blocked = kCutLink;
  delay += one.delay;
  drop += (1 - drop) * one.drop;
  if (one.rate == 0) return;
  rate = rate == 0 ? one.rate : std::min(rate, one.rate);
  limits_.at(limit_count_++) = limit;
}

// All limits are passed at the same time, as through switches that cut through.
os::Instant Crossing::book(os::Instant ready, uint64_t bytes, bool back) const {
  os::Instant sent = ready;
  for (const Limit& limit : std::span(limits_).first(limit_count_)) {
    sent = std::max(sent, limit.shared->book(back ? limit.back : limit.forth, ready, bytes));
  }
  return sent;
}

os::Instant Crossing::free_at() const {
  os::Instant latest;
  for (const Limit& limit : std::span(limits_).first(limit_count_)) {
    latest = std::max(latest, limit.shared->free_at(limit.forth));
  }
  return latest;
}

double Crossing::draw() {
  thread_local std::minstd_rand dice(os::ticks());
  return static_cast<double>(dice() - std::minstd_rand::min()) / std::minstd_rand::max();
}

}  // namespace hv::fabric
