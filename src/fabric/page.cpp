#include "fabric/page.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "os/format.hpp"

namespace hv::fabric {
namespace {

// A number in the largest unit that leaves it at 1 or more. Each unit is 1000 of the one before.
std::string in_units(double number, std::initializer_list<const char*> units) {
  const char* const* unit = units.begin();
  for (; number >= 1000 && unit + 1 != units.end(); ++unit) number /= 1000;
  return os::format("{:g}{}", number, *unit);
}

}  // namespace

std::string Impairment::text() const {
  const double microseconds = std::chrono::duration<double, std::micro>(delay).count();
  std::vector<std::string> words;
  if (cut) words.emplace_back("cut");
  if (microseconds > 0) words.push_back("delay=" + in_units(microseconds, {"us", "ms", "s"}));
  if (rate != 0) {
    words.push_back("rate=" +
                    in_units(static_cast<double>(rate), {"bit", "kbit", "Mbit", "Gbit", "Tbit"}));
  }
  if (drop > 0) words.push_back(os::format("drop={:g}%", 100 * drop));
  return os::format("{}", fmt::join(words, " "));
}

Impairment SharedImpairment::load() const {
  const uint64_t rate = rate_;
  const double drop = drop_;
  return {.cut = cut_ != 0,
          .delay = std::clamp<os::Duration>(delay_, {}, kLongestDelay),
          .rate = rate == 0 ? 0 : std::max(rate, kLowestRate),
          .drop = drop > 0 ? std::min(drop, 1.0) : 0};
}

void SharedImpairment::store(const Impairment& impairment) {
  // What was booked at a low rate must not hold up the traffic at the next.
  if (impairment.rate != rate_) {
    for (auto& free_at : free_at_) free_at.store({}, std::memory_order_relaxed);
  }
  cut_ = impairment.cut;
  delay_ = impairment.delay;
  rate_ = impairment.rate;
  drop_ = impairment.drop;
}

os::Instant SharedImpairment::book(Direction direction, os::Instant ready, uint64_t bytes) {
  const uint64_t rate = load().rate;
  if (rate == 0) return ready;
  const auto takes = std::chrono::ceil<os::Duration>(
      std::chrono::duration<double>(8 * static_cast<double>(bytes) / static_cast<double>(rate)));
  std::atomic<os::Instant>& free_at = free_at_[static_cast<size_t>(direction)];
  os::Instant before = free_at.load(std::memory_order_relaxed);
  for (;;) {
    const os::Instant sent = std::clamp(before, ready, ready + std::chrono::hours(24)) + takes;
    if (free_at.compare_exchange_weak(before, sent, std::memory_order_relaxed)) return sent;
  }
}

std::string_view PortRecord::device_name() const {
  return {name.data(), strnlen(name.data(), name.size())};
}

std::span<PortRecord> Page::ports() {
  return std::span(ports_).first(std::min(port_count_.load(std::memory_order_acquire), kMaxPorts));
}

std::span<PairRecord> Page::pairs() {
  return std::span(pairs_).first(std::min(pair_count_.load(std::memory_order_acquire), kMaxPairs));
}

PortRecord* Page::find_port(const os::Address& address) {
  const std::span<PortRecord> all = ports();
  const auto found = std::ranges::find(all, address, &PortRecord::address);
  return found == all.end() ? nullptr : &*found;
}

PortRecord* Page::port_for(const os::Address& address) {
  PortRecord* exact = find_port(address);
  return exact ? exact : find_port({});
}

PairRecord* Page::find_pair(const os::Address& address, const os::Address& peer) {
  for (PairRecord& pair : pairs()) {
    if (pair.address == address && pair.peer == peer) return &pair;
  }
  return nullptr;
}

PortRecord* Page::add_port(std::string_view name, const os::Address& address) {
  if (PortRecord* known = find_port(address)) return known;
  const auto count = static_cast<uint32_t>(ports().size());
  if (count == kMaxPorts) return nullptr;
  PortRecord& port = ports_[count];
  port.name = {};
  name.copy(port.name.data(), port.name.size());
  port.address = address;
  port_count_.store(count + 1, std::memory_order_release);
  return &port;
}

PairRecord* Page::add_pair(const os::Address& address, const os::Address& peer) {
  if (PairRecord* known = find_pair(address, peer)) return known;
  const auto count = static_cast<uint32_t>(pairs().size());
  if (count == kMaxPairs) return nullptr;
  PairRecord& pair = pairs_[count];
  pair.address = address;
  pair.peer = peer;
  pair_count_.store(count + 1, std::memory_order_release);
  return &pair;
}

void Page::publish() {
  const auto impaired = [](const auto& record) { return record.impairment.load().any(); };
  impaired_.store(std::ranges::any_of(ports(), &PortRecord::is_down) ||
                      std::ranges::any_of(ports(), impaired) ||
                      std::ranges::any_of(pairs(), impaired),
                  std::memory_order_seq_cst);
  version_.fetch_add(1, std::memory_order_seq_cst);
}

}  // namespace hv::fabric
