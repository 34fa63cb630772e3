// The heap blocks that a checked process has lately freed inside its MRs. The log is in the
// process's segment, so that a requester can look up the target of its WR.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <optional>
#include <string>

#include "check/finding.hpp"
#include "os/atomic.hpp"
#include "os/mapping.hpp"

namespace hv::check {

// A ring that starts as zeros. HeapQuarantine writes it under its lock. Readers take no lock: each
// entry's `state` serves as a sequence lock.
class FreeLog {
 public:
  static constexpr uint32_t kEntries = 1024;

  // What has become of a freed block. The values are bits, so that a search can take several.
  enum Fate : uint64_t {
    kHeld = 1,      // It is in quarantine, so nobody may use its bytes.
    kReleased = 2,  // The allocator has it, and may have handed its bytes out again.
    kUnmapped = 4,  // It had a mapping of its own.
    kAnyFate = kHeld | kReleased | kUnmapped,
  };

  struct Block {
    os::Range bytes;
    uint32_t slot;
  };

  // Replaces the entry that had the serial number `serial - kEntries`.
  void add(uint64_t serial, os::Range bytes, Fate fate, std::string_view stack) {
    Entry& entry = entries_[serial % kEntries];
    // The fence and the release: a reader that saw the same state twice saw one block's fields.
    // They pair with the two acquires in find().
    entry.state.store(0, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_release);
    entry.begin = bytes.begin;
    entry.end = bytes.end;
    entry.reported = false;
    entry.forgotten = false;
    StackText& text = stacks_[serial % kEntries];
    if (stack.size() >= text.size()) {
      const size_t last = stack.rfind(kFrameEnd, text.size() - kFrameEnd.size() - 1);
      stack = stack.substr(0, last == std::string_view::npos ? 0 : last + kFrameEnd.size());
    }
    text[stack.copy(text.data(), stack.size())] = '\0';
    entry.state.store(serial * kSerialUnit | fate, std::memory_order_release);
    count_ = serial + 1;
  }

  // Relaxed: the program orders a block's next allocation before any WR that names it.
  void release(uint64_t serial) {
    Entry& entry = entries_[serial % kEntries];
    if (entry.state.load(std::memory_order_relaxed) != (serial * kSerialUnit | kHeld)) return;
    entry.state.store(entry.forgotten ? 0 : serial * kSerialUnit | kReleased,
                      std::memory_order_relaxed);
  }

  // Drops the entries that overlap `bytes`. A held block's entry stays until its release.
  void forget(os::Range bytes) {
    for (uint64_t i = 0; i < std::min<uint64_t>(count_, kEntries); ++i) {
      Entry& entry = entries_[i];
      if ((bytes & os::Range{entry.begin, entry.end}).empty()) continue;
      entry.forgotten = true;
      // Relaxed: as in release().
      if (!(entry.state.load(std::memory_order_relaxed) & kHeld))
        entry.state.store(0, std::memory_order_relaxed);
    }
  }

  // The newest block that overlaps `bytes`, and has one of the `fates`.
  [[nodiscard]] std::optional<Block> find(os::Range bytes, uint64_t fates) const {
    const uint64_t count = count_;
    for (uint64_t back = 1; back <= std::min<uint64_t>(count, kEntries); ++back) {
      const auto slot = static_cast<uint32_t>((count - back) % kEntries);
      const Entry& entry = entries_[slot];
      const uint64_t state = entry.state.load(std::memory_order_acquire);
      const os::Range block{entry.begin, entry.end};
      if (!(state & fates) || (block & bytes).empty()) continue;
      std::atomic_thread_fence(std::memory_order_acquire);
      if (entry.state.load(std::memory_order_relaxed) == state) return Block{block, slot};
    }
    return std::nullopt;
  }

  // Where the block was freed, as in Detail::stack.
  [[nodiscard]] std::string stack(const Block& block) const {
    const StackText& text = stacks_[block.slot];
    return {text.data(), strnlen(text.data(), text.size())};
  }

  // A requester sets this with its finding, so that the target adds none for the same access.
  os::Relaxed<bool>& reported(const Block& block) { return entries_[block.slot].reported; }

 private:
  static constexpr uint64_t kSerialUnit = 8;
  using StackText = std::array<char, 1024>;

  struct Entry {
    std::atomic<uint64_t> state;  // The serial number, above the Fate. 0 if the entry is empty.
    os::Relaxed<uintptr_t> begin;
    os::Relaxed<uintptr_t> end;
    os::Relaxed<bool> reported;
    os::Relaxed<bool> forgotten;
  };

  os::Relaxed<uint64_t> count_;
  std::array<Entry, kEntries> entries_;
  std::array<StackText, kEntries> stacks_;
};

}  // namespace hv::check
