#include "check/reasons.hpp"

#include <fmt/format.h>

#include "check/names.hpp"

namespace hv::check {
namespace {

// In the clauses {0} is the subject, {1} the value seen, and {2} the value allowed.
struct Wording {
  std::string_view id;
  std::string_view with_values;
  std::string_view without;  // If that differs.
  std::string_view remedy;
};

constexpr auto kWordings = std::to_array<Wording>({
    {},
    {"system-call", "{0} failed with {1}", "{0} failed",
     "`hostverbs doctor` shows what this machine allows"},
    {"unsupported", "{0} is {1}, of which the device supports {2}", "the device lacks {0}"},
    {"bad-value", "{0} is {1}, where the device expects {2}", "the call cannot take {0}"},
    {"past-limit", "{0}: {1} is more than the limit of {2}"},
    {"in-use", "{0}: {1}", "{0} is in use already"},
    {"wrong-state", "{0} is {1}, where the call needs {2}", "the call does not apply to {0}"},
    {"missing-attribute", "{0} lacks {1}; it needs {2}"},
    {"forbidden-attribute", "{0} has {1}, which is not allowed here; it may have {2}"},
    {"foreign-object", "the objects belong to different contexts, as their {0} shows", "",
     "make all of a QP's objects through one ibv_context"},
    {"parents-object", "the {0} belongs to the parent of this forked process", "",
     "open the device anew in the child, and leave it with _exit or exec"},
    {"queue-full", "the queue has room for {2} {0}, and this would make {1}", "",
     "poll completions to free slots, or create a deeper queue"},
    {"unknown-key", "{0} {1} is the key of no region"},
    {"other-pd", "the {0} belongs to PD {1}, and the queue to PD {2}", "",
     "register the memory in the PD of the QP that uses it, or of its SRQ"},
    {"out-of-range", "it reaches byte {1} of a region of {2} bytes, by its {0}"},
    {"region-access", "it needs {1}, and the {0} allows {2}"},
    {"qp-access", "it needs {1}, and the target QP's {0} are {2}", "",
     "set them with IBV_QP_ACCESS_FLAGS when the target QP enters INIT"},
    {"unmapped", "the page at {0} {1} is not mapped, or was replaced", "",
     "keep memory mapped from before ibv_reg_mr until after ibv_dereg_mr"},
    {"reserved", ""},
    {"misaligned", "{0} is {1}, which does not align with {2}"},
    {"bad-length", "{0} is {1}, where {2} is allowed"},
    {"mtu-mismatch", "{0} is {1} bytes, and the other end takes {2}", "",
     "give both QPs the same path_mtu, and no more than the port's active_mtu"},
    {"receive-too-short", "the message has {1} bytes, and the receive has room for {2}", "",
     "post longer receives; on UD each needs 40 bytes more than its message"},
    {"no-receive", "no receive was posted", "",
     "post receives before the peer can send, or let the sender wait with rnr_retry 7"},
    {"cq-overrun", "{0} has overrun", "",
     "make each CQ as large as all the queues that complete on it"},
    {"no-route", "there is no route to {0} {1}; it must be {2}", "there is no route for {0}"},
    {"peer-missing", "nothing answers to {0}"},
    {"peer-dead", "the process behind {0} has ended"},
    {"peer-not-ready", "the peer's {0} is {1}, and must be {2} or later", "the peer is {0}",
     "take both QPs to RTR before either sends"},
    {"peer-mismatch", "the peer's {0} is {2}, where this QP needs {1}", "",
     "check what the two sides exchange, and that both apply it"},
    {"psn-mismatch", "{0} is {1}, and the peer expects {2}", "",
     "give each QP the other's sq_psn as its rq_psn"},
    {"qkey-mismatch", "its {0} is {1}, and the receiver's is {2}"},
    {"no-answer", "no answer came from {0}", "",
     "check the GID, QP number and PSNs on both sides, and that UDP port 4791 is open between "
     "them"},
    {"nak", "the peer refused it with NAK {0} {1}", "",
     "run the peer with --check too, as it knows why"},
    {"injected", "--fault asked for that"},
    {"other-qp", "the {0} is of a type 2 window that QP {1} bound, and came to QP {2}", "",
     "bind it through the QP that the requests reach, or use a window of type 1"},
    {"no-window", "the key to invalidate is that of no type 2 window of this PD and QP", "",
     "give the key of the window's last bind; regions and type 1 windows cannot be invalidated"},
    {"no-xrc-srq", "remote_srqn {1} is the number of no SRQ in the target QP's XRC domain", "",
     "send the number from ibv_get_srq_num, and open both domains on one file"},
    {"no-object", "the {0} is null or destroyed, or its handle or context has been overwritten", "",
     "check the call that made it, destroy it only once, and pass the pointer and not a copy's"},
});
static_assert(kWordings.size() == static_cast<size_t>(kLastReason) + 1);

const Wording& wording_of(Reason reason) { return kWordings.at(static_cast<size_t>(reason)); }

std::string value_text(const Fault& fault, uint64_t value) {
  const std::string_view subject = fault.subject;
  const auto about = [&](auto... endings) { return (subject.ends_with(endings) || ...); };
  const Reason reason = fault.reason;
  if (reason == Reason::kSystemCall) return errno_name(static_cast<int>(value));
  if (reason == Reason::kOutOfRange || reason == Reason::kOtherPd)
    return std::to_string(static_cast<int64_t>(value));
  if (about("protection"))
    return names_of_bits(std::to_array<std::string_view>({"PROT_READ", "PROT_WRITE", "PROT_EXEC"}),
                         value);
  if (reason == Reason::kRegionAccess || about("access", "access_flags"))
    return names_of_bits(kAccessFlags, value);
  if (about("qp_state")) return name_of(kQpStates, value);
  if (about("qp_type")) return name_of(kQpTypes, value);
  if (subject == "attr_mask") return names_of_bits(kQpAttributes, value);
  if (about("key", "addr", "address", "mask", "flags", "qp_num", "qpn", "srqn", "psn", "syndrome",
            "sg_list")) {
    return fmt::format("{:#x}", value);
  }
  return std::to_string(value);
}

}  // namespace

std::string_view reason_id(Reason reason) { return wording_of(reason).id; }

std::string explain(const Fault& fault) {
  const std::string_view subject = fault.subject;
  if (subject == "opcode" && fault.reason == Reason::kBadValue) {
    return fmt::format("the opcode is {}, and this QP takes {}", name_of(kOpcodes, fault.seen),
                       names_of_bits(kOpcodes, fault.allowed));
  }
  if (subject == "qp_type" && fault.reason == Reason::kUnsupported) {
    return "the device lacks QPs of type " + name_of(kQpTypes, fault.seen);
  }
  uint64_t seen = fault.seen;
  if (fault.reason == Reason::kMissingAttribute) seen = fault.allowed & ~fault.seen;
  if (fault.reason == Reason::kForbiddenAttribute) seen = fault.seen & ~fault.allowed;
  const Wording& wording = wording_of(fault.reason);
  const bool bare = fault.seen == 0 && fault.allowed == 0 && !wording.without.empty();
  return fmt::format(fmt::runtime(bare ? wording.without : wording.with_values), subject,
                     value_text(fault, seen), value_text(fault, fault.allowed));
}

void add_help(Finding& finding, const Fault& fault) {
  const std::string_view remedy = wording_of(fault.reason).remedy;
  if (!remedy.empty()) finding.details.push_back(help(std::string(remedy)));
}

}  // namespace hv::check
