#include "check/power.hpp"

#include <unistd.h>

#include <csignal>

namespace hv::check {
namespace {

// The log keeps this many writes. Older ones count as durable, as writeback may have made them.
constexpr size_t kMaxWrites = 1 << 16;

}  // namespace

void UndoLog::add_region(uint32_t key, os::Range range) {
  const std::lock_guard held(mutex_);
  os::Maps().for_each(range, [&](const os::Vma& vma) {
    if (os::maps_named_file(vma)) mappings_.emplace(key, vma);
  });
}

void UndoLog::remove_region(uint32_t key) {
  const std::lock_guard held(mutex_);
  if (mappings_.erase(key) > 0)
    writes_.remove_if([&](const Write& write) { return !mapping_at(write.address); });
}

const os::Vma* UndoLog::mapping_at(uintptr_t address) const {
  for (const auto& [key, vma] : mappings_) {
    if (vma.range.contains(address)) return &vma;
  }
  return nullptr;
}

bool UndoLog::record(mr::OwnMemory& memory, os::Range bytes) {
  const std::lock_guard held(mutex_);
  const uint64_t before = recorded_;
  for (uintptr_t at = bytes.begin; at < bytes.end; at = os::page_ceiling(at + 1)) {
    const os::Vma* vma = mapping_at(at);
    if (!vma) continue;
    const os::Vma piece = vma->within({at, std::min(bytes.end, os::page_ceiling(at + 1))});
    Write write{++recorded_, at, Part::of(piece), std::vector<std::byte>(piece.range.size())};
    if (memory.read({at}, write.bytes.data(), write.bytes.size()) == 0)
      writes_.push_back(std::move(write));
    if (writes_.size() > kMaxWrites) writes_.pop_front();
  }
  return recorded_ != before;
}

uint64_t UndoLog::recorded() {
  const std::lock_guard held(mutex_);
  return recorded_;
}

void UndoLog::synced(const Part& part, uint64_t before) {
  const std::lock_guard held(mutex_);
  writes_.remove_if(
      [&](const Write& write) { return write.number <= before && write.part.overlaps(part); });
}

void UndoLog::lose_power(mr::OwnMemory& memory, Dice dice) {
  // The mutex is never released, so no later write or sync returns or is acknowledged.
  const std::lock_guard held(mutex_);
  if (mappings_.empty()) return;
  // Undo every write, newest first, and keep the bytes that it wrote. Then redo the survivors.
  for (auto write = writes_.rbegin(); write != writes_.rend(); ++write) {
    std::vector<std::byte> written(write->bytes.size());
    memory.read({write->address}, written.data(), written.size());
    memory.write({write->address}, write->bytes.data(), written.size());
    write->bytes = std::move(written);
  }
  for (const Write& write : writes_) {
    if (dice.one_in(2)) memory.write({write.address}, write.bytes.data(), write.bytes.size());
  }
  raise(SIGKILL);
  _exit(128 + SIGKILL);  // A container's first process ignores its own signals.
}

}  // namespace hv::check
