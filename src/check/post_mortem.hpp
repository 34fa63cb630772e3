// What a process leaves for the collector to show only if the command fails: the waits that were
// still going on, and what chaos did last. It is in shared memory, so it survives any ending.
#pragma once

#include <memory>
#include <mutex>

#include <array>
#include <atomic>
#include "check/finding.hpp"
#include "check/tally.hpp"
#include "check/trace_record.hpp"

namespace hv::check {

// The layout that a process and the collector share. It starts as zeros.
struct PostMortem {
  static constexpr size_t kMostHangs = 16;
  static constexpr size_t kChaosKinds = 16;

  struct Entry {
    // When the entry last applied, on os::Clock; 0 while it is unused or being written.
    std::atomic<int64_t> time;
    uint32_t size;
    std::array<char, (32 << 10) - 12> finding;  // As Finding::encode() gives it.
  };

  std::array<Entry, kMostHangs> hangs;
  std::array<Entry, kChaosKinds> chaos;  // The latest act of each kind.
};

// Where the PostMortem is in a process's memfd.
constexpr size_t kPostMortemOffset = sizeof(Tally) + sizeof(TraceRing);

// Stands for a wait that may never end. Release it if the wait does end.
using Hang = std::shared_ptr<void>;

// Writes a process's PostMortem. Thread-safe, and its mutex comes after all others.
class PostMortemWriter {
 public:
  // Until this is called, the writer does nothing. Earlier memory must stay mapped.
  void attach(PostMortem& shared);

  // Null if there is no room.
  Hang add_hang(const Finding& finding);
  // Returns false if the kind's entry is about another place, and so needs add_chaos().
  bool repeat_chaos(size_t kind, uint32_t place);
  void add_chaos(size_t kind, uint32_t place, const Finding& finding);

 private:
  std::mutex mutex_;
  PostMortem* shared_ = nullptr;
  std::array<uint32_t, PostMortem::kChaosKinds> places_{};
};

}  // namespace hv::check
