#include "rpma/cq.hpp"

#include <endian.h>

namespace hostverbs::internal {
namespace {

// Acknowledging takes a mutex, and nothing but the CQ's destruction waits for it.
constexpr unsigned kEventsPerAcknowledgement = 64;
// Shorter than a tick, so that each tick finds a probe due.
constexpr Timeout kProbeInterval = Ticker::kInterval / 2;

int clamped(uint64_t size) { return static_cast<int>(std::min<uint64_t>(size, INT_MAX)); }

Completion typed(const ibv_wc& wc, Operation operation) {
  const bool ok = wc.status == IBV_WC_SUCCESS;
  const bool received = ok && (wc.opcode & IBV_WC_RECV);
  const bool immediate = received && (wc.wc_flags & IBV_WC_WITH_IMM);
  return {.context = wc.wr_id,
          .operation = operation,
          .status = wc.status,
          .length = received || (ok && operation == Operation::kRead) ? wc.byte_len : 0,
          .immediate = immediate ? std::optional(be32toh(wc.imm_data)) : std::nullopt,
          .qp_number = wc.qp_num,
          .vendor_error = wc.vendor_err};
}

// A reply's immediate is the status that the FLUSH verb would have had.
ibv_wc_status status_of(const ibv_wc& reply) {
  if (reply.status != IBV_WC_SUCCESS) return reply.status;
  if (reply.opcode != IBV_WC_RECV || !(reply.wc_flags & IBV_WC_WITH_IMM))
    return IBV_WC_BAD_RESP_ERR;
  const uint32_t status = be32toh(reply.imm_data);
  return status <= IBV_WC_GENERAL_ERR ? static_cast<ibv_wc_status>(status) : IBV_WC_BAD_RESP_ERR;
}

}  // namespace

CompChannel::CompChannel(std::shared_ptr<Domain> domain, bool shared)
    : domain_(std::move(domain)),
      channel_(own(ibv_create_comp_channel(domain_->pd->context), "ibv_create_comp_channel")),
      shared_(shared) {}

void CompChannel::add_ticker(Cq& cq) {
  ticker_.emplace(channel_->fd);
  ticked_ = &cq;
}

Cq* CompChannel::take_event(bool may_sleep) {
  if (ticker_) {
    const Ticker::Woken woken = ticker_->wait(may_sleep);
    if (woken != Ticker::Woken::kByEvent)
      return woken == Ticker::Woken::kByTick ? ticked_ : nullptr;
  }
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  if (ibv_get_cq_event(get(), &cq, &context) != 0) {
    if (nothing_to_read()) return nullptr;
    fail_call("ibv_get_cq_event", errno);
  }
  static_cast<Cq*>(context)->event_taken();
  return static_cast<Cq*>(context);
}

Cq::Cq(std::shared_ptr<CompChannel> channel, uint64_t size)
    : channel_(std::move(channel)),
      cq_(own(ibv_create_cq(channel_->get()->context, clamped(size), this, channel_->get(), 0),
              "ibv_create_cq")) {
  arm();
}

Cq::~Cq() { ibv_ack_cq_events(get(), unacknowledged_ % kEventsPerAcknowledgement); }

void Cq::event_taken() {
  if (++unacknowledged_ % kEventsPerAcknowledgement == 0) {
    ibv_ack_cq_events(get(), kEventsPerAcknowledgement);
  }
  arm();
}

size_t Cq::fetch(std::span<ibv_wc> completions) {
  // Only probes are posted behind a flush request, so the device has no other completion to give.
  if (request_) [[unlikely]]
    return finish_request(completions[0]) ? 1 : 0;
  const int count = ibv_poll_cq(get(), clamped(completions.size()), completions.data());
  if (count < 0) fail(Errc::kProvider, "ibv_poll_cq failed");
  return count;
}

void Cq::take_replies(ibv_qp* qp, std::shared_ptr<Cq> replies) {
  channel_->add_ticker(*this);
  requester_ = qp;
  replies_ = std::move(replies);
}

void Cq::forget_requests() {
  const std::lock_guard held(requester_lock_);
  requester_ = nullptr;
  channel_->tick(false);
}

[[gnu::noinline]] void Cq::await_reply(const ibv_wc& request) {
  request_ = request;
  probe_ = {};
  probe_due_ = std::chrono::steady_clock::now() + kProbeInterval;
  channel_->tick(true);
}

// Completes the flush request once its reply has come. A request or a probe that could not be sent
// has failed the QP, so the reply's receive then completes too, as flushed.
[[gnu::noinline]] bool Cq::finish_request(ibv_wc& wc) {
  if (!request_ || !collect_probe()) return false;
  ibv_wc reply;
  if (replies_->fetch({&reply, 1}) == 0) return probe_if_due(), false;
  channel_->tick(false);
  wc = *request_;
  request_.reset();
  slots_.find(wc)->awaits_reply = false;
  if (wc.status == IBV_WC_SUCCESS) {
    const bool died = reply.status == IBV_WC_WR_FLUSH_ERR && probe_.status != IBV_WC_SUCCESS;
    wc.status = died ? probe_.status : status_of(reply);
    if (died) wc.vendor_err = probe_.vendor_err;
  }
  request_failed_ = wc.status != IBV_WC_SUCCESS;
  return true;
}

// False while a probe is in flight. It holds a slot that SendSlots does not count.
bool Cq::collect_probe() {
  if (!probing_) return true;
  const int count = ibv_poll_cq(get(), 1, &probe_);
  if (count < 0) fail(Errc::kProvider, "ibv_poll_cq failed");
  probing_ = count == 0;
  return !probing_;
}

// Only a request tells a QP that its peer has gone, and no event need come from a host that is
// down. A probe is an empty write, which the target's device answers without its program.
void Cq::probe_if_due() {
  const auto now = std::chrono::steady_clock::now();
  if (now < probe_due_ || probe_.status != IBV_WC_SUCCESS) return;
  const std::lock_guard held(requester_lock_);
  if (!requester_) return;
  ibv_send_wr write{.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
  ibv_send_wr* refused = nullptr;
  check(ibv_post_send(requester_, &write, &refused), "ibv_post_send");
  probing_ = true;
  probe_due_ = now + kProbeInterval;
}

// Consumes a completion if it is for the library alone, and says whether it was.
bool Cq::absorb(const ibv_wc& wc, const SendSlot* slot) {
  if (!slot) return false;
  if (slot->awaits_reply) [[unlikely]] {
    await_reply(wc);
    return true;
  }
  if (slot->shown == Shown::kAlways) [[likely]]
    return false;
  if (slot->shown == Shown::kOnError && wc.status != IBV_WC_SUCCESS) return false;
  slots_.free_through(wc);
  return true;
}

// Puts the caller's context into a completion, in place of our wr_id.
Operation Cq::hand_over(ibv_wc& wc, const SendSlot* slot) {
  if (!slot) {
    const bool write = wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM;
    return write ? Operation::kReceiveWrite : Operation::kReceive;
  }
  const SendSlot taken = *slot;
  slots_.free_through(wc);
  wc.wr_id = taken.context;
  return taken.operation;
}

bool Cq::poll(ibv_wc& wc, Operation& operation) {
  const BiasedLock::Guard held(lock_);
  const SendSlot* slot = nullptr;
  if (early_.empty()) [[likely]] {
    do {
      if (fetch({&wc, 1}) == 0) return false;
      slot = slots_.find(wc);
    } while (absorb(wc, slot));
  } else {
    slot = take_early(wc);
  }
  operation = hand_over(wc, slot);
  return true;
}

[[gnu::noinline]] size_t Cq::poll(std::span<ibv_wc> completions, Operation* operations) {
  const BiasedLock::Guard held(lock_);
  size_t count = 0;
  const auto keep = [&](const SendSlot* slot) {
    const Operation operation = hand_over(completions[count], slot);
    if (operations) operations[count] = operation;
    ++count;
  };
  while (count < completions.size()) {
    if (!early_.empty()) [[unlikely]] {
      keep(take_early(completions[count]));
      continue;
    }
    const auto room = completions.subspan(count);
    const size_t fetched = fetch(room);
    for (const ibv_wc& wc : room.first(fetched)) {
      const SendSlot* slot = slots_.find(wc);
      if (absorb(wc, slot)) continue;
      if (&wc != &completions[count]) completions[count] = wc;
      keep(slot);
    }
    // Poll again after a full batch, which may have been mostly our own completions, or while a
    // flush's reply may have arrived.
    if (fetched == 0 || (fetched < room.size() && !request_)) break;
  }
  return count;
}

[[gnu::noinline]] const SendSlot* Cq::take_early(ibv_wc& wc) {
  const Early early = early_.front();
  early_.pop_front();
  wc = early.wc;
  return early.send ? slots_.find(wc) : nullptr;
}

// Takes one completion from the device, if it has one.
bool Cq::look_ahead() {
  ibv_wc wc;
  if (fetch({&wc, 1}) == 0) return false;
  const SendSlot* slot = slots_.find(wc);
  if (!absorb(wc, slot)) early_.push_back({wc, slot != nullptr});
  return true;
}

bool Cq::has_completion() {
  const BiasedLock::Guard held(lock_);
  while (early_.empty()) {
    if (!look_ahead()) return false;
  }
  return true;
}

bool Cq::reclaim() {
  const BiasedLock::Guard held(lock_);
  while (early_.empty() || !early_.back().send) {
    if (slots_.has_room() || !look_ahead()) return true;
  }
  return false;
}

}  // namespace hostverbs::internal

namespace hostverbs::rpma {

using namespace internal;

[[gnu::flatten]] std::optional<Completion> CompletionQueue::poll() {
  ibv_wc wc;
  Operation operation{};
  if (!state().poll(wc, operation)) return std::nullopt;
  return typed(wc, operation);
}

size_t CompletionQueue::poll(std::span<Completion> completions) {
  constexpr size_t kBatch = 16;
  std::array<ibv_wc, kBatch> wcs;
  std::array<Operation, kBatch> operations;
  size_t count = 0;
  size_t got = 0;
  do {
    got =
        state().poll({wcs.data(), std::min(kBatch, completions.size() - count)}, operations.data());
    for (size_t i = 0; i < got; ++i) completions[count++] = typed(wcs[i], operations[i]);
  } while (got == kBatch);
  return count;
}

[[gnu::flatten]] size_t CompletionQueue::poll(std::span<ibv_wc> completions) {
  if (completions.size() != 1) [[unlikely]]
    return state().poll(completions, nullptr);
  Operation unused{};
  return state().poll(completions[0], unused) ? 1 : 0;
}

bool CompletionQueue::wait(Timeout timeout) {
  Cq& cq = state();
  CompChannel& channel = *cq.channel();
  if (channel.shared()) fail(Errc::kSharedChannel, "the CQ shares its connection's descriptor");
  if (timeout == kOneEvent) return channel.take_event() != nullptr;
  return channel.wait(timeout, [&] { return cq.has_completion(); });
}

std::optional<Completion> CompletionQueue::next(Timeout timeout) {
  for (;;) {
    if (auto completion = poll()) return completion;
    if (!wait(timeout)) return std::nullopt;
  }
}

int CompletionQueue::fd() const { return state().channel()->fd(); }

}  // namespace hostverbs::rpma
