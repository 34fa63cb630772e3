#include "check/post_mortem.hpp"

#include <algorithm>
#include "os/clock.hpp"

namespace hv::check {
namespace {

using PostMortemEntry = PostMortem::Entry;

// Release: a process that is killed here has written the finding before the time.
void stamp(PostMortemEntry& entry) {
  entry.time.store(os::Clock::now().time_since_epoch().count(), std::memory_order_release);
}

// Relaxed, like clear(): the writer's mutex orders these within the process.
bool is_used(const PostMortemEntry& entry) { return entry.time.load(std::memory_order_relaxed); }
void clear(PostMortemEntry& entry) { entry.time.store(0, std::memory_order_relaxed); }

bool fill(PostMortemEntry& entry, const std::string& bytes) {
  clear(entry);
  if (bytes.size() > entry.finding.size()) return false;
  std::atomic_signal_fence(std::memory_order_seq_cst);  // No kill may find a torn entry in use.
  entry.size = static_cast<uint32_t>(bytes.copy(entry.finding.data(), bytes.size()));
  stamp(entry);
  return true;
}

}  // namespace

void PostMortemWriter::attach(PostMortem& shared) {
  const std::lock_guard held(mutex_);
  shared_ = &shared;
}

Hang PostMortemWriter::add_hang(const Finding& finding) {
  const std::string bytes = finding.encode();
  std::unique_lock held(mutex_);
  if (!shared_) return nullptr;
  auto* entry = std::ranges::find_if_not(shared_->hangs, is_used);
  if (entry == shared_->hangs.end() || !fill(*entry, bytes)) return nullptr;
  held.unlock();
  return {entry, [this](PostMortemEntry* ended) {
            const std::lock_guard again(mutex_);
            clear(*ended);
          }};
}

bool PostMortemWriter::repeat_chaos(size_t kind, uint32_t place) {
  const std::lock_guard held(mutex_);
  if (!shared_) return true;
  PostMortemEntry& entry = shared_->chaos.at(kind);
  if (!is_used(entry) || places_[kind] != place) return false;
  stamp(entry);
  return true;
}

void PostMortemWriter::add_chaos(size_t kind, uint32_t place, const Finding& finding) {
  const std::string bytes = finding.encode();
  const std::lock_guard held(mutex_);
  if (!shared_) return;
  places_.at(kind) = place;
  fill(shared_->chaos[kind], bytes);
}

}  // namespace hv::check
