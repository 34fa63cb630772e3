#include "check/heap_quarantine.hpp"

#include <pthread.h>

namespace hv::check {
namespace {

constexpr uint64_t kMostHeldBytes = 64 << 20;
// Leaves room in the ring for other threads' frees, until each has taken the excess.
constexpr uint64_t kMostHeldBlocks = FreeLog::kEntries - 24;
// Every malloc looks at so many of the newest blocks.
constexpr uint64_t kReusedBlocks = 8;

// Whether an allocation of `size` bytes could have given this block. glibc adds at most a few
// words, and a shareable block is whole pages.
bool suits(os::Range block, size_t size) {
  constexpr size_t kMostSlack = 64;
  return block.size() >= size &&
         (block.size() - size < kMostSlack || block.size() == os::page_ceiling(size));
}

}  // namespace

HeapQuarantine& HeapQuarantine::get(bool reuses) {
  // A child abandons its parent's quarantine, whose lock may be held. Relaxed: it has one thread.
  [[maybe_unused]] static const int registered = pthread_atfork(
      nullptr, nullptr, [] { mr::the_quarantine.store(nullptr, std::memory_order_relaxed); });
  // Keeps leak checkers content with the abandoned ones.
  static auto* const all = new std::vector<HeapQuarantine*>;
  if (!mr::quarantine()) {
    // Release: the object is constructed. Pairs with mr::quarantine().
    mr::the_quarantine.store(all->emplace_back(new HeapQuarantine(reuses)),
                             std::memory_order_release);
  }
  return *all->back();
}

void HeapQuarantine::attach(FreeLog& log) {
  const std::lock_guard held(lock_);
  log_ = &log;
}

void HeapQuarantine::detach(const FreeLog& log) {
  const std::lock_guard held(lock_);
  if (log_ == &log) log_ = nullptr;
}

void HeapQuarantine::forget(os::Range bytes) {
  const std::lock_guard held(lock_);
  if (log_) log_->forget(bytes);
}

HeapQuarantine::Verdict HeapQuarantine::hold(os::Range block) try {
  const std::string stack = stacks_.text(stacks_.here());
  const std::lock_guard held(lock_);
  for (uint64_t serial = oldest_; serial < next_; ++serial) {
    if (blocks_[serial % blocks_.size()] != block) continue;
    release(serial);
    return Verdict::kFreedTwice;
  }
  return add(block, FreeLog::kHeld, stack) ? Verdict::kHeld : Verdict::kDeclined;
} catch (const std::bad_alloc&) {
  return Verdict::kDeclined;
}

void HeapQuarantine::note_unmapping(os::Range block) try {
  const std::string stack = stacks_.text(stacks_.here());
  const std::lock_guard held(lock_);
  add(block, FreeLog::kUnmapped, stack);
} catch (const std::bad_alloc&) {
  // A finding on these pages then lacks the stack of the free.
}

bool HeapQuarantine::add(os::Range block, FreeLog::Fate fate, std::string_view stack) {
  if (!log_ || next_ - oldest_ == blocks_.size()) return false;
  log_->add(next_, block, fate, stack);
  if (fate == FreeLog::kHeld) {
    blocks_[next_ % blocks_.size()] = block;
    held_bytes_.add(block.size());
  }
  ++next_;
  return true;
}

void* HeapQuarantine::release(uint64_t serial) {
  const os::Range block = std::exchange(blocks_[serial % blocks_.size()], {});
  held_bytes_ = held_bytes_ - block.size();
  if (log_) log_->release(serial);
  return block.data();
}

void* HeapQuarantine::take_excess() {
  const std::lock_guard held(lock_);
  while (oldest_ < next_ && blocks_[oldest_ % blocks_.size()].empty()) ++oldest_;
  if (next_ - oldest_ <= kMostHeldBlocks && held_bytes_ <= kMostHeldBytes) return nullptr;
  return release(oldest_++);
}

void* HeapQuarantine::take_for_reuse(size_t size) {
  if (!reuses_ || held_bytes_ == 0 || size == 0) return nullptr;
  const std::lock_guard held(lock_);
  for (uint64_t serial = next_; serial > oldest_ && next_ - serial < kReusedBlocks; --serial) {
    if (suits(blocks_[(serial - 1) % blocks_.size()], size)) return release(serial - 1);
  }
  return nullptr;
}

}  // namespace hv::check
