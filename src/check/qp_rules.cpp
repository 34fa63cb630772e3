#include "check/qp_rules.hpp"

#include "check/cq_rules.hpp"
#include "check/list_rules.hpp"
#include "check/names.hpp"
#include "check/objects.hpp"
#include "check/path_rules.hpp"
#include "check/reasons.hpp"
#include "os/format.hpp"

namespace hv::check {

QpRules::QpRules(Checker& checker, verbs::Qp& qp)
    : checker_(checker), reporter_(checker.reporter), qp_(qp), created_(checker.here()) {
  Journal::QpEntry& entry = checker.own.journal()->qps[index_of(qp.number())];
  checker.note(entry.created, created_);
  checker.note(entry.connected, 0);
  entry.discarded_receives = 0;
  const std::lock_guard held(checker.mutex);
  // A QP with one CQ is listed under it once. Its second entry then goes under a null CQ.
  feeding_ = {
      checker.feeders.emplace(&qp.send_cq(), &qp),
      checker.feeders.emplace(&qp.recv_cq() != &qp.send_cq() ? &qp.recv_cq() : nullptr, &qp)};
}

QpRules::~QpRules() {
  const std::lock_guard held(checker_.mutex);
  for (const auto place : feeding_) checker_.feeders.erase(place);
}

QpRules::Posted* QpRules::find(uint32_t count) {
  const uint32_t place = count - retired_ - 1;
  return place < posted_.size() ? &posted_[place] : nullptr;
}

std::string QpRules::title(const SendRecord& request) {
  const std::string name = name_of(kOpcodes, request.opcode);
  return request.length == 0 ? name : os::format("{} of {}", name, counted(request.length, "byte"));
}

Detail QpRules::describe(const Posted& request, const char* label) {
  return reporter_.detail(
      label,
      os::format("wr_id {} on {}, {}", request.id, name_of_qp(qp_), describe_process(getpid())),
      "posted", request.site);
}

void QpRules::posting(const ibv_send_wr& wr, uint32_t) {
  Posted request(wr);
  request.site = checker_.here();
  request.peer_qpn = qp_.type() == IBV_QPT_UD ? wr.wr.ud.remote_qpn : qp_.attributes().dest_qp_num;
  request.signaled = qp_.sq.signals(wr);
  // In the error state a WR is only flushed, and touches no memory.
  if (qp_.state() != IBV_QPS_ERR) check_fence(request), check_read_burst(request);
  fetches_ += is_fetch(request.opcode);
  posted_.push_back(std::move(request));
}

void QpRules::check_fence(Posted& request) {
  const bool fetches = is_fetch(request.opcode);
  if (fetches_ == 0 && !fetches) return;
  bool fenced = request.fenced;
  size_t left = kLookBack;
  for (auto earlier = posted_.rbegin(); earlier != posted_.rend() && left-- > 0;
       fenced |= earlier++->fenced) {
    const bool earlier_fetches = is_fetch(earlier->opcode);
    if (!fetches && !earlier_fetches) continue;
    const os::Range local = request.shared_locally(*earlier);
    const os::Range both = local.empty() ? request.may_overtake(*earlier) : local;
    if (fenced || !earlier_fetches || both.empty()) continue;
    reporter_.report({Rule::kMissingFence, request.site}, [&] {
      return Finding{
          os::format(
              "unfenced {} touches {} at {} address {:#x} that an earlier {} may still be using",
              title(request), counted(both.size(), "byte"), local.empty() ? "remote" : "local",
              both.begin, name_of(kOpcodes, earlier->opcode)),
          {describe(request), describe(*earlier, "earlier"),
           help("set IBV_SEND_FENCE, or poll the earlier request's completion first")}};
    });
    if (fetches) return;
    fenced = true;
  }
}

// With the limits as they are, an adapter sends all of these reads at once.
void QpRules::check_read_burst(const Posted& request) {
  if (!is_fetch(request.opcode) || request.fenced || !peer_ || fetches_ == 0) return;
  const shm::QpRecord& target = peer_->qp(request.peer_qpn);
  const unsigned served = target.max_dest_rd_atomic;
  const unsigned issued = qp_.attributes().max_rd_atomic;
  if (issued <= served || served == 0 || fetches_ < served || target.dest_qpn != qp_.number())
    return;
  // A fence waits for the fetches before it.
  unsigned in_flight = 1;
  size_t left = kLookBack;
  for (auto earlier = posted_.rbegin(); earlier != posted_.rend() && left-- > 0; ++earlier) {
    in_flight += is_fetch(earlier->opcode);
    if (earlier->fenced) break;
  }
  if (in_flight <= served) return;
  reporter_.report({Rule::kRdAtomicMismatch, request.site}, [&] {
    return Finding{os::format("{} reads and atomics may be in flight, as max_rd_atomic is {}, and "
                              "the peer's max_dest_rd_atomic is only {}",
                              in_flight, issued, served),
                   {describe(request),
                    peer_->describe_qp("peer", request.peer_qpn),
                    {"result", "it works here; hardware may give IBV_WC_REM_INV_REQ_ERR"},
                    help(kReadDepthRemedy)}};
  });
}

void QpRules::received(const queue::Cqe&) { receives_.add(); }

void QpRules::polled(const queue::Completion& completion, ibv_wc&) {
  if (completion.is_receive()) {
    receives_polled_.add();
    return check_receive(completion);
  }
  for (; retired_ != completion.send_count && !posted_.empty(); ++retired_) {
    fetches_ -= is_fetch(posted_.front().opcode);
    posted_.pop_front();
  }
}

void QpRules::event_fetched(ibv_event_type event) {
  if (event == IBV_EVENT_QP_LAST_WQE_REACHED) last_wqe_fetched_ = true;
}

void QpRules::discarded(const queue::Completion& completion) {
  ++(completion.is_receive() ? purged_receives_ : purged_sends_);
  lost_receives_ += completion.is_receive() && completion.cqe.status == IBV_WC_WR_FLUSH_ERR;
}

void QpRules::check_srq_receives(Site site) {
  const uint32_t unpolled = receives_ - receives_polled_;
  if (!qp_.base()->srq || qp_.type() == kXrcSrqType || unpolled == 0 || last_wqe_fetched_) return;
  reporter_.report({Rule::kSrqLastWqe, site}, [&] {
    return Finding{
        os::format("a QP on an SRQ is destroyed with {}, before its last-WQE event; the program "
                   "never gets those buffers back",
                   counted(unpolled, "unpolled receive")),
        {reporter_.detail("qp", os::format("{}, {}", name_of_qp(qp_), describe_process(getpid())),
                          "destroyed", site),
         help("move the QP to ERR, wait for IBV_EVENT_QP_LAST_WQE_REACHED, and poll until the CQ "
              "is empty")}};
  });
}

void QpRules::emptied(bool destroyed) {
  forget_partial_posts();
  const Site site = checker_.here();
  if (destroyed) check_srq_receives(site);
  receives_polled_ = uint32_t{receives_};

  if (&qp_.recv_cq() == &qp_.send_cq()) purged_sends_ += std::exchange(purged_receives_, 0);
  for (const auto& [cq, count] :
       {std::pair(&qp_.send_cq(), purged_sends_), {&qp_.recv_cq(), purged_receives_}}) {
    if (count > 0) CqRules::of(*cq).purged(qp_.number(), count, destroyed, has_connected_, site);
  }
  Journal::QpEntry& entry = checker_.own.journal()->qps[index_of(qp_.number())];
  checker_.note(entry.reset, site);
  entry.discarded_receives = lost_receives_;
  entry.max_rd_atomic.store(0, std::memory_order_relaxed);  // Relaxed: 0 draws no finding.

  posted_.clear();
  retired_ = finished_ = fetches_ = purged_sends_ = purged_receives_ = lost_receives_ = 0;
  peer_.reset();
  has_worked_ = has_connected_ = false;
  last_wqe_fetched_ = false;
}

void QpRules::modified(ibv_qp_state from, const ibv_qp_attr& attr) {
  const bool can_receive = from == IBV_QPS_INIT && attr.qp_state == IBV_QPS_RTR;
  const bool can_send = from == IBV_QPS_RTR && attr.qp_state == IBV_QPS_RTS;
  if (!can_receive && !can_send) return;
  const Site site = checker_.here();
  if (can_receive)
    checker_.note(checker_.own.journal()->qps[index_of(qp_.number())].connected, site);
  std::shared_ptr<ProcessView> peer =
      qp_.type() == IBV_QPT_UD ? nullptr : check_connection(checker_, qp_, attr, site);
  const std::lock_guard held(qp_.sq.lock());
  if (peer) peer_ = std::move(peer);
  has_connected_ = true;
  if (can_send) first_psn_ = attr.sq_psn;
}

}  // namespace hv::check
