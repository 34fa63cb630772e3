#include "verbs/channel.hpp"

#include <bit>

namespace hv::verbs {
namespace {

// A sender adds its bit within microseconds of claiming it, unless it has been stopped or killed.
constexpr os::Duration kOverdue = std::chrono::milliseconds(1);

}  // namespace

Channel::Channel(Context& opened)
    : ibv_comp_channel{opened.handle()},
      Object(opened, kKind),
      number_(++driver().objects.channels_made),
      table_entry_(driver().objects.channels, number_, this) {
  fd = eventfd_.get();
}

Channel::~Channel() { driver().peers().broadcast({WakeUp::Kind::kChannelGone, number_}); }

void Channel::enqueue(Source* source) {
  if (!source || source->closed) return;
  try {
    queue_.push_back(source);
  } catch (const std::bad_alloc&) {
    // The kernel, too, drops an event for which it has no memory.
  }
}

void Channel::take_in(uint64_t bits) {
  if (bits & 1) signalled_ = false;
  for (bits &= lent_ & ~uint64_t{1}; bits != 0; bits &= bits - 1) {
    const int bit = std::countr_zero(bits);
    enqueue(std::exchange(loans_[bit], {}).source);
    lent_ &= ~(uint64_t{1} << bit);
  }
}

void Channel::signal_queue() {
  if (!queue_.empty() && !std::exchange(signalled_, true)) eventfd_.add(1);
}

// Not instrumented, since a thread's cancellation in read() would leave this frame poisoned for
// ASan.
[[gnu::no_sanitize_address]] Cq* Channel::next_event() {
  while (const uint64_t bits = eventfd_.read()) {
    const os::InLibrary in_library;
    const std::lock_guard lock(mutex_);
    take_in(bits);
    if (queue_.empty()) continue;
    Source& source = *queue_.front();
    queue_.pop_front();
    ++source.unacknowledged;
    signal_queue();
    return source.cq;
  }
  return nullptr;
}

bool Channel::has_events() {
  const std::lock_guard lock(mutex_);
  return !queue_.empty();
}

uint8_t Channel::lend_bit(Source& source) {
  const std::lock_guard lock(mutex_);
  const unsigned bit = std::countr_one(lent_);
  if (bit >= kBits) return 0;
  lent_ |= uint64_t{1} << bit;
  loans_[bit] = {&source};
  return static_cast<uint8_t>(bit);
}

void Channel::return_bit(Source& source, uint8_t bit) {
  const std::lock_guard lock(mutex_);
  if (bit >= kBits || loans_[bit].source != &source) return;
  loans_[bit] = {};
  lent_ &= ~(uint64_t{1} << bit);
}

void Channel::expect_bit(Source& source, uint8_t bit) {
  const std::lock_guard lock(mutex_);
  if (bit >= kBits || loans_[bit].source != &source || std::exchange(loans_[bit].expected, true))
    return;
  loans_[bit].due = os::Clock::now() + kOverdue;
  driver().background.defer({WakeUp::Kind::kChannel, number_}, kOverdue);
}

void Channel::raise(Source& source) {
  const os::InLibrary in_library;
  const std::lock_guard lock(mutex_);
  enqueue(&source);
  signal_queue();
}

void Channel::close(Source& source) {
  const std::lock_guard lock(mutex_);
  source.closed = true;
  take_in(eventfd_.try_read());
  std::erase(queue_, &source);
  for (Loan& loan : loans_) {
    if (loan.source == &source) loan = {};
  }
  signal_queue();
}

void Channel::attend() {
  const std::lock_guard lock(mutex_);
  const os::Instant now = os::Clock::now();
  const auto first_due = [&] { return std::ranges::min(loans_, {}, &Loan::due).due; };
  if (first_due() <= now) take_in(eventfd_.try_read());
  for (Loan& loan : loans_) {
    if (loan.due > now) continue;
    // The bit stays lent. If it comes after all, the program gets an event with no CQE behind it,
    // which verbs allow.
    loan.due = os::kNever;
    enqueue(loan.source);
  }
  signal_queue();
  if (const os::Instant due = first_due(); due != os::kNever)
    driver().background.defer({WakeUp::Kind::kChannel, number_}, due - now);
}

}  // namespace hv::verbs
