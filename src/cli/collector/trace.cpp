#include "trace.hpp"

#include <unistd.h>

#include <bit>

#include "check/tally.hpp"
#include "check/words.hpp"

namespace hv::cli {

void Trace::name_process(pid_t pid, const std::string& name, const std::string& command) {
  processes_[pid] = {name, command};
}

void Trace::add_finding(pid_t pid, const check::Finding& finding) {
  add({pid, check::number_in<uint64_t>(finding.time).value_or(0), "findings", "finding",
       os::format("{}[{}]", finding.level, finding.rule), finding.message});
}

void Trace::add_link_change(pid_t pid, const check::Finding& change) {
  add({pid, check::number_in<uint64_t>(change.time).value_or(0), "link", "link", change.message,
       change.message});
}

void Trace::add(Remark remark) {
  constexpr size_t kMaxRemarks = 10'000;
  if (remarks_.size() == kMaxRemarks) remarks_.pop_front();
  remarks_.push_back(std::move(remark));
}

void Trace::read(pid_t pid, const os::Fd& tally, uint64_t from, uint64_t to) {
  constexpr uint64_t kCapacity = check::kMaxTraceRecords;
  if (to <= from) return;
  recorded_ += to - from;
  std::vector<check::TraceSlot> slots(std::min(to, kCapacity));
  const auto size = static_cast<ssize_t>(slots.size() * sizeof(check::TraceSlot));
  check::Tally after;
  if (pread(tally.get(), slots.data(), size, sizeof(check::Tally)) != size ||
      pread(tally.get(), &after, sizeof after, 0) != sizeof after)
    return;
  // A process that still runs may have overwritten the oldest slots while they were copied.
  const uint64_t begun = std::max(to, after.trace_records);
  for (uint64_t place = std::max(from, begun - std::min(begun, kCapacity)); place < to; ++place) {
    const check::TraceSlot& slot = slots[place % kCapacity];
    if (slot.sequence == place + 1)
      events_.push_back({std::bit_cast<check::TraceRecord>(slot.record), pid});
  }
  if (events_.size() > 2 * kCapacity) latest_events();
}

const std::vector<Trace::Event>& Trace::latest_events() {
  std::ranges::stable_sort(events_, {}, &Event::time);
  const size_t kept = std::min(events_.size(), check::kMaxTraceRecords);
  events_.erase(events_.begin(), events_.end() - static_cast<ptrdiff_t>(kept));
  return events_;
}

}  // namespace hv::cli
