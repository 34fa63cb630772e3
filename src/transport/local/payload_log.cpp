#include "transport/local/payload_log.hpp"

namespace hv::transport {

using namespace std::chrono_literals;
using shm::Consumption;

void PayloadLog::begin(const QpView& target) {
  consumption_ = &target.consumption;
  generation_ = target.word.generation();
  clear();
  asked_for_ = 0;
  lose_track(target.progress.produced);  // Our own QP may have been reset since it sent those.
}

void PayloadLog::clear() {
  end_ = room_.get();
  unknown_ = in_hull_ = 0;
  hull_ = {};
}

void PayloadLog::trim() {
  // Acquire: the payloads up to `consumed` are in place. Pairs with the release in
  // Scatter::consume().
  const uint64_t consumed = consumption_->consumed.load(std::memory_order_acquire);
  if (unknown_ <= consumed) unknown_ = 0;
  if (entries().empty() || entries().front().number > consumed) return;
  end_ = std::copy(std::ranges::upper_bound(room_.get(), end_, consumed, {}, &Entry::number), end_,
                   room_.get());
  in_hull_ = 0;
  hull_ = {};
}

[[gnu::noinline]] bool PayloadLog::grow() {
  // Each trim() takes a cache line from the target, so a stream gets room for this many entries.
  constexpr size_t kUsual = 128;
  const os::InLibrary in_library;
  trim();
  const size_t room = limit_ - room_.get();
  if ((room < kUsual || 2 * entries().size() > room) && room < 2 * kMaxDepth) {
    const size_t wanted = std::max<size_t>(2 * room, 8);
    if (std::unique_ptr<Entry[]> larger(new (std::nothrow) Entry[wanted]); larger) {
      end_ = std::ranges::copy(entries(), larger.get()).out;
      room_ = std::move(larger);
      limit_ = room_.get() + wanted;
    }
  }
  return has_room();
}

[[gnu::noinline]] bool PayloadLog::search(os::Range bytes) {
  // Past this many entries, having the payloads placed is cheaper than a search for each request.
  constexpr size_t kLongestSearch = 256;
  for (; in_hull_ < entries().size(); ++in_hull_) hull_ = hull_ | entries()[in_hull_].bytes();
  if (unknown_ == 0 && (hull_ & bytes).empty()) return false;
  trim();
  return unknown_ != 0 || entries().size() > kLongestSearch ||
         std::ranges::any_of(entries(),
                             [&](const Entry& entry) { return !(entry.bytes() & bytes).empty(); });
}

bool PayloadLog::settle(const QpView& target, shm::Hazard& hazard) {
  const uint64_t last = std::max(unknown_, entries().empty() ? 0 : entries().back().number);
  // Acquire: as in trim().
  const auto placed = [&] {
    return consumption_->consumed.load(std::memory_order_acquire) >= last;
  };
  bool settled = placed();
  if (!settled && asked_for_ != last && !(settled = os::spin_until(placed, 2us))) {
    asked_for_ = last;
    next_look_ = os::Clock::now() + 1ms;
    target.owner.notify({verbs::WakeUp::Kind::kPayloads, target.cq().cq()});
    settled = os::spin_until(placed, 30us);
  } else if (!settled && unknown_ == 0 && os::Clock::now() >= next_look_) {
    settled = take_over(target, hazard);
    next_look_ = os::Clock::now() + 1ms;
  }
  if (settled) clear();
  return settled;
}

// Places the payloads for a target that is stopped. shm::Consumption describes the protocol.
bool PayloadLog::take_over(const QpView& target, shm::Hazard& hazard) {
  const Owner& owner = target.owner;
  if (owner.is_this_process() || owner.peer()->side().refuses_calls) return false;
  os::CopyGuard& guard = consumption_->guard;
  // Only this requester sets the flag. Seq_cst: either CopyGuard::announce() sees the new word, or
  // we see its count in `unguarded`.
  uint64_t word = Consumption::begun(guard.word.load(std::memory_order_relaxed));
  uint64_t placed = Consumption::placed(word);
  guard.word.store(word, std::memory_order_seq_cst);
  bool all = owner.peer()->is_stopped() && guard.unguarded.load(std::memory_order_seq_cst) == 0;
  trim();
  for (const Entry* entry = room_.get(); all && entry != end_; ++entry) {
    if (entry->number <= placed) continue;
    Pieces pieces;
    if (entry->length > 0)
      pieces.add({entry->address, const_cast<std::byte*>(entry->source), entry->length});
    all = owner.by_system_call({.opcode = IBV_WR_SEND}, pieces, hazard) == 0;
    if (all) placed = entry->number;
  }
  // At least release: the payloads are in place. Pairs with the acquires in verbs::Scatter. The
  // exchange fails if we were stopped in turn, and the target has resumed and placed them itself.
  return guard.word.compare_exchange_strong(word, Consumption::ended(word, placed)) && all &&
         !hazard.cancelled();
}

}  // namespace hv::transport
