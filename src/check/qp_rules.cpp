#include "check/qp_rules.hpp"

#include <fmt/format.h>

#include "check/names.hpp"
#include "check/reasons.hpp"

namespace hv::check {

QpRules::QpRules(Checker& checker, verbs::Qp& qp)
    : checker_(checker), reporter_(checker.reporter), qp_(qp), created_(checker.here()) {
  Journal::QpEntry& entry = checker.own.journal()->qps[index_of(qp.number())];
  checker.note(entry.created, created_);
  checker.note(entry.connected, 0);
  const std::lock_guard held(checker.mutex);
  // The same CQ is listed once, and the other place stays under no CQ.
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
  return request.length == 0 ? name
                             : fmt::format("{} of {}", name, counted(request.length, "byte"));
}

Detail QpRules::describe(const Posted& request, const char* label) {
  return reporter_.detail(
      label,
      fmt::format("wr_id {} on QP {:#x}, {}", request.id, qp_.number(), describe_process(getpid())),
      "posted", request.site);
}

void QpRules::posting(const ibv_send_wr& wr, uint32_t) {
  Posted request(wr);
  request.site = checker_.here();
  request.peer_qpn = qp_.type() == IBV_QPT_UD ? wr.wr.ud.remote_qpn : qp_.attributes().dest_qp_num;
  request.signaled = qp_.sq.signals(wr);
  // A request that is only flushed touches nothing.
  if (qp_.state() != IBV_QPS_ERR) check_fence(request);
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
          fmt::format(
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

void QpRules::emptied(bool destroyed) {
  const uint32_t unpolled = receives_ - receives_polled_;
  receives_polled_ = uint32_t{receives_};
  if (destroyed && qp_.base()->srq && qp_.type() != kXrcSrqType && unpolled > 0 &&
      !last_wqe_fetched_) {
    const Site site = checker_.here();
    reporter_.report({Rule::kSrqLastWqe, site}, [&] {
      return Finding{
          fmt::format("a QP on an SRQ is destroyed with {}, before its last-WQE event; the program "
                      "never gets those buffers back",
                      counted(unpolled, "unpolled receive")),
          {reporter_.detail("qp",
                            fmt::format("QP {:#x}, {}", qp_.number(), describe_process(getpid())),
                            "destroyed", site),
           help("move it to ERR, wait for IBV_EVENT_QP_LAST_WQE_REACHED, and poll the CQ empty "
                "first")}};
    });
  }
  posted_.clear();
  retired_ = finished_ = fetches_ = 0;
  peer_.reset();
  has_worked_ = false;
  last_wqe_fetched_ = false;
}

void QpRules::modified(ibv_qp_state from, const ibv_qp_attr& attr) {
  if (from == IBV_QPS_RTR && attr.qp_state == IBV_QPS_RTS) {
    const std::lock_guard held(qp_.sq.lock());
    first_psn_ = attr.sq_psn;
  }
  if (from != IBV_QPS_INIT || attr.qp_state != IBV_QPS_RTR) return;
  const Site site = checker_.here();
  checker_.note(checker_.own.journal()->qps[index_of(qp_.number())].connected, site);
  if (qp_.type() != IBV_QPT_UD) check_path(attr, site);
}

void QpRules::check_path(const ibv_qp_attr& attr, Site site) {
  verbs::Driver& driver = checker_.driver;
  const queue::AddressVector& path = qp_.address();
  std::shared_ptr<ProcessView> peer;
  if (driver.devices.host.knows(path.destination)) {
    driver.peers().introduce(attr.dest_qp_num);  // The wire would not.
    peer = checker_.view_of(attr.dest_qp_num);
  }
  const Detail ours = checker_.own.describe_qp("qp", qp_.number());
  if (!path.global && !driver.profile.infiniband) {
    reporter_.report({Rule::kMissingGrh, site}, [&] {
      return Finding{
          "a QP's path has no GRH, which works here on one host; RoCE hardware refuses it",
          {ours, help(kGrhRemedy)}};
    });
  }

  const auto report_mtu = [&](const char* whose, uint32_t theirs, const ProcessView* other) {
    const Fault fault{Reason::kMtuMismatch, whose};
    reporter_.report({Rule::kMtuMismatch, site, fault}, [&] {
      Finding finding{fmt::format("path_mtu is {} bytes, and {} is {}", mtu_bytes(attr.path_mtu),
                                  whose, mtu_bytes(theirs)),
                      {ours}};
      if (other) finding.details.push_back(other->describe_qp("peer", attr.dest_qp_num));
      add_help(finding, fault);
      return finding;
    });
  };
  if (const ibv_mtu most = driver.devices.host.mtu_at(path.source); attr.path_mtu > most) {
    report_mtu("the port's active_mtu", most, nullptr);
  }
  // Each side shows its MTU before it looks at the other's, so at least one sees both.
  if (const shm::QpRecord* other = peer ? &peer->qp(attr.dest_qp_num) : nullptr;
      other && shm::QpRecord::can_receive(other->load_state()) && other->dest_qpn == qp_.number() &&
      other->mtu != attr.path_mtu) {
    report_mtu("the peer's", other->mtu, peer.get());
  }
  const std::lock_guard held(qp_.sq.lock());
  peer_ = std::move(peer);
}

}  // namespace hv::check
