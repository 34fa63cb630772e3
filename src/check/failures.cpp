// Explains the requests and receives of a QP that are refused, fail, are dropped or have to wait.

#include <set>
#include "check/names.hpp"
#include "check/objects.hpp"
#include "check/path_rules.hpp"
#include "check/qp_rules.hpp"
#include "check/reasons.hpp"
#include "check/refusals.hpp"
#include "os/format.hpp"
#include "transport/rules/responder_rules.hpp"

namespace hv::check {
namespace {

bool is_about_key(const Fault& fault) {
  return fault.subject == std::string_view("lkey") || fault.subject == std::string_view("rkey");
}

// Says which test of a key `bytes` failed, as the rest of a sentence about their WR. `owner` is the
// process that should have their MR, or null if that is not visible.
std::string explain_access(const Fault& fault, const ibv_sge& bytes, const ProcessView* owner,
                           const ProcessView& own) {
  if (fault.reason == Reason::kOutOfRange) {
    const auto start = static_cast<int64_t>(fault.seen - bytes.length);
    return start < 0
               ? os::format("begins {} before its region",
                            counted(-static_cast<uint64_t>(start), "byte"))
               : os::format("ends {} past its region", counted(fault.seen - fault.allowed, "byte"));
  }
  if (fault.reason != Reason::kUnknownKey || !owner) return "failed: " + explain(fault);
  const bool remote = fault.subject == std::string_view("rkey");
  const std::string whose =
      owner->region(bytes.lkey) ? os::format("is the {} of its region", remote ? "lkey" : "rkey")
      : owner->tombstone(bytes.lkey) ? "belongs to a region that has been deregistered"
      : own.region(bytes.lkey)       ? "belongs to this process, and not to the peer"
                                     : "is not the key of any region";
  return os::format("failed: {} {:#x} {}", fault.subject, bytes.lkey, whose);
}

// A Fault's subject must last, and findings are told apart by its address.
const char* lasting_copy(std::string text) {
  static std::mutex mutex;
  static auto* const texts = new std::set<std::string>;  // Threads may outlive static objects.
  const std::lock_guard held(mutex);
  return texts->insert(std::move(text)).first->c_str();
}

// The responder's own reason for its last NAK. Another process may have written it.
Fault verdict_at(const shm::QpRecord& qp) {
  const shm::LastNak& nak = qp.last_nak;
  const Reason reason = nak.reason;
  if (reason == Reason::kNone || reason > kLastReason) return {};
  std::string subject(nak.subject.begin(), nak.subject.end());
  subject.resize(std::min(subject.find('\0'), subject.size()));
  return {reason, lasting_copy(std::move(subject)), nak.seen, nak.allowed};
}

// The range whose key the responder refused in that NAK, without its address.
ibv_sge refused_range_at(const shm::QpRecord& qp) {
  return {0, qp.last_nak.length, qp.last_nak.key};
}

// If a QP's last reset discarded receives, and no message has reached it since: the journal's
// entry.
const Journal::QpEntry* reset_that_lost_receives(const ProcessView* owner, uint32_t qpn) {
  if (!owner || !owner->journal()) return nullptr;
  const Journal::QpEntry& entry = owner->journal()->qps[index_of(qpn)];
  const shm::QpRecord& qp = owner->qp(qpn);
  const bool is_unused =
      qp.type != IBV_QPT_UD && qp.progress[qp.load_word().incarnation()].produced == 0;
  return entry.discarded_receives > 0 && is_unused ? &entry : nullptr;
}

std::string status_name(unsigned status) { return "IBV_WC_" + name_of(kStatuses, status); }

}  // namespace

// A NAK carries no details, and silence none at all. If the peer is on this host, its segment
// tells.
Fault QpRules::look_closer(const Posted& request, const Fault& fault, ProcessView* peer) {
  if (!peer || (fault.reason != Reason::kNak && fault.reason != Reason::kNoAnswer)) return fault;
  const shm::QpRecord& target = peer->qp(request.peer_qpn);
  Fault found;
  if (fault.reason == Reason::kNak) {
    if (target.dest_qpn == qp_.number()) found = verdict_at(target);
  } else if (!peer->alive()) {
    found = {Reason::kPeerDead, "dest_qp_num"};
  } else if (has_one_sided_wire(qp_.record(), target)) {
    found = kOneSidedWire;
  } else {
    // The packets may have reached no responder, so there is no verdict to read.
    found = transport::ignores(target, target.load_state(),
                               {.type = responder_type(qp_.type()),
                                .source_qpn = qp_.number(),
                                .psn = has_worked_ ? target.expected_psn() : first_psn_,
                                .device = qp_.record().dest_device});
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
    case Reason::kBelowLimit:
      return Rule::kRdAtomicMismatch;
    case Reason::kQpAccess:
      return Rule::kRemoteAccess;
    case Reason::kPeerDead:
    case Reason::kLinkFault:
    case Reason::kPortDown:
      return Rule::kPeerLost;
    case Reason::kPeerMissing:
    case Reason::kPeerNotReady:
    case Reason::kNoAnswer: {
      // It is no bug of this program if a peer that was there has left, or if --fault loses
      // packets.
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

// The remedies that depend on how the QP is set up, so that none advises what is so already.
void QpRules::add_remedy(Finding& finding, const Fault& fault, const ProcessView* peer) const {
  std::string remedy;
  if (std::string_view(fault.subject) == kOneSidedWire.subject) {
    remedy = kWireRemedy;
  } else if (fault.reason == Reason::kNoReceive) {
    remedy = "post receives before the peer can send";
  } else if (fault.reason == Reason::kReceiveTooShort) {
    remedy = "post longer receives";
    if (qp_.type() == IBV_QPT_UD) remedy += "; each needs 40 bytes for the GRH before its message";
  } else if (fault.reason == Reason::kNoAnswer) {
    remedy = "check the GID, the QP number and the PSNs on both sides";
    if (!peer) remedy += ", and that UDP port 4791 is open between them";
  } else if (fault.reason == Reason::kNak) {
    remedy = "only the peer knows the cause, and reports it under --check";
  } else if (fault.reason == Reason::kPeerNotReady && fault.allowed != 0) {
    remedy = fault.seen == IBV_QPS_ERR ? "look for what moved the peer's QP to ERR"
                                       : "take both QPs to RTR before either sends";
  } else {
    return add_help(finding, fault);
  }
  finding.details.push_back(help(std::move(remedy)));
}

void QpRules::describe_connection(Finding& finding, Rule rule, const ProcessView* peer,
                                  uint32_t peer_qpn) {
  const ibv_qp_attr& attr = qp_.attributes();
  const bool is_unreachable = rule == Rule::kPeerMismatch || rule == Rule::kPeerLost;
  if (is_unreachable) finding.details.push_back(checker_.own.describe_qp("qp", qp_.number()));
  if (is_reliable(qp_.type()) && (is_unreachable || rule == Rule::kNoReceivePosted)) {
    finding.details.push_back(
        {"path", os::format("to {}, first sq_psn {:#x}, timeout {}, retry_cnt {}, rnr_retry {}",
                            qp_.address().destination.text(), first_psn_, attr.timeout,
                            attr.retry_cnt, attr.rnr_retry)});
  }
  finding.details.push_back(
      peer ? peer->describe_qp("peer", peer_qpn)
           : Detail{"peer", os::format("QP {:#x}, whose process this one cannot see", peer_qpn)});
}

Hang QpRules::report_failure(const Posted& request, const Outcome& outcome, Ending ending,
                             const std::string& result) {
  const std::shared_ptr<ProcessView> peer =
      qp_.type() == IBV_QPT_UD ? checker_.view_of(request.peer_qpn) : peer_;
  const auto status = static_cast<ibv_wc_status>(outcome.status);
  const Fault fault = look_closer(request, outcome.fault, peer.get());
  // BufferRules reports the pages that it finds lost.
  if (fault.reason == Reason::kUnmapped &&
      (checker_.own.has_lost(request.buffers) || (peer && peer->has_lost({&request.remote, 1}))))
    return nullptr;
  const Rule rule = rule_for(fault, status, peer.get(), request.peer_qpn);
  const auto describe_failure = [&] {
    const ProcessView& own = checker_.own;
    const char* verb = ending == Ending::kFailed   ? "failed"
                       : ending == Ending::kWaited ? "had to wait"
                                                   : "will wait for ever unless the peer acts";
    const std::string cause = std::string_view(fault.subject) == kOneSidedWire.subject
                                  ? explain_one_sided_wire(qp_.record())
                                  : explain(fault);
    Finding finding{os::format("{} {}: {}", title(request), verb, cause), {describe(request)}};
    if (status == IBV_WC_LOC_PROT_ERR && is_about_key(fault) &&
        outcome.sge < request.buffers.size()) {
      const ibv_sge& sge = request.buffers[outcome.sge];
      finding.message = title(request) + " " + explain_access(fault, sge, &own, own);
      finding.details.push_back({"sge", os::format("sg_list[{}]: {:#x} + {} bytes, lkey {:#x}",
                                                   outcome.sge, sge.addr, sge.length, sge.lkey)});
      own.describe_region(finding.details, sge.lkey);
      if (fault.reason == Reason::kRegionAccess &&
          (fault.seen & ~fault.allowed & IBV_ACCESS_REMOTE_WRITE)) {
        finding.message = title(request) +
                          " failed: the region that it reads into lacks REMOTE_WRITE, "
                          "which iWARP needs, since the response arrives as a write";
      }
    } else if (rule == Rule::kRemoteAccess && is_about_key(fault)) {
      const ibv_sge& bytes = request.remote;
      finding.message = title(request) + " " + explain_access(fault, bytes, peer.get(), own);
      finding.details.push_back({"target", os::format("{:#x} + {} bytes, rkey {:#x}", bytes.addr,
                                                      bytes.length, bytes.lkey)});
      if (peer) peer->describe_region(finding.details, bytes.lkey);
    } else if (rule != Rule::kInjectedFault && status != IBV_WC_LOC_LEN_ERR &&
               !is_local(request.opcode)) {
      if (rule == Rule::kLocalAccess)
        finding.message =
            os::format("{} met a bad SGE in the peer's receive: {}", title(request), cause);
      describe_connection(finding, rule, peer.get(), request.peer_qpn);
    }

    const Journal::QpEntry* reset = fault.reason == Reason::kNoReceive && ending != Ending::kWaited
                                        ? reset_that_lost_receives(peer.get(), request.peer_qpn)
                                        : nullptr;
    if (reset) {
      finding.message += os::format(" since a reset of the peer's QP discarded its {}",
                                    counted(reset->discarded_receives, "receive"));
      finding.details.push_back({"", "", "reset", peer->stack(reset->reset)});
    }
    finding.details.push_back({"result", result});
    if (reset) {
      finding.details.push_back(
          help("after a reset, post the receives again once the QP is in INIT"));
      return finding;
    }
    add_remedy(finding, fault, peer.get());
    if (status == IBV_WC_RNR_RETRY_EXC_ERR && ending == Ending::kFailed)
      finding.details.back().text += ", or let the sender wait with rnr_retry 7";
    return finding;
  };
  // UC and UD have no flow control, so a sender that has got through may outrun its receiver.
  const bool outran = fault.reason == Reason::kNoReceive && !is_reliable(qp_.type()) && has_worked_;
  const Cause cause{rule, request.site, fault, ending != Ending::kFailed || outran};
  Hang hang =
      ending == Ending::kWaitsForEver ? reporter_.suspect_hang(cause, describe_failure) : nullptr;
  reporter_.report(cause, describe_failure);
  return hang;
}

void QpRules::waits(uint32_t count, const Outcome& outcome) {
  Posted* request = find(count);
  if (!request || request->is_overdue) return;
  const bool no_receive = outcome.kind == Outcome::Kind::kNotReady;
  request->found_no_receive |= no_receive;
  // A wait that has a limit is reported when it ends.
  const os::Instant now = os::Clock::now();
  request->waiting_since = std::min(request->waiting_since, now);
  if (now - request->waiting_since < verbs::kLongWait ||
      transport::RetryTimer().note(outcome, qp_.attributes(), now) != os::kNever)
    return;
  request->is_overdue = true;
  request->hang = report_failure(*request, outcome, Ending::kWaitsForEver,
                                 os::format("it has waited for a second, and {} sets no limit",
                                            no_receive ? "rnr_retry 7" : "timeout 0"));
}

void QpRules::dropped(uint32_t count, const Fault& fault) {
  if (const Posted* request = find(count)) {
    report_failure(*request, Outcome::failed(IBV_WC_SUCCESS, fault), Ending::kFailed,
                   "the message is dropped, and the request succeeds all the same");
  }
}

void QpRules::finished(uint32_t count, const Outcome& outcome) {
  finished_ = count;
  Posted* request = find(count);
  if (!request) return;
  request->hang.reset();
  if (outcome.done()) {
    has_worked_ = true;
    if (request->found_no_receive && !request->is_overdue)
      report_failure(*request, Outcome::not_ready(0), Ending::kWaited, "an RNR retry saved it");
    return;
  }
  if (!outcome.fault) return;  // A flush: the WR that caused it has the finding.
  const size_t later = posted_.size() - (count - retired_);
  report_failure(
      *request, outcome, Ending::kFailed,
      os::format("{}; the QP is now in {}, and {} flushed", status_name(outcome.status),
                 is_reliable(qp_.type()) ? "error" : "SQE",
                 later == 0 ? "later requests are"
                            : counted(later, "later request") + (later == 1 ? " is" : " are")));
}

void QpRules::send_refused(const ibv_send_wr& wr, int error, const Fault& fault) {
  const Site site = checker_.here();
  if (fault.reason == Reason::kQueueFull) return report_full_queue(site, fault);
  reporter_.report({Rule::kBadCall, site, fault}, [&] {
    Finding finding = describe_refusal(reporter_, site, error, fault);
    finding.details.front().text =
        os::format("wr_id {} on {} {}", wr.wr_id, name_of_qp(qp_), finding.details.front().text);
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
               : os::format("{} in flight, {} done but not polled", posted_.size() - done, done);
    Finding finding{os::format("{} gives ENOMEM: the send queue of depth {} is full; {}",
                               verb_of(call), fault.allowed, state),
                    {reporter_.call_detail(site), describe_object(reporter_, qp_)}};
    if (call->accepted > 0) {
      finding.details.push_back(
          {"list", os::format("the call accepted its first {}; a retry must resume at bad_wr",
                              counted(call->accepted, "request"))});
    }
    if (!posted_.empty()) finding.details.push_back(describe(posted_.front(), "oldest"));
    if (!jammed) return add_help(finding, fault), finding;
    finding.details.push_back(help(
        os::format("set IBV_SEND_SIGNALED on at least one request in {}, and poll its completion",
                   fault.allowed)));
    return finding;
  });
}

void QpRules::check_receive(const queue::Completion& completion) {
  const queue::Cqe& cqe = completion.cqe;
  if (cqe.status == IBV_WC_SUCCESS || cqe.status == IBV_WC_WR_FLUSH_ERR) return;
  queue::Receive receive;
  const Site site = qp_.rq.with_queue(
      [&](const queue::ReceiveQueue& queue) { return queue.recall(cqe.wqe, receive); });
  const std::span sges(receive.sges.data(), receive.num_sge);
  const auto user = [&] {
    return reporter_.detail("receive",
                            os::format("wr_id {} on {}, {}", completion.wr_id, name_of_qp(qp_),
                                       describe_process(getpid())),
                            "posted", site);
  };
  // BufferRules reports the pages that it finds lost.
  if (cqe.reason == Reason::kUnmapped && checker_.own.has_lost(sges)) return;
  using Link = shm::QpStatistics::Link;
  const Link link = qp_.statistics().link;
  const bool is_write = cqe.opcode == IBV_WC_RECV_RDMA_WITH_IMM;
  if (is_write && (link == Link::kWire || link == Link::kSocket)) return;  // See rejected().

  Fault fault = verdict_at(qp_.record());
  ibv_sge bytes = refused_range_at(qp_.record());
  if (fault.reason != cqe.reason) {
    // The poll has failed to scatter the CQE's payload, which goes to the first SGE.
    bytes = sges.empty() ? ibv_sge{} : sges.front();
    fault = {cqe.reason, "lkey", bytes.lkey};
  }
  const ProcessView& own = checker_.own;
  const auto status = is_write ? IBV_WC_REM_ACCESS_ERR : IBV_WC_LOC_PROT_ERR;
  reporter_.report({rule_for(fault, status, nullptr, 0), site, fault}, [&] {
    Finding finding{(is_write ? "a peer's RDMA WRITE with immediate " : "a receive ") +
                        explain_access(fault, bytes, &own, own),
                    {user()}};
    if (is_about_key(fault)) own.describe_region(finding.details, bytes.lkey);
    finding.details.push_back({"result", status_name(cqe.status) + "; the QP is now in error"});
    add_remedy(finding, fault, nullptr);
    return finding;
  });
}

void QpRules::rejected(const ibv_send_wr& wr, const Fault& fault) {
  const SendRecord request(wr);
  reporter_.report({rule_for(fault, IBV_WC_SUCCESS, nullptr, 0), created_, fault}, [&] {
    ProcessView& own = checker_.own;
    Finding finding{os::format("a peer's {} {}", title(request),
                               explain_access(fault, request.remote, &own, own)),
                    {own.describe_qp("qp", qp_.number())}};
    if (is_about_key(fault)) own.describe_region(finding.details, request.remote.lkey);
    finding.details.push_back({"result", is_reliable(qp_.type())
                                             ? "the peer gets a NAK, and this QP goes to error"
                                             : "the message is dropped"});
    add_remedy(finding, fault, nullptr);
    return finding;
  });
}

}  // namespace hv::check
