#include "verbs/srq.hpp"

#include "verbs/qp.hpp"

namespace hv::verbs {
namespace {

queue::ReceiveQueue::Shape checked_shape(const Profile& profile, ibv_srq_attr& attr, uint32_t pd,
                                         uint32_t handle) {
  require_at_most("max_wr", attr.max_wr, profile.max_qp_wr);
  attr.max_sge = granted_sges(profile, "max_sge", attr.max_sge);
  if (attr.max_wr == 0) refuse(EINVAL, {Reason::kBelowLimit, "max_wr", 0, 1});
  return {.depth = attr.max_wr, .max_sge = attr.max_sge, .pd = pd, .srq = handle};
}

}  // namespace

uint32_t granted_sges(const Profile& profile, const char* field, uint32_t wanted) {
  require_at_most(field, wanted, profile.max_sge);
  return profile.rounds_up_caps ? std::max(wanted, 1U) : wanted;
}

[[gnu::noinline]] uint16_t mark_receive(const Driver& driver, const queue::ReceiveQueue& receives,
                                        const ibv_recv_wr& wr) {
  uint16_t mark = 0;
  driver.observers.tell(&Observer::posting, wr, mark);
  driver.observers.tell(&Observer::posting_to, receives, wr);
  return mark;
}

Srq::Srq(Context& opened, Pd& domain, ibv_srq_attr& attr, void* user_context)
    : ibv_srq{opened.handle(), user_context, &domain},
      Object(opened, kKind),
      pd_(*this, &domain),
      number_(driver().objects.srq_handles),
      table_entry_(driver().objects.srqs, number_, this),
      receives(driver().segment, checked_shape(driver().profile, attr, domain.number(), number_)) {
  handle = number_;
}

int Srq::post(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  std::unique_lock held(lock);
  const int error = post_receives(driver(), receives, wr, bad_wr);
  const bool wanted = receives.take_wanted();
  held.unlock();
  if (wanted) driver().background.announce_receives();
  return error;
}

void Srq::resize(uint32_t depth) {
  const auto close = [&](bool closed) {
    const std::lock_guard held(lock);
    // Requesters cache the WQEs' address for as long as the epoch lasts.
    driver().shared.advance_epoch();
    receives.close(closed);
  };
  const auto has_stragglers = [&] {
    const std::lock_guard control(driver().control);
    return driver().stragglers.any_at_srq(number_);
  };
  for (os::Backoff backoff; has_stragglers();) backoff.pause();  // Even of destroyed QPs.
  driver().revocation.shut_out_requesters([&](const Qp& qp) { return qp.srq() == this; }, close);
  const auto reopen = [&] { close(false), driver().peers().wake_requesters(); };
  try {
    const std::lock_guard control(driver().control);
    const std::lock_guard held(lock);
    receives.resize(driver().segment, depth);
  } catch (const std::exception&) {
    reopen();
    throw;
  }
  reopen();
}

void Srq::modify(const ibv_srq_attr& attr, int mask) {
  require_supported("srq_attr_mask", mask, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT);
  const std::lock_guard one_at_a_time(modifying_);
  ibv_srq_attr next = query();
  if (mask & IBV_SRQ_MAX_WR) next.max_wr = attr.max_wr;
  if (mask & IBV_SRQ_LIMIT) next.srq_limit = attr.srq_limit;
  checked_shape(driver().profile, next, pd_->number(), number_);
  require_at_most("srq_limit", next.srq_limit, next.max_wr);
  if (mask & IBV_SRQ_MAX_WR) resize(next.max_wr);
  if (!(mask & IBV_SRQ_LIMIT)) return;
  const std::lock_guard control(driver().control);
  attend();  // The old limit's event may still be due.
  receives.header().below_limit = 0;
  receives.header().srq_limit = attr.srq_limit;
}

ibv_srq_attr Srq::query() {
  const std::lock_guard held(lock);
  const queue::ReceiveHeader& header = receives.header();
  return {receives.shape().depth, receives.shape().max_sge,
          header.below_limit ? 0 : static_cast<uint32_t>(header.srq_limit)};
}

void Srq::attend() {
  queue::ReceiveHeader& header = receives.header();
  if (!header.below_limit || header.srq_limit == 0) return;
  header.srq_limit = 0;
  owner().raise(async_events, {{.srq = this}, IBV_EVENT_SRQ_LIMIT_REACHED});
}

void Srq::repost(const std::function<bool(queue::Token, uint32_t)>& lost) {
  const std::lock_guard held(lock);
  receives.repost(lost);
}

}  // namespace hv::verbs
