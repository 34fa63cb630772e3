#include "transport/local/flights.hpp"

namespace hv::transport {
namespace {

using namespace std::chrono_literals;

// A QP books about this much of a link's time at once, so that the QPs which share it take turns.
constexpr uint64_t kBurstsPerSecond = 1000;
// A rate counts these with each packet's payload, as on the wire: the BTH and the ICRC.
constexpr uint64_t kHeaderBytes = 16;
// How soon a loss that no NAK reports is made good, as by the wire's shortest RTO.
constexpr os::Duration kRetransmitTimeout = 4ms;
constexpr os::Duration kBusyPause = 100us;

// Programs expect such a WR's completion before that of the reply to it. The peer writes the
// reply's CQE itself, however late our threads are, so the WR must complete as it is executed.
bool completes_on_arrival(const ibv_send_wr& wr) {
  return is_send(wr.opcode) || has_immediate(wr.opcode);
}

}  // namespace

Outcome Flights::execute(const ibv_send_wr& oldest, bool asleep) {
  const os::Instant now = os::Clock::now();
  oldest_ = &oldest;
  if (listed_ == 0) flight(listed_++) = {.posted = now};
  list(now);
  book(now);
  const bool oldest_is_busy = !execute_arrived(now, asleep) && executed_ == 0;
  oldest_ = nullptr;
  if (executed_ > 0 && flight(0).completes <= now) return finish_oldest();
  if (oldest_is_busy || listed_ == 0) return Outcome::busy();
  await_next_step(now);
  return Outcome::pending();
}

void Flights::push() {
  if (listed_ == 0 || qp_.state() != IBV_QPS_RTS) return;
  const os::Instant now = os::Clock::now();
  const uint32_t before = listed_;
  list(now);
  if (listed_ == before) return;
  book(now);
  await_next_step(now);
}

void Flights::list(os::Instant now) {
  while (qp_.state() == IBV_QPS_RTS && listed_ < flights_.size()) {
    const ibv_send_wr* wr = request(listed_);
    // A datagram for the wire meets the wire's impairments, once it is the oldest WR.
    if (!wr || (qp_.type() == IBV_QPT_UD &&
                static_cast<const queue::AddressVector*>(wr->wr.ud.ah)->by_wire))
      return;
    flight(listed_++) = {.posted = now};
  }
}

// A thread that comes late books from where the QP left off, so lateness costs no throughput.
void Flights::book(os::Instant now) {
  while (booked_ < listed_ && sent_until_ <= now && !halted_) {
    const ibv_send_wr* wr = request(booked_);
    if (!wr) return;
    const std::optional<fabric::Crossing> crossing = local_.crossing_of(*wr);
    // Without a peer that is ready, the WR waits until it is the oldest, and LocalPath decides.
    if (!crossing) return void(listed_ = booked_);
    book_burst(*wr, *crossing);
  }
}

// Books some of the packets of the first WR that is not wholly booked.
void Flights::book_burst(const ibv_send_wr& wr, const fabric::Crossing& crossing) {
  Flight& next = flight(booked_);
  const bool reliable = is_reliable(qp_.type());
  const uint8_t mtu = packet_mtu(qp_.type(), qp_.attributes());
  const uint64_t length = std::min<uint64_t>(queue::total_length(wr), kMaxMessage);
  const uint32_t packets = packets_of(static_cast<uint32_t>(length), mtu);
  uint64_t burst = packets - next.booked_packets;
  if (crossing.rate != 0) {
    burst = std::clamp<uint64_t>(crossing.rate / 8 / kBurstsPerSecond / mtu_bytes(mtu), 1, burst);
  }
  // LocalPath sees to a link that passes nothing, and to the losses of UC and UD.
  uint64_t across = reliable && crossing.drop > 0 && !crossing.blocked ? 0 : burst;
  while (across < burst && !crossing.loses_packet()) ++across;

  const uint64_t sent = std::min(across + 1, burst);
  const uint64_t payload =
      std::min(sent * mtu_bytes(mtu), length - uint64_t{next.booked_packets} * mtu_bytes(mtu));
  sent_until_ = crossing.book(std::max(sent_until_, next.posted), payload + sent * kHeaderBytes,
                              wr.opcode == IBV_WR_RDMA_READ);
  next.booked_packets += static_cast<uint32_t>(across);
  if (across > 0) lost_for_ = {};
  if (across < burst) {
    const bool more_follow = next.booked_packets + 1 < packets || booked_ + 1 < listed_;
    sent_until_ += pause_after_loss(crossing, more_follow);
    if (lost_for_ < retry_budget(qp_.attributes())) return;
    next.outcome = Outcome::failed(IBV_WC_RETRY_EXC_ERR, fabric::kLossyLink);
  } else if (next.booked_packets < packets) {
    return;
  }
  next.arrives = sent_until_ + crossing.delay;
  next.completes = next.arrives + (reliable && !completes_on_arrival(wr) ? crossing.delay : 0ns);
  ++booked_;
}

// The responder NAKs a gap once, when a later packet shows it. Any other loss takes a time-out.
os::Duration Flights::pause_after_loss(const fabric::Crossing& crossing, bool more_follow) {
  const bool naked = more_follow && lost_for_ == 0ns;
  const os::Duration timeout = std::min(kRetransmitTimeout, ack_timeout(qp_.attributes()));
  const os::Duration pause = 2 * crossing.delay + (naked ? 1us : timeout);
  qp_.statistics().retries.add();
  lost_for_ += pause;
  return pause;
}

// False if a WR has arrived and has to be tried again.
bool Flights::execute_arrived(os::Instant now, bool asleep) {
  while (executed_ < booked_ && !halted_ && flight(executed_).arrives <= now) {
    // While the oldest WR can complete, the next is left to a call that may complete it too.
    if (executed_ > 0 && flight(0).completes <= now) return true;
    const ibv_send_wr* wr = request(executed_);
    if (!wr) return false;
    if (executed_ > 0 && completes_on_arrival(*wr)) {
      flight(0).completes = now;  // Completions keep their order.
      return true;
    }
    Flight& arrived = flight(executed_);
    if (arrived.outcome.done()) {
      const bool completes = executed_ == 0 && arrived.completes <= now;
      const Outcome outcome = local_.execute(
          *wr, asleep, completes ? LocalPath::Timing::kDue : LocalPath::Timing::kArrived);
      if (outcome.kind == Outcome::Kind::kBusy) return false;
      arrived.outcome = outcome;
    }
    ++executed_;
    halted_ = !arrived.outcome.done() && arrived.outcome.kind != Outcome::Kind::kCompleted;
    if (arrived.outcome.kind == Outcome::Kind::kUnanswered) arrived.completes = now;
  }
  return true;
}

Outcome Flights::finish_oldest() {
  const Outcome outcome = flight(0).outcome;
  first_ = static_cast<uint32_t>((first_ + 1) % flights_.size());
  --listed_, --booked_, --executed_;
  // The send queue counts the retry. All WRs then cross the link anew, as with go-back-N.
  if (halted_ && executed_ == 0) clear();
  return outcome;
}

void Flights::clear() {
  listed_ = booked_ = executed_ = 0;
  halted_ = false;
  sent_until_ = {};
  lost_for_ = {};
}

void Flights::await_next_step(os::Instant now) {
  os::Instant due = executed_ > 0 ? flight(0).completes : os::kNever;
  if (!halted_ && executed_ < booked_) due = std::min(due, flight(executed_).arrives);
  if (!halted_ && booked_ < listed_) due = std::min(due, sent_until_);
  qp_.sq.retry_at(now, due > now ? due : now + kBusyPause);
}

}  // namespace hv::transport
