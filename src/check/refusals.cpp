#include "check/refusals.hpp"

#include <fmt/format.h>
#include <rdma/rdma_cma.h>

#include "check/names.hpp"
#include "check/process.hpp"
#include "check/reasons.hpp"
#include "verbs/qp.hpp"

namespace hv::check {
namespace {

// Programs find out what a device can do by asking for it.
bool may_be_probing(std::string_view verb) {
  return std::ranges::any_of(
      std::array{"_create_", "_alloc_", "_reg_", "_open_", "_query_", "_get_pkey_", "_read_"},
      [&](const char* part) { return verb.find(part) != std::string_view::npos; });
}

Rule rule_for_refusal(const verbs::Call* call, int error, const Fault& fault) {
  const std::string verb = verb_of(call);
  switch (fault.reason) {
    case Reason::kInjected:
      return Rule::kInjectedFault;
    case Reason::kParentsObject:
      return Rule::kFork;
    case Reason::kNoObject:
      return Rule::kBadCall;
    case Reason::kMtuMismatch:
      return Rule::kMtuMismatch;
    case Reason::kQueueFull:
      return fault.subject == std::string_view("sends") ? Rule::kSqFull : Rule::kRefusedCall;
    case Reason::kSystemCall:
    case Reason::kUnsupported:
    case Reason::kNoRoute:
    case Reason::kPeerMissing:
      return Rule::kRefusedCall;
    default:
      break;
  }
  if (fault.subject == std::string_view(verbs::kNoGrh.subject)) return Rule::kMissingGrh;
  if (error == EBUSY) return Rule::kStillInUse;
  // What librdmacm asks of verbs is not the program's doing, and its own refusal follows.
  if (may_be_probing(verb) || (call && call->outer)) return Rule::kRefusedCall;
  if (verb == "ibv_modify_qp") return Rule::kModifyQpAttr;
  return error == EINVAL || verb.starts_with("ibv_post") || verb.starts_with("ibv_wr")
             ? Rule::kBadCall
             : Rule::kRefusedCall;
}

std::string describe_address(const sockaddr& address) {
  const std::optional<os::Address> host = os::Address::from(&address);
  return host ? fmt::format("{} port {}", host->text(), os::port_of(&address)) : "no address";
}

// The event's name, and what its status means.
std::pair<const char*, std::string> describe_event(const rdma_cm_event& event) {
  constexpr const char* kNobody = "nobody listens there, or the peer's process has ended";
  const std::string error =
      event.status < 0 ? errno_name(-event.status) : std::to_string(event.status);
  switch (event.event) {
    case RDMA_CM_EVENT_ADDR_ERROR:
      return {"ADDR_ERROR", "none of the port's GIDs has a route to that address (" + error + ")"};
    case RDMA_CM_EVENT_REJECTED:
      return {"REJECTED",
              fmt::format("{} (status {})",
                          event.status == 8    ? kNobody
                          : event.status == 28 ? "the peer called rdma_reject, or gave up its id"
                                               : "the peer's connection manager refused",
                          error)};
    case RDMA_CM_EVENT_UNREACHABLE:
      return {"UNREACHABLE",
              fmt::format("{} (status {})",
                          event.status == 1  ? kNobody
                          : event.status > 0 ? "the peer called rdma_reject"
                                             : "no answer came; the peer is stopped, its backlog "
                                               "is full, or UDP port 4791 is closed",
                          error)};
    case RDMA_CM_EVENT_CONNECT_ERROR:
      return {"CONNECT_ERROR",
              "the id's QP could not be connected, or the peer fell silent (" + error + ")"};
    case RDMA_CM_EVENT_MULTICAST_ERROR:
      return {"MULTICAST_ERROR", "the id's QP could not be attached to the group (" + error + ")"};
    case RDMA_CM_EVENT_DISCONNECTED:
      return {"DISCONNECTED", "the peer did not answer the request to disconnect (" + error + ")"};
    default:
      return {nullptr, ""};
  }
}

class RefusalRules final : public verbs::CallObserver {
 public:
  void refused(int error, const Fault& fault) override {
    with_reporter([&](Reporter& reporter, Site site) {
      reporter.report({rule_for_refusal(verbs::Call::current, error, fault), site, fault},
                      [&] { return describe_refusal(reporter, site, error, fault); });
    });
  }

