// Fields that other threads and processes read while they change.
#pragma once

#include <atomic>
#include <cstddef>

namespace hv::os {

// Processors fetch lines in pairs, so fields with different writers stand this far apart.
constexpr size_t kCacheLinePair = 128;

// An atomic with relaxed ordering. Each read is one load, so a value from shared memory cannot
// change between its bounds check and its use.
template <class T>
class Relaxed {
 public:
  constexpr Relaxed(T value = {}) : value_(value) {}
  operator T() const { return value_.load(std::memory_order_relaxed); }
  Relaxed& operator=(T value) {
    value_.store(value, std::memory_order_relaxed);
    return *this;
  }
  // For a counter that has one writer at a time.
  void add(T amount = 1) { *this = static_cast<T>(*this + amount); }

 private:
  std::atomic<T> value_;
};

// A field that a lock guards, and that other threads peek() at without the lock. The lock holder's
// reads are plain, so the compiler can fold them into other instructions.
template <class T>
class Published {
 public:
  operator T() const { return value_; }
  // Release: whatever the lock holder wrote before this value. Pairs with the acquire in peek().
  Published& operator=(T value) {
    std::atomic_ref(value_).store(value, std::memory_order_release);
    return *this;
  }
  [[nodiscard]] T peek() const { return std::atomic_ref(value_).load(std::memory_order_acquire); }

 private:
  mutable T value_{};
};

inline void prefetch_for_write(const void* line) {
#ifdef __x86_64__
  // The builtin becomes a read prefetch unless the whole build assumes this instruction.
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(line)));
#else
  __builtin_prefetch(line, 1);
#endif
}

}  // namespace hv::os
