// Explains the requests and receives of a QP that are refused, fail, are dropped or have to wait.
#include <fmt/format.h>

#include "check/names.hpp"
#include "check/qp_rules.hpp"
#include "check/reasons.hpp"
#include "check/refusals.hpp"
#include "transport/rules/responder_rules.hpp"

namespace hv::check {
namespace {

bool is_about_key(const Fault& fault) {
  return fault.subject == std::string_view("lkey") || fault.subject == std::string_view("rkey");
}

// The test that some bytes failed. `owner` has their region, if it is known.
std::string explain_access(const Fault& fault, const ibv_sge& bytes, const ProcessView* owner,
                           const ProcessView& own) {
  if (fault.reason == Reason::kOutOfRange) {
    const auto start = static_cast<int64_t>(fault.seen - bytes.length);
    return start < 0 ? fmt::format("begins {} before its region",
                                   counted(-static_cast<uint64_t>(start), "byte"))
                     : fmt::format("ends {} past its region",
                                   counted(fault.seen - fault.allowed, "byte"));
  }
  if (fault.reason != Reason::kUnknownKey || !owner) return "failed: " + explain(fault);
  const bool remote = fault.subject == std::string_view("rkey");
  const std::string whose =
      owner->region(bytes.lkey) ? fmt::format("is the {} of its region", remote ? "lkey" : "rkey")
      : owner->tombstone(bytes.lkey) ? "belongs to a region that has been deregistered"
      : own.region(bytes.lkey)       ? "belongs to this process, and not to the peer"
                                     : "is the key of no region";
  return fmt::format("failed: {} {:#x} {}", fault.subject, bytes.lkey, whose);
}

// The first SGE, among those that `length` bytes fill, that its key does not allow.
std::pair<ibv_sge, Fault> first_bad(ProcessView& own, std::span<const ibv_sge> sges,
                                    uint64_t length, mr::Use use) {
  for (ibv_sge sge : sges) {
    sge.length = static_cast<uint32_t>(std::min<uint64_t>(sge.length, length));
    length -= sge.length;
    mr::Extent extent{};
    if (sge.length == 0) continue;
    if (const Fault fault = own.shared.keys.resolve(sge.lkey, use, sge.addr, sge.length, extent))
      return {sge, fault};
  }
  return {};
}

std::string status_name(unsigned status) { return "IBV_WC_" + name_of(kStatuses, status); }

}  // namespace

// Packets carry no reasons. If the peer is on this host, its tables tell.
Fault QpRules::look_closer(const Posted& request, const Fault& fault, ProcessView* peer) {
  if (!peer || (fault.reason != Reason::kNak && fault.reason != Reason::kNoAnswer)) return fault;
  if (!peer->alive()) return {Reason::kPeerDead, "dest_qp_num"};
  const shm::QpRecord& target = peer->qp(request.peer_qpn);
  const transport::Request sent{.type = responder_type(qp_.type()),
                                .opcode = request.opcode,
                                .source_qpn = qp_.number(),
                                .psn = has_worked_ ? target.expected_psn() : first_psn_,
                                .length = static_cast<uint32_t>(request.length),
                                .mtu = static_cast<uint8_t>(qp_.attributes().path_mtu),
                                .device = qp_.record().dest_device};
  Fault found = fault.reason == Reason::kNoAnswer
                    ? transport::ignores(target, target.load_state(), sent)
                    : transport::finds_invalid(target, sent);
  if (mr::Extent extent{};
      !found && fault.reason == Reason::kNak && !is_xrc(qp_.type()) && request.remote.length > 0) {
    const mr::Use use{true, target.pd,
                      transport::access_needed(request.opcode) | mr::KeyEntry::kLive,
                      request.peer_qpn};
    found = peer->shared.keys.resolve(request.remote.lkey, use, request.remote.addr,
                                      request.remote.length, extent);
  }
  return found ? found : fault;
}

Rule QpRules::rule_for(const Fault& fault, ibv_wc_status status, const ProcessView* peer,
                       uint32_t peer_qpn) const {
  switch (fault.reason) {
    case Reason::kInjected:
      return Rule::kInjectedFault;
    case Reason::kNoReceive:
      return Rule::kNoReceivePosted;
    case Reason::kReceiveTooShort:
      return Rule::kReceiveTooShort;
    case Reason::kCqOverrun:
      return Rule::kCqOverrun;
    case Reason::kMtuMismatch:
      return Rule::kMtuMismatch;
    case Reason::kUnmapped:
      return Rule::kUnmappedWhileRegistered;
    case Reason::kQpAccess:
      return Rule::kRemoteAccess;
    case Reason::kPeerDead:
      return Rule::kPeerLost;
    case Reason::kPeerMissing:
    case Reason::kPeerNotReady:
    case Reason::kNoAnswer: {
      // A peer that was there and has left, or a network that fails, is no bug of this program.
      const bool left = peer && (!peer->alive() || peer->qp(peer_qpn).load_state() == IBV_QPS_ERR);
      return left || has_worked_ || checker_.driver.profile.packets_only ? Rule::kPeerLost
                                                                         : Rule::kPeerMismatch;
    }
    case Reason::kPeerMismatch:
    case Reason::kPsnMismatch:
    case Reason::kQkeyMismatch:
    case Reason::kNoRoute:
      return Rule::kPeerMismatch;
    default:
      if (is_about_key(fault))
        return fault.subject[0] == 'r' ? Rule::kRemoteAccess : Rule::kLocalAccess;
      return status == IBV_WC_REM_ACCESS_ERR ? Rule::kRemoteAccess : Rule::kFailedRequest;
  }
}

void QpRules::report_failure(const Posted& request, const Outcome& outcome, std::string result,
                             bool mild) {
  const std::shared_ptr<ProcessView> peer =
      qp_.type() == IBV_QPT_UD ? checker_.view_of(request.peer_qpn) : peer_;
  const auto status = static_cast<ibv_wc_status>(outcome.status);
  const Fault fault = look_closer(request, outcome.fault, peer.get());
  // BufferRules reports the pages that it finds lost.
  if (fault.reason == Reason::kUnmapped &&
      (checker_.own.has_lost(request.buffers) || (peer && peer->has_lost({&request.remote, 1}))))
    return;
  const Rule rule = rule_for(fault, status, peer.get(), request.peer_qpn);
  reporter_.report({rule, request.site, fault, mild}, [&] {
    ProcessView& own = checker_.own;
    Finding finding{
        fmt::format("{} {}: {}", title(request), mild ? "had to wait" : "failed", explain(fault)),
        {describe(request)}};
    if (status == IBV_WC_LOC_PROT_ERR && is_about_key(fault)) {
      const uint32_t access =
          mr::KeyEntry::kLive | (is_fetch(request.opcode) ? IBV_ACCESS_LOCAL_WRITE : 0);
      const ibv_sge sge =
          first_bad(own, request.buffers, request.length, {false, qp_.pd_number(), access}).first;
      finding.message = title(request) + " " + explain_access(fault, sge, &own, own);
      finding.details.push_back(
          {"sge", fmt::format("{:#x} + {} bytes, lkey {:#x}", sge.addr, sge.length, sge.lkey)});
      own.describe_region(finding.details, sge.lkey);
    } else if (rule == Rule::kRemoteAccess && fault.reason != Reason::kQpAccess) {
      const ibv_sge& bytes = request.remote;
      finding.message = title(request) + " " + explain_access(fault, bytes, peer.get(), own);
      finding.details.push_back({"target", fmt::format("{:#x} + {} bytes, rkey {:#x}", bytes.addr,
                                                       bytes.length, bytes.lkey)});
      if (peer) peer->describe_region(finding.details, bytes.lkey);
    } else if (rule != Rule::kInjectedFault && status != IBV_WC_LOC_LEN_ERR) {
      if (rule == Rule::kLocalAccess)
        finding.message = fmt::format("{} met a bad SGE in the peer's receive: {}", title(request),
                                      explain(fault));
      const ibv_qp_attr& attr = qp_.attributes();
      if (rule == Rule::kPeerMismatch || rule == Rule::kPeerLost)
        finding.details.push_back(own.describe_qp("qp", qp_.number()));
      if (is_reliable(qp_.type()) && (rule == Rule::kPeerMismatch || rule == Rule::kPeerLost ||
                                      rule == Rule::kNoReceivePosted)) {
        finding.details.push_back(
            {"path",
             fmt::format("to {}, first sq_psn {:#x}, timeout {}, retry_cnt {}, rnr_retry {}",
                         qp_.address().destination.text(), first_psn_, attr.timeout, attr.retry_cnt,
                         attr.rnr_retry)});
      }
      finding.details.push_back(
          peer ? peer->describe_qp("peer", request.peer_qpn)
               : Detail{"peer", fmt::format("QP {:#x}, of no process that this one can see",
                                            request.peer_qpn)});
    }
    finding.details.push_back({"result", std::move(result)});
    add_help(finding, fault);
    return finding;
  });
}

void QpRules::waits(uint32_t count, const Outcome& outcome) {
  Posted* request = find(count);
  if (!request) return;
  const bool no_receive = outcome.kind == Outcome::Kind::kNotReady;
  request->found_no_receive |= no_receive;
  // A wait that has an end is told there.
  const os::Instant now = os::Clock::now();
  request->waiting_since = std::min(request->waiting_since, now);
  if (now - request->waiting_since < verbs::kLongWait ||
      transport::RetryTimer().note(outcome, qp_.attributes(), now) != os::kNever)
    return;
  report_failure(*request, outcome,
                 fmt::format("it has waited for a second, and {} lets it wait for ever",
                             no_receive ? "rnr_retry 7" : "timeout 0"),
                 true);
}

void QpRules::dropped(uint32_t count, const Fault& fault) {
  if (const Posted* request = find(count)) {
    report_failure(*request, Outcome::failed(IBV_WC_SUCCESS, fault),
                   "the message is dropped, and the request succeeds all the same");
  }
}

void QpRules::finished(uint32_t count, const Outcome& outcome) {
  finished_ = count;
  Posted* request = find(count);
  if (!request) return;
  if (outcome.done()) {
    has_worked_ = true;
    if (request->found_no_receive)
      report_failure(*request, Outcome::not_ready(0), "an RNR retry saved it", true);
    return;
  }
  if (!outcome.fault) return;  // A flush, which the finding of its cause has told.
  const size_t later = posted_.size() - (count - retired_);
  report_failure(
      *request, outcome,
      fmt::format("{}; the QP is now in {}, and {} flushed", status_name(outcome.status),
                  is_reliable(qp_.type()) ? "error" : "SQE",
                  later == 0 ? "later requests are"
                             : counted(later, "later request") + (later == 1 ? " is" : " are")));
}

void QpRules::send_refused(const ibv_send_wr& wr, int error, const Fault& fault) {
  const Site site = checker_.here();
  if (fault.reason == Reason::kQueueFull) return report_full_queue(site, fault);
  reporter_.report({Rule::kBadCall, site, fault}, [&] {
    Finding finding = describe_refusal(reporter_, site, error, fault);
    finding.details.front().text = fmt::format("wr_id {} on QP {:#x} {}", wr.wr_id, qp_.number(),
                                               finding.details.front().text);
    return finding;
  });
}

void QpRules::report_full_queue(Site site, const Fault& fault) {
  const bool jammed = posted_.size() == qp_.cap().max_send_wr && qp_.state() != IBV_QPS_ERR &&
                      std::ranges::none_of(posted_, &Posted::signaled);
  reporter_.report({jammed ? Rule::kSqUnsignaledFull : Rule::kSqFull, site, fault}, [&] {
    const verbs::Call* call = verbs::Call::current;
    const uint32_t done = finished_ - retired_;
    const std::string state =
        jammed ? "none of its requests is signaled, so it can never drain"
               : fmt::format("{} in flight, {} done but not polled", posted_.size() - done, done);
    Finding finding{
        fmt::format("{} gives ENOMEM: the send queue of depth {} is full; {}", verb_of(call),
                    fault.allowed, state),
        {reporter_.detail("call",
                          fmt::format("on QP {:#x}, {}; {} of its list went in", qp_.number(),
                                      describe_process(getpid()), call->accepted),
                          "made", site)}};
    if (!posted_.empty()) finding.details.push_back(describe(posted_.front(), "oldest"));
    if (!jammed) return add_help(finding, fault), finding;
    finding.details.push_back(help(
        fmt::format("set IBV_SEND_SIGNALED on at least one request in {}, and poll its completion",
                    fault.allowed)));
    return finding;
  });
}

void QpRules::check_receive(const queue::Completion& completion) {
  const queue::Cqe& cqe = completion.cqe;
  if (cqe.status == IBV_WC_SUCCESS || cqe.status == IBV_WC_WR_FLUSH_ERR) return;
  queue::Receive receive;
  uint32_t pd = 0;
  const Site site = qp_.rq.with_queue([&](const queue::ReceiveQueue& queue) {
    pd = queue.shape().pd;
    return queue.recall(cqe.wqe, receive);
  });
  const std::span sges(receive.sges.data(), receive.num_sge);
  const auto user = [&] {
    return reporter_.detail("receive",
                            fmt::format("wr_id {} on QP {:#x}, {}", completion.wr_id, qp_.number(),
                                        describe_process(getpid())),
                            "posted", site);
  };
  if (cqe.opcode == IBV_WC_RECV_RDMA_WITH_IMM) return report_refused_write(cqe, site, user);
  // BufferRules reports the pages that it finds lost.
  if (cqe.reason == Reason::kUnmapped && checker_.own.has_lost(sges)) return;

  const mr::Use use{false, pd, mr::KeyEntry::kLive | IBV_ACCESS_LOCAL_WRITE};
  auto bad = first_bad(checker_.own, sges, UINT64_MAX, use);
  Fault& fault = bad.second;
  if (cqe.reason == Reason::kReceiveTooShort) fault = transport::check_room(receive, cqe.byte_len);
  if (!fault) fault = {cqe.reason, "the receive's buffer", sges.empty() ? 0 : sges.front().addr};
  reporter_.report({rule_for(fault, IBV_WC_LOC_PROT_ERR, nullptr, 0), site, fault}, [&] {
    Finding finding{"a receive " + explain_access(fault, bad.first, &checker_.own, checker_.own),
                    {user()}};
    if (is_about_key(fault)) checker_.own.describe_region(finding.details, bad.first.lkey);
    finding.details.push_back({"result", status_name(cqe.status) + "; the QP is now in error"});
    add_help(finding, fault);
    return finding;
  });
}

// The receive itself was in order, and its CQE has only the reason.
void QpRules::report_refused_write(const queue::Cqe& cqe, Site site,
                                   const std::function<Detail()>& receive) {
  using Link = shm::QpStatistics::Link;
  // Of a packet, rejected() has told more.
  if (const Link link = qp_.statistics().link; link == Link::kWire || link == Link::kSocket) return;
  const Fault fault{cqe.reason, "rkey"};
  reporter_.report({rule_for(fault, IBV_WC_REM_ACCESS_ERR, nullptr, 0), site, fault}, [&] {
    return Finding{fmt::format("a peer's RDMA WRITE with immediate was refused, for the reason {}",
                               reason_id(cqe.reason)),
                   {receive(),
                    {"result", status_name(cqe.status) + "; the QP is now in error"},
                    help("run the peer with --check too, as it knows the address and the rkey")}};
  });
}

void QpRules::rejected(const ibv_send_wr& wr, const Fault& fault) {
  const SendRecord request(wr);
  reporter_.report({rule_for(fault, IBV_WC_SUCCESS, nullptr, 0), created_, fault}, [&] {
    ProcessView& own = checker_.own;
    Finding finding{fmt::format("a peer's {} {}", title(request),
                                explain_access(fault, request.remote, &own, own)),
                    {own.describe_qp("qp", qp_.number())}};
    if (is_about_key(fault)) own.describe_region(finding.details, request.remote.lkey);
    finding.details.push_back({"result", is_reliable(qp_.type())
                                             ? "the peer gets a NAK, and this QP goes to error"
                                             : "the message is dropped"});
    add_help(finding, fault);
    return finding;
  });
}

}  // namespace hv::check
