#include "queue/completion_ring.hpp"

#include <bit>

#include "base/qp_number.hpp"

namespace hv::queue {
namespace {

// How many producers can be stopped between claim and publish without holding up the others.
constexpr uint32_t kMaxParked = 256;
// A private queue of up to this length is searched faster than it is indexed.
constexpr uint32_t kShortQueue = 64;

}  // namespace

CompletionRing::Storage::Storage(os::Segment& segment, uint32_t wanted, uint32_t most)
    : order(static_cast<unsigned>(std::bit_width(wanted - 1))),
      capacity(std::min(uint32_t{1} << order, most)),
      header(segment, sizeof(CqHeader)),
      entries(segment, sizeof(CqRingEntry) << order),
      completions(std::make_unique_for_overwrite<Completion[]>(size_t{2} << order)) {}

CompletionRing::CompletionRing(Storage storage, uint32_t cq, uint32_t channel)
    : storage_(std::move(storage)), cq_(cq), channel_(channel) {
  parked_.reserve(kMaxParked);
  open_ring();
}

void CompletionRing::open_ring() {
  header_ = storage_.header.as<CqHeader>();
  header().entries = storage_.entries.offset();
  header().order = storage_.order;
  header().cq = cq_;
  header().channel = channel_;
  entries_ = storage_.entries.as<CqRingEntry>();
  mask_ = (uint64_t{1} << storage_.order) - 1;
  completions_mask_ = 2 * size() - 1;
  // Zeroed entries show lap 0, so we start in lap 1.
  header().tail = head_ = size();
  lazy_limit_ = lazy_limit_due_ = 0;
  publish_limit();
}

bool CompletionRing::park(uint64_t claim) {
  // Park only if a later entry has been claimed, since otherwise waiting holds nobody up. Relaxed:
  // that claim is only a hint, and the release of the next limit publishes kParked.
  const uint64_t later = entry_at(head_ + 1).claim.load(std::memory_order_relaxed);
  if (Claim::position(later) != head_ + 1 || parked_.size() == kMaxParked) return false;
  entry_at(head_).claim.fetch_or(Claim::kParked, std::memory_order_relaxed);
  parked_.push_back(claim);
  irregular_ = true;
  return true;
}

void CompletionRing::release_parked(uint64_t claim) {
  // Release: the entry has been read. Pairs with the acquire in CqRing::claim().
  entry_at(Claim::position(claim)).claim.fetch_and(~Claim::kParked, std::memory_order_release);
}

void CompletionRing::forget(Token token) {
  std::erase_if(parked_, [&](uint64_t claim) {
    if (Claim::token(claim) != token) return false;
    release_parked(claim);
    return true;
  });
  note_regularity();
  // The dead producer's other unfinished claims lie ahead of the head. Relaxed: nobody else writes
  // them.
  for (uint64_t position = head_; position < head_ + size(); ++position) {
    const uint64_t claim = entry_at(position).claim.load(std::memory_order_relaxed);
    if (Claim::position(claim) != position) break;
    if (Claim::token(claim) == token && !is_ready(position)) {
      entry_at(position).claim.fetch_or(Claim::kVoid, std::memory_order_relaxed);
    }
  }
}

void CompletionRing::purge_qp(uint16_t qp, const std::function<void(const Completion&)>& removed) {
  if (count_ <= kShortQueue || !index_all()) {
    return purge([&](const Completion& completion) {
      return index_of(completion.cqe.qp_tag) == qp && (removed(completion), true);
    });
  }
  index_.purge(qp, [&](uint32_t place) { removed(at(front_ + place)); });
  pass_holes();
  // Holes must leave room in the private queue for a full ring. Compacting only at a quarter keeps
  // the cost amortized.
  index_.waste() > count_ / 4 ? close_holes() : publish_limit();
}

// Extends the index over the whole private queue. False if memory is short.
bool CompletionRing::index_all() try {
  while (index_.size() < count_) index_.add(index_of(at(front_ + index_.size()).cqe.qp_tag));
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

[[gnu::noinline]] void CompletionRing::pass_oldest() {
  if (index_.size() == 0) return;
  index_.pass();
  pass_holes();
}

void CompletionRing::pass_holes() {
  for (; index_.is_hole(0); index_.pass()) {
    ++front_;
    count_ = count_ - 1;
  }
  note_regularity();
}

void CompletionRing::close_holes() {
  purge([](const Completion&) { return false; });
}

void CompletionRing::arm(Arm arm, uint8_t bit) {
  // A parked CQE has an earlier position than the head, and has yet to be taken in.
  const uint64_t first = parked_.empty() ? uint64_t{head_} : Claim::position(parked_.front());
  header().arming.store({static_cast<uint32_t>(first), ++arm_serial_, bit, arm},
                        std::memory_order_relaxed);
  // Pairs with the fence in CqRing::wake(): either the producer sees the ring armed, or the caller
  // sees its CQE.
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

void CompletionRing::close(bool closed) {
  // Seq_cst: either a producer sees this in CqRing::closed(), or the caller's grace period sees the
  // producer's hazard pointer.
  header().closed.store(closed, std::memory_order_seq_cst);
}

void CompletionRing::resize(Storage& storage) {
  close_holes();
  const uint32_t kept = count();
  assert(kept <= storage.capacity);
  for (uint32_t i = 0; i < kept; ++i) storage.completions[i] = at(front_ + i);
  front_ = 0;
  parked_.clear();
  irregular_ = false;
  std::swap(storage_, storage);
  open_ring();
}

}  // namespace hv::queue
