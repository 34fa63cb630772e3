#include "transport/local/ring_client.hpp"

#include "transport/local/peer.hpp"

namespace hv::transport {
namespace {

using namespace std::chrono_literals;
using shm::RequestRing;

// A target that attends takes a request well within this, which is about one system call.
constexpr os::Duration kPromptly = 2us;
// Long enough for the target's background thread to wake.
constexpr os::Duration kAfterWakeUp = 40us;

}  // namespace

RingClient::RingClient(Peer& peer, os::SegmentView segment, RequestRing& ring)
    : peer_(peer),
      target_(*segment.at<shm::SegmentHeader>(0)),
      ring_(ring),
      offset_(segment.offset_of(&ring)) {}

int RingClient::execute(const MrAccess& access, Pieces& pieces, bool required) {
  std::unique_lock held(lock_, std::defer_lock);
  if (required) {
    held.lock();
  } else if (!held.try_lock() || !worth_asking()) {
    return 0;
  }
  while (!pieces.empty()) {
    if (!is_free()) return required ? EAGAIN : 0;
    post(access, pieces);
    const bool answered = await_answer(required);
    if (!answered && !required) {
      note_miss(access);
      take_back_and_wait();
    }
    if (!settle()) return held_for_caller_ = true, EINPROGRESS;
    for (const mr::Dma dma; next_ <= last_done_; ++next_) {
      const uint32_t length = posted(next_).length;
      if (fetches_) mr::copy_in_order(pieces.front().local, result_of(next_), length);
      pieces.advance(length);
    }
    if (last_done_ != last_ && (error_ != 0 || required)) return error_ != 0 ? error_ : ESRCH;
    if (!answered && !required) return 0;
  }
  backoff_ /= 2;
  if (++hits_ == 64) misses_per_wake_up_ = 1;
  return 0;
}

const std::byte* RingClient::result_of(uint64_t sequence) {
  const size_t unit = posted(sequence).unit;
  return !fetches_   ? nullptr
         : unit == 0 ? ring_.result.data()
                     : &ring_.data[unit * RequestRing::kUnit];
}

bool RingClient::is_free() {
  // At least acquire: the serving thread has finished with the old requests. Pairs with the last
  // store in RingServer::serve().
  if (maybe_serving_) maybe_serving_ = ring_.serving.load(std::memory_order_seq_cst) != 0;
  return !held_for_caller_ && !maybe_serving_;
}

// Posts as many requests as fit. The target may begin each at once.
void RingClient::post(const MrAccess& access, const Pieces& pieces) {
  const mr::Dma dma;
  next_ = last_ + 1;
  settled_ = false;
  fetches_ = is_fetch(access.opcode);
  // The ring has room for only one inline result.
  const bool may_be_inline = !fetches_ || pieces.left().size() == 1;
  size_t unit = 1;
  for (const Piece& piece : pieces.left()) {
    for (uint32_t at = 0, length = 0; at < piece.length; at += length) {
      if (last_ + 1 - next_ == shm::kMaxPieces || unit >= RequestRing::kUnits) return;
      length = std::min<uint32_t>(piece.length - at, RequestRing::kLongestRequest);
      const bool is_inline = may_be_inline && length <= shm::kInlineBytes;
      shm::RingRequest& request = ring_.request(++last_);
      posted(last_) = {length, static_cast<uint8_t>(is_inline ? 0 : unit)};
      if (!is_inline) {
        if (!fetches_)
          std::memcpy(&ring_.data[unit * RequestRing::kUnit], piece.local + at, length);
        unit += (length - 1) / RequestRing::kUnit + 1;
      } else if (is_one_instruction(access.opcode)) {
        const std::array operands{access.compare_add, access.swap};
        std::memcpy(request.bytes.data(), &operands, sizeof operands);
      } else if (!fetches_) {
        mr::copy_short(request.bytes.data(), piece.local + at, length);
      }
      request.iova = piece.iova + at;
      request.length = length;
      request.key = access.key;
      request.pd = access.pd;
      request.qp_tag = access.qp_tag;
      request.opcode = static_cast<uint8_t>(access.opcode);
      request.unit = posted(last_).unit;
      // Release: the request and its bytes. Pairs with the acquire in RingServer::serve().
      request.sequence.store(last_, std::memory_order_release);
      if (target_.active_ring != offset_) target_.active_ring = offset_;
    }
  }
}

bool RingClient::await_answer(bool required) {
  // Relaxed: settle() reads both words again, with acquire.
  const auto answered = [&] {
    return ring_.done.load(std::memory_order_relaxed) >= last_ ||
           ring_.failed.load(std::memory_order_relaxed) >= next_;
  };
  uint64_t progress = next_ - 1;
  for (unsigned rung_again = 0; !os::spin_until(answered, kPromptly);) {
    if (const uint64_t now = std::min(ring_.executed.load(std::memory_order_relaxed), last_);
        now > progress) {
      progress = now;
    } else if (target_.active_ring != offset_ && rung_again++ < 2) {
      target_.active_ring = offset_;  // Another requester has made its ring the active one.
    } else {
      if (required) peer_.notify({verbs::WakeUp::Kind::kRequests});
      return required && os::spin_until(answered, kAfterWakeUp);
    }
  }
  return true;
}

void RingClient::take_back() {
  if (taken_back_ == last_) return;
  // Seq_cst: either RingServer::serve() sees this word, or target_has_left() sees that it is
  // serving.
  ring_.guard.word.store(taken_back_ = last_, std::memory_order_seq_cst);
  maybe_serving_ = true;
  next_look_ = os::Clock::now() + 50us;
}

// After take_back(): gives nothing while the target may still execute part of the batch. Then gives
// the request that the target has executed but perhaps not counted, or 0.
std::optional<uint64_t> RingClient::target_has_left() {
  // Seq_cst, like the load of `unguarded` below: both follow the store in take_back().
  maybe_serving_ = ring_.serving.load(std::memory_order_seq_cst) != 0;
  if (!maybe_serving_ || !peer_.alive()) return 0;
  if (os::Clock::now() < next_look_) return std::nullopt;
  const bool stopped =
      peer_.is_stopped() && ring_.guard.unguarded.load(std::memory_order_seq_cst) == 0;
  next_look_ = os::Clock::now() + 1ms;
  return stopped ? ring_.receipt.read(peer_.pid()) : std::nullopt;
}

// True once the target will execute no more of the batch, and `last_done_` and `error_` say how it
// went.
bool RingClient::settle() {
  if (settled_) return true;
  last_done_ = last_;
  error_ = 0;
  // The acquires here get the requests' bytes and `error`. They pair with the releases in
  // RingServer::serve().
  if (ring_.done.load(std::memory_order_acquire) >= last_) [[likely]]
    return settled_ = true;
  const bool failed = ring_.failed.load(std::memory_order_acquire) >= next_;
  if (failed || !peer_.alive()) take_back();
  if (taken_back_ != last_) return false;
  const std::optional<uint64_t> uncounted = failed ? 0 : target_has_left();
  if (!uncounted) return false;
  const uint64_t counted = ring_.executed.load(std::memory_order_acquire);
  last_done_ = std::clamp(std::max(counted, *uncounted), next_ - 1, last_);
  if (failed) error_ = ring_.error == EFAULT ? EFAULT : ECANCELED;
  return settled_ = true;
}

void RingClient::take_back_and_wait() {
  take_back();
  // If this has to wait, the serving thread has lost its processor, or is in a page fault.
  const os::Instant end = os::Clock::now() + 10ms;
  for (os::Backoff backoff; !settle() && os::Clock::now() < end;) backoff.pause();
}

void RingClient::abandon() {
  const std::lock_guard held(lock_);
  take_back_and_wait();  // The caller may next release a receive that the requests write to.
  held_for_caller_ = false;
}

bool RingClient::worth_asking() {
  if (const uint32_t now = target_.attendance; now != attendance_) {
    attendance_ = now;
    backoff_ = to_skip_ = 0;
  }
  if (to_skip_ == 0) return true;
  --to_skip_;
  return false;
}

void RingClient::note_miss(const MrAccess& access) {
  // A dense stream of requests is worth waking the target's background thread for. If that thread
  // does not start to spin, ask ever less often.
  const os::Instant now = os::Clock::now();
  const bool dense = backoff_ >= 7 && now - last_miss_ < (backoff_ + 1) * 20us;
  if (dense && access.opcode != IBV_WR_SEND && ++misses_ >= misses_per_wake_up_) {
    misses_ = 0;
    misses_per_wake_up_ = std::min(2 * misses_per_wake_up_, 64U);
    peer_.notify({verbs::WakeUp::Kind::kRequests});
  }
  last_miss_ = now;
  hits_ = 0;
  to_skip_ = backoff_ = std::min(2 * backoff_ + 1, 255U);
}

}  // namespace hv::transport