  void stuck(const char* kind, int events) override {
    with_reporter([&](Reporter& reporter, Site site) {
      reporter.report({Rule::kUnackedEvents, site}, [&] {
        const std::string_view name = kind;
        return Finding{
            fmt::format("{} is stuck on {} that the program has fetched and not acknowledged",
                        verb_of(verbs::Call::current),
                        counted(events, fmt::format("{} event", kind))),
            {reporter.call_detail(site),
             help(fmt::format("call {} for every event first", name == "CQ" ? "ibv_ack_cq_events"
                                                               : name == "CM"
                                                                   ? "rdma_ack_cm_event"
                                                                   : "ibv_ack_async_event"))}};
      });
    });
  }

  void connection_failed(const rdma_cm_event& event) override {
    const auto [name, meaning] = describe_event(event);
    if (!name) return;
    with_reporter([&, name = name, meaning = meaning](Reporter& reporter, Site site) {
      reporter.report({Rule::kConnectionFailed, site, {.subject = name}}, [&] {
        const rdma_addr& ends = event.id->route.addr;
        return Finding{fmt::format("RDMA_CM_EVENT_{}: {}", name, meaning),
                       {reporter.detail(
                           "event",
                           fmt::format("from {} to {}, {}", describe_address(ends.src_addr),
                                       describe_address(ends.dst_addr), describe_process(getpid())),
                           "fetched", site)}};
      });
    });
  }

 private:
  template <class Report>
  static void with_reporter(const Report& report) {
    const os::NoCancel no_cancel;
    try {
      if (Process* process = Process::peek())
        report(process->reporter, process->reporter.stacks.here());
    } catch (const std::bad_alloc&) {
      // The call that is being refused must still return.
    }
  }
};

}  // namespace

std::string verb_of(const verbs::Call* call) {
  std::string_view name = call ? call->name : "a verb";
  for (const std::string_view prefix : {"_", "hv_"}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  for (const std::string_view suffix : {"_ex", "_iova2"}) {
    if (name.ends_with(suffix)) name.remove_suffix(suffix.size());
  }
  const bool whole =
      name.starts_with("ibv_") || name.starts_with("rdma_") || name.starts_with("a ");
  return (whole ? "" : "ibv_") + std::string(name);
}

Finding describe_refusal(Reporter& reporter, Site site, int error, const Fault& fault) {
  const verbs::Call* call = verbs::Call::current;
  std::string what = verb_of(call);
  Detail where = reporter.call_detail(site);
  std::string why = explain(fault);
  if (const verbs::Qp* qp = call ? call->qp : nullptr) {
    what += fmt::format(" from {} to {}", name_of(kQpStates, qp->state()),
                        name_of(kQpStates, call->next_state.value_or(qp->state())));
    where.text =
        fmt::format("on {} QP {:#x} {}", name_of(kQpTypes, qp->type()), qp->number(), where.text);
    if (fault.reason == Reason::kWrongState && fault.subject == std::string_view("qp_state")) {
      why = "there is no such step; a QP goes through RESET, INIT, RTR and RTS in turn";
    }
  }
  Finding finding{fmt::format("{} gives {}: {}", what, errno_name(error), why), {where}};
  add_help(finding, fault);
  if (error == EBUSY)
    finding.details.push_back(
        help("destroy QPs first, then SRQs, CQs and regions, then channels and PDs"));
  if (fault.subject == std::string_view(verbs::kNoGrh.subject)) {
    finding.details.push_back(help(kGrhRemedy));
  }
  return finding;
}

verbs::CallObserver& refusal_rules() {
  static constinit RefusalRules rules;
  return rules;
}

}  // namespace hv::check
