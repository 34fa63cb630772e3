#include "check/refusals.hpp"

#include <rdma/rdma_cma.h>

#include "check/names.hpp"
#include "check/objects.hpp"
#include "check/process.hpp"
#include "check/reasons.hpp"
#include "os/format.hpp"
#include "verbs/qp.hpp"

namespace hv::check {
namespace {

// True for the verbs with which programs find out what a device can do, by asking until it refuses.
bool may_be_probing(std::string_view verb) {
  return std::ranges::any_of(
      std::array{"_create_", "_alloc_", "_reg_", "_open_", "_query_", "_get_pkey_", "_read_"},
      [&](const char* part) { return verb.find(part) != std::string_view::npos; });
}

// True of arguments that the verbs themselves forbid, which therefore cannot be a probe.
bool fails_on_every_device(const Fault& fault) {
  return fault.reason == Reason::kMissingAttribute || fault.reason == Reason::kForeignObject ||
         fault.reason == Reason::kMisaligned ||
         std::string_view(fault.subject).starts_with("a null ");
}

const char* verb_that_acknowledges(std::string_view kind) {
  return kind == "CQ"   ? "ibv_ack_cq_events"
         : kind == "CM" ? "rdma_ack_cm_event"
                        : "ibv_ack_async_event";
}

constexpr const char* kAckRemedy = "acknowledge each event once, on the object that it came from";

// The present call's details: where it is made, and the object that it is about, if that is known.
std::vector<Detail> call_details(Reporter& reporter, Site site) {
  std::vector<Detail> details{reporter.call_detail(site)};
  if (const verbs::Call* call = verbs::Call::current; call && call->object)
    details.push_back(describe_object(reporter, *call->object));
  return details;
}

Rule rule_for_refusal(const verbs::Call* call, int error, const Fault& fault) {
  const std::string verb = verb_of(call);
  if (fault.subject == std::string_view(verbs::kRoceV1.subject)) return Rule::kRoceV1Gid;
  switch (fault.reason) {
    case Reason::kInjected:
      return Rule::kInjectedFault;
    case Reason::kParentsObject:
      return Rule::kFork;
    case Reason::kNoObject:
    case Reason::kOverwritten:
      return Rule::kBadCall;
    case Reason::kMtuMismatch:
      return Rule::kMtuMismatch;
    case Reason::kQueueFull:
      return fault.subject == std::string_view("sends") ? Rule::kSqFull : Rule::kRefusedCall;
    case Reason::kSystemCall:
    case Reason::kPageProtection:
    case Reason::kUnsupported:
    case Reason::kNoRoute:
    case Reason::kPeerMissing:
      return Rule::kRefusedCall;
    default:
      break;
  }
  if (fault.subject == std::string_view(verbs::kNoGrh.subject)) return Rule::kMissingGrh;
  if (error == EBUSY) return Rule::kStillInUse;
  // A verb that librdmacm calls is not the program's call, and the rdma_ call is refused next.
  if ((call && call->outer) || (may_be_probing(verb) && !fails_on_every_device(fault)))
    return Rule::kRefusedCall;
  if (verb == "ibv_modify_qp") return Rule::kModifyQpAttr;
  return error == EINVAL || verb.starts_with("ibv_post") || verb.starts_with("ibv_wr")
             ? Rule::kBadCall
             : Rule::kRefusedCall;
}

std::string describe_address(const sockaddr& address) {
  const std::optional<os::Address> host = os::Address::from(&address);
  return host ? os::format("{} port {}", host->text(), os::port_of(&address)) : "no address";
}

// The status of RDMA_CM_EVENT_REJECTED when the peer's program has rejected the connection.
constexpr int kConsumerReject = 28;

// A CM event's name, and what its status means. The name is null for an event that is no failure.
std::pair<const char*, std::string> describe_event(const rdma_cm_event& event) {
  constexpr const char* kNobody = "nobody listens there, or the peer's process has ended";
  const std::string error =
      event.status < 0 ? errno_name(-event.status) : std::to_string(event.status);
  switch (event.event) {
    case RDMA_CM_EVENT_ADDR_ERROR:
      return {"ADDR_ERROR", "none of the port's GIDs has a route to that address (" + error + ")"};
    case RDMA_CM_EVENT_REJECTED:
      return {"REJECTED", os::format("{} (status {})",
                                     event.status == 8 ? kNobody
                                     : event.status == kConsumerReject
                                         ? "the peer called rdma_reject, or destroyed its id"
                                         : "the peer's connection manager refused",
                                     error)};
    case RDMA_CM_EVENT_UNREACHABLE:
      return {"UNREACHABLE",
              os::format("{} (status {})",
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

  // A note while the wait lasts, since another thread may still be handling the event.
  Hang stuck(const char* kind, int events) override {
    Hang hang;
    with_reporter([&](Reporter& reporter, Site site) {
      const Cause cause{Rule::kUnackedEvents, site, {}, true};
      const auto describe = [&] {
        Finding finding{
            os::format("{} is stuck on {} that the program has fetched and not acknowledged",
                       verb_of(verbs::Call::current),
                       counted(events, os::format("{} event", kind))),
            call_details(reporter, site)};
        finding.details.push_back(
            help(os::format("call {} for every event first", verb_that_acknowledges(kind))));
        return finding;
      };
      hang = reporter.suspect_hang(cause, describe);
      reporter.report(cause, describe);
    });
    return hang;
  }

  // A note, since the surplus does no harm until the object is destroyed.
  void over_acknowledged(const verbs::Object& object, const char* kind, unsigned events,
                         int fetched) override {
    with_reporter([&](Reporter& reporter, Site site) {
      reporter.report({Rule::kExtraAcks, site, {}, true}, [&] {
        return Finding{
            os::format("{} acknowledges more events than this {} gave: {}, with {} unacknowledged",
                       verb_that_acknowledges(kind), noun_for(object), events,
                       std::max(fetched, 0)),
            {reporter.call_detail(site), describe_object(reporter, object), help(kAckRemedy)}};
      });
    });
  }

  // libibverbs waits until the two counts are equal (ibv_cmd_destroy_cq and its like).
  void destroyed_with_surplus(const char* kind, int surplus) override {
    with_reporter([&](Reporter& reporter, Site site) {
      reporter.report({Rule::kExtraAcks, site}, [&] {
        Finding finding{
            os::format("{} would hang for ever on hardware: the program has acknowledged {} more "
                       "than it fetched",
                       verb_of(verbs::Call::current),
                       counted(surplus, os::format("{} event", kind))),
            call_details(reporter, site)};
        finding.details.push_back(help(kAckRemedy));
        return finding;
      });
    });
  }

  void connection_failed(const rdma_cm_event& event) override {
    const auto [name, meaning] = describe_event(event);
    if (!name) return;
    // Routine: the peer's program chose to decline, as one of two that connect at once must.
    const bool declined = event.event == RDMA_CM_EVENT_REJECTED && event.status == kConsumerReject;
    const Fault fault{.subject = declined ? "rdma_reject" : name};
    with_reporter([&, name = name, meaning = meaning](Reporter& reporter, Site site) {
      reporter.report({Rule::kConnectionFailed, site, fault, false, declined}, [&] {
        const rdma_addr& ends = event.id->route.addr;
        return Finding{os::format("RDMA_CM_EVENT_{}: {}", name, meaning),
                       {reporter.detail(
                           "event",
                           os::format("from {} to {}, {}", describe_address(ends.src_addr),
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
  std::string why = explain(fault);
  Finding finding{"", call_details(reporter, site)};
  if (const verbs::Qp* qp = call ? call->qp : nullptr) {
    what += os::format(" from {} to {}", name_of(kQpStates, qp->state()),
                       name_of(kQpStates, call->next_state.value_or(qp->state())));
    std::string& where = finding.details.front().text;
    where = os::format("on {} {} {}", name_of(kQpTypes, qp->type()), name_of_qp(*qp), where);
    if (fault.reason == Reason::kWrongState && fault.subject == std::string_view("qp_state")) {
      why = "there is no such step; a QP goes through RESET, INIT, RTR and RTS in turn";
    }
  }
  const bool has_users = fault.reason == Reason::kInUse &&
                         (fault.subject == std::string_view(verbs::kHasUsers.subject) ||
                          fault.subject == std::string_view(verbs::kHasWindows.subject));
  if (has_users && call && call->object) why = describe_users(reporter, *call->object, finding);
  if (fault.reason == Reason::kMissingAttribute && fault.subject == std::string_view("access"))
    why = "access lacks LOCAL_WRITE, without which no device grants REMOTE_WRITE or REMOTE_ATOMIC";
  finding.message = os::format("{} gives {}: {}", what, errno_name(error), why);
  add_help(finding, fault);
  if (fault.subject == std::string_view(verbs::kRoceV1.subject))
    finding.details.push_back(help(kRoceV1Remedy));
  if (has_users) finding.details.push_back(help("destroy or detach its users first"));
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
