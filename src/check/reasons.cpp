#include "check/reasons.hpp"

#include <algorithm>

#include "base/profile.hpp"
#include "check/names.hpp"
#include "os/format.hpp"

namespace hv::check {
namespace {

// In every clause below, {0} is the fault's subject, {1} the value seen and {2} the value allowed.

// How to say a Reason.
struct Wording {
  std::string_view id;
  std::string_view with_values;
  std::string_view without_values;  // For a fault whose values are both 0, if that reads otherwise.
  std::string_view remedy;
};

constexpr auto kWordings = std::to_array<Wording>({
    {},
    {"system-call", "{0} failed with {1}", "{0} failed",
     "`hostverbs doctor` shows what this machine allows"},
    {"unsupported", "the device does not support {1} in {0}", "the device does not support {0}"},
    {"bad-value", "{0} is {1}, and must be {2}", "the call cannot take {0}"},
    {"past-limit", "{0} is {1}, and can be at most {2}"},
    {"in-use", "{0} {1} is in use already", "{0} is in use already"},
    {"wrong-state", "{0} is {1}, and the call needs {2}", "the call does not apply to {0}"},
    {"missing-attribute", "{0} lacks {1}; it needs {2}"},
    {"forbidden-attribute", "{0} has {1}, which is not allowed here; it may have {2}"},
    {"foreign-object", "the call's objects belong to different contexts", "",
     "make objects that work together through one ibv_context"},
    {"parents-object", "the {0} belongs to the parent of this forked process", "",
     "open the device anew in the child, and leave the child with _exit or exec"},
    {"queue-full", "the queue is full, with {2} {0}", "",
     "poll completions to free slots, or create a deeper queue"},
    {"unknown-key", "{0} {1} is not the key of any region"},
    {"other-pd", "the {0} belongs to PD {1}, and the queue to PD {2}", "",
     "register the memory in the PD of the QP that uses it, or in that of its SRQ"},
    {"out-of-range", "the range ends at byte {1}, and the {0} covers {2} bytes"},
    {"region-access", "the request needs {1}, and the region of its {0} has {2}"},
    {"qp-access", "the request needs {1}, and the target QP's {0} are {2}", "",
     "set them with IBV_QP_ACCESS_FLAGS when the target QP enters INIT"},
    {"unmapped", "the page at {1} is not mapped, or was replaced", "",
     "keep memory mapped from before ibv_reg_mr until after ibv_dereg_mr"},
    {"reserved", ""},
    {"misaligned", "{0} is {1}, which is not a multiple of {2}"},
    {"bad-length", "the {0} is {1} bytes, and must be {2}"},
    {"mtu-mismatch", "{0} is {1} bytes, and the peer's is {2}", "",
     "give both QPs the same path_mtu, and no more than the port's active_mtu"},
    {"receive-too-short", "the message has {1} bytes, and the receive has room for {2}"},
    {"no-receive", "no receive was posted"},
    {"cq-overrun", "{0} has overrun", "",
     "make each CQ as large as all the queues that complete on it"},
    {"no-route", "there is no route for {0} {1}", "there is no route for {0}"},
    {"peer-missing", "no QP has the number in {0}"},
    {"peer-dead", "the peer's process has ended"},
    {"peer-not-ready", "the peer's QP is in {1}, where it takes no requests", "the peer is {0}"},
    {"peer-mismatch", "the peer's {0} is {2}, and this QP needs it to be {1}", "",
     "check what the two sides exchange, and that both apply it"},
    {"psn-mismatch", "{0} is {1}, and the peer expects {2}", "",
     "give each QP the other's sq_psn as its rq_psn"},
    {"qkey-mismatch", "remote_qkey is {1}, and the receiver's qkey is {2}"},
    {"no-answer", "the peer did not answer"},
    {"nak", "the peer refused it with NAK {0} {1}"},
    {"injected", "--fault injected this failure"},
    {"other-qp", "the {0} is of a type 2 window that QP {1} bound, and the request came to QP {2}",
     "", "bind the window through the QP that the requests reach, or use a window of type 1"},
    {"no-window", "{0} {1} is not the key of a type 2 window of this PD and QP", "",
     "give the key of the window's last bind; regions and type 1 windows cannot be invalidated"},
    {"no-xrc-srq", "no SRQ in the target QP's XRC domain has the number {1} of remote_srqn", "",
     "send the number from ibv_get_srq_num, and open both domains on one file"},
    {"no-object", "the argument {1} is not an {0}, or that object has been destroyed",
     "the argument is a null pointer, and not an {0}",
     "pass the pointer that the creating call returned, and not the address of a copy or of a "
     "wrapper; destroy each object once"},
    {"below-limit", "{0} is {1}, and must be at least {2}"},
    {"page-protection", "{0} access is asked for, and the page at {1} is mapped {2}", "",
     "register a read-only mapping without LOCAL_WRITE, REMOTE_WRITE and REMOTE_ATOMIC, or change "
     "its protection first"},
    {"overwritten", "the handle or context field of the {0} at {1} has been overwritten", "",
     "leave the fields of verbs objects as they are, and look for a stray write"},
    {"link-fault", "`hostverbs link` {0}", "",
     "`hostverbs link` lists the settings, and `hostverbs link ADDRESS clear` removes them"},
    {"port-down", "{0} is down"},
});
static_assert(kWordings.size() == static_cast<size_t>(kLastReason) + 1);

// A subject that would not read well in its reason's clause.
struct OwnClause {
  Reason reason;
  std::string_view subject;
  std::string_view clause;
  std::string_view remedy = {};  // Replaces that of the reason.
};

constexpr auto kOwnClauses = std::to_array<OwnClause>({
    {Reason::kUnsupported, "qp_type", "the device does not support QPs of type {1}"},
    {Reason::kUnsupported, "opcode", "the device does not support the packet's opcode"},
    {Reason::kBadValue, "a HOSTVERBS_ variable", "a HOSTVERBS_ variable has a bad value"},
    {Reason::kBadValue, "an unused GID index", "index {1} of the GID table is empty",
     "a GID table may have holes; scan all of gid_tbl_len, or call ibv_query_gid_table"},
    {Reason::kBadValue, "device", "the device is not one that ibv_get_device_list gave"},
    {Reason::kBadValue, "ece", "the ece is null, or the id has a QP already"},
    {Reason::kBadValue, "level", "the selectivity level is {1}, and can be at most {2}"},
    {Reason::kBadValue, "opcode sequence", "the opcodes of its packets are out of sequence"},
    {Reason::kBadValue, "path_mtu", "path_mtu is {1}, and must be an ibv_mtu such as IBV_MTU_1024"},
    {Reason::kBadValue, "pkey", "the P_Key table does not hold {1}"},
    {Reason::kBadValue, "ps", "ps is {1}, which is not a port space that the device supports"},
    {Reason::kBadValue, "sa_family", "sa_family is {1}, which does not suit this id"},
    {Reason::kBadValue, "type", "type is {1}, which the call does not know"},
    {Reason::kInUse, "gid", "the QP is attached to that group already"},
    {Reason::kInUse, "multicast group", "the id has joined that group already"},
    {Reason::kInUse, "objects that use it", "other objects still use it"},
    {Reason::kInUse, "the file's XRC domain", "the file has an XRC domain already"},
    {Reason::kInUse, "the id's QP", "the id has a QP already"},
    {Reason::kInUse, "windows", "the region still has memory windows bound to it ({1})"},
    {Reason::kWrongState, "cur_qp_state", "cur_qp_state is {1}, and the QP is in {2}"},
    {Reason::kOtherPd, "buf", "the buffer belongs to PD {1}, and the call names PD {2}"},
    {Reason::kMisaligned, "iova", "iova is {1} bytes into its page, and addr is {2} into its own"},
    {Reason::kBadLength, "longest", "the message has {1} bytes, and this QP sends at most {2}"},
    {Reason::kBadLength, "DMA length", "its packets carry {1} bytes, and its header says {2}"},
    {Reason::kMtuMismatch, "active_mtu", "path_mtu is {1} bytes, and the port's active_mtu is {2}"},
    {Reason::kMtuMismatch, "payload", "a packet has {1} bytes, and the receiver's path_mtu is {2}"},
    {Reason::kNoRoute, "another host, from a RoCE v1 GID",
     "sgid_index names a RoCE v1 GID, with which this device reaches no other host"},
    {Reason::kNoRoute, "remote_qpn", "a datagram to a group has remote_qpn {1}, and needs {2}"},
    {Reason::kPeerMissing, "qp_num in that XRC domain", "no QP of that XRC domain has that qp_num"},
    {Reason::kPeerMissing, "the id's connection", "the id's connection has ended"},
    {Reason::kNoObject, "buf", "the argument is not a buffer from ibv_alloc_buf"},
    {Reason::kBelowLimit, "max_dest_rd_atomic",
     "the target QP's max_dest_rd_atomic is 0, so it serves no reads or atomics"},
});

// Where the limit on a subject comes from.
struct Limit {
  std::string_view subject;
  std::string_view origin;
  uint32_t Profile::*in_profile = nullptr;  // If --like can change it.
};

constexpr auto kLimits = std::to_array<Limit>({
    {"max_send_wr", "max_qp_wr of ibv_query_device", &Profile::max_qp_wr},
    {"max_recv_wr", "max_qp_wr of ibv_query_device", &Profile::max_qp_wr},
    {"max_wr", "max_srq_wr of ibv_query_device", &Profile::max_qp_wr},
    {"max_send_sge", "max_sge of ibv_query_device", &Profile::max_sge},
    {"max_recv_sge", "max_sge of ibv_query_device", &Profile::max_sge},
    {"max_sge", "max_srq_sge of ibv_query_device", &Profile::max_sge},
    {"cqe", "max_cqe of ibv_query_device", &Profile::max_cqe},
    {"max_rd_atomic", "max_qp_init_rd_atom of ibv_query_device", &Profile::max_qp_rd_atom},
    {"initiator_depth", "max_qp_init_rd_atom of ibv_query_device", &Profile::max_qp_rd_atom},
    {"max_dest_rd_atomic", "max_qp_rd_atom of ibv_query_device", &Profile::max_qp_rd_atom},
    {"responder_resources", "max_qp_rd_atom of ibv_query_device", &Profile::max_qp_rd_atom},
    {"max_inline_data", "the device's own, which no query gives", &Profile::max_inline_data},
    {"comp_vector", "num_comp_vectors of the ibv_context"},
    {"sgid_index", "the port's GID table, which ibv_query_gid_table gives"},
    {"GID index", "gid_tbl_len of ibv_query_port"},
    {"pkey_index", "pkey_tbl_len of ibv_query_port"},
    {"srq_limit", "the SRQ's max_wr"},
    {"num_sge", "the max_send_sge, max_recv_sge or max_sge that the queue was created with"},
    {"the length of the inline data", "the max_inline_data that the QP was created with"},
    {"sends", "the max_send_wr that the QP was created with"},
    {"receives", "the max_recv_wr or max_wr that the queue was created with"},
});

// The limits on how many objects exist, which are fields of ibv_device_attr.
constexpr auto kObjectLimits = std::to_array<std::string_view>(
    {"max_pd", "max_ah", "max_cq", "max_srq", "max_qp", "max_mr", "max_total_mcast_qp_attach"});
// The other limits on a total, whose subject says what is counted.
constexpr auto kTotals = std::to_array<std::string_view>(
    {"connections", "ephemeral ports", "source ports", "peers", "processes with the device open",
     "openings of an XRC domain", "bytes of device memory", "bytes of queues"});

const Wording& wording_of(Reason reason) { return kWordings.at(static_cast<size_t>(reason)); }

bool is_about(const Fault& fault, auto... endings) {
  return (std::string_view(fault.subject).ends_with(endings) || ...);
}

bool holds_bits(const Fault& fault) { return is_about(fault, "mask", "flags", "access"); }

// Null for most faults.
const OwnClause* own_clause_of(const Fault& fault) {
  const auto* own = std::ranges::find_if(kOwnClauses, [&](const OwnClause& one) {
    return one.reason == fault.reason && one.subject == fault.subject;
  });
  return own == kOwnClauses.end() ? nullptr : own;
}

std::string_view clause_for(const Fault& fault) {
  if (const OwnClause* own = own_clause_of(fault)) return own->clause;
  const std::string_view subject = fault.subject;
  if (fault.reason == Reason::kPastLimit) {
    if (std::ranges::count(kObjectLimits, subject) > 0)
      return "the process has reached {0} of ibv_query_device, which is {2}";
    if (std::ranges::count(kTotals, subject) > 0) return "the limit of {2} {0} would be exceeded";
    if (subject.ends_with("(ulimit -f)")) return "{0} is {2} bytes, and the device needs {1}";
    if (fault.allowed == 0) return "{0} is {1}, and must be 0";
  }
  const Wording& wording = wording_of(fault.reason);
  const bool bare = fault.seen == 0 && fault.allowed == 0 && !wording.without_values.empty();
  return bare ? wording.without_values : wording.with_values;
}

// One of a fault's values, as the headers would write it.
std::string value_text(const Fault& fault, uint64_t value) {
  switch (fault.reason) {
    case Reason::kSystemCall:
      return errno_name(static_cast<int>(value));
    case Reason::kOutOfRange:
    case Reason::kOtherPd:
    case Reason::kBelowLimit:
      return std::to_string(static_cast<int64_t>(value));
    case Reason::kUnmapped:
    case Reason::kNoObject:
    case Reason::kOverwritten:
    case Reason::kPageProtection:
      return os::format("{:#x}", value);
    default:
      break;
  }
  if (fault.reason == Reason::kRegionAccess || is_about(fault, "access", "access_flags"))
    return value == 0 ? "no flags" : names_of_bits(kAccessFlags, value);
  if (is_about(fault, "qp_state")) return name_of(kQpStates, value);
  if (is_about(fault, "qp_type")) return name_of(kQpTypes, value);
  if (fault.subject == std::string_view("attr_mask")) return names_of_bits(kQpAttributes, value);
  const bool hexadecimal = holds_bits(fault) || is_about(fault, "key", "addr", "qp_num", "qpn",
                                                         "srqn", "psn", "syndrome");
  return hexadecimal ? os::format("{:#x}", value) : std::to_string(value);
}

std::string seen_text(const Fault& fault) {
  if (fault.reason == Reason::kMissingAttribute)
    return value_text(fault, fault.allowed & ~fault.seen);
  const bool extra_bits = fault.reason == Reason::kForbiddenAttribute ||
                          (fault.reason == Reason::kUnsupported && holds_bits(fault));
  return value_text(fault, extra_bits ? fault.seen & ~fault.allowed : fault.seen);
}

std::string allowed_text(const Fault& fault) {
  if (fault.reason == Reason::kMisaligned) return std::to_string(fault.allowed);
  if (fault.reason != Reason::kPageProtection) return value_text(fault, fault.allowed);
  constexpr auto kProtections =
      std::to_array<std::string_view>({"PROT_READ", "PROT_WRITE", "PROT_EXEC"});
  if (fault.allowed == 0) return "PROT_NONE";
  const std::string flags = names_of_bits(kProtections, fault.allowed);
  return is_about(fault, "write") ? "read-only (" + flags + ")" : flags;
}

std::string subject_text(const Fault& fault) {
  std::string subject = fault.subject;
  if (fault.reason != Reason::kNoObject && fault.reason != Reason::kOverwritten) return subject;
  return subject == "channel" ? "ibv_comp_channel" : "ibv_" + subject;
}

void add_limit(Finding& finding, const Fault& fault) {
  if (fault.reason != Reason::kPastLimit && fault.reason != Reason::kQueueFull) return;
  const auto* limit = std::ranges::find(kLimits, fault.subject, &Limit::subject);
  if (limit == kLimits.end()) return;
  const bool changed = limit->in_profile && Profile().*limit->in_profile != fault.allowed;
  finding.details.push_back(
      {"limit", os::format("{}{}", limit->origin, changed ? "; --like has set it" : "")});
}

}  // namespace

std::string_view reason_id(Reason reason) { return wording_of(reason).id; }

std::string explain(const Fault& fault) {
  if (fault.reason == Reason::kBadValue && fault.subject == std::string_view("opcode")) {
    return os::format("the opcode is {}, and this QP takes {}", name_of(kOpcodes, fault.seen),
                      names_of_bits(kOpcodes, fault.allowed));
  }
  return os::format(fmt::runtime(clause_for(fault)), subject_text(fault), seen_text(fault),
                    allowed_text(fault));
}

void add_help(Finding& finding, const Fault& fault) {
  add_limit(finding, fault);
  std::string_view remedy = wording_of(fault.reason).remedy;
  if (const OwnClause* own = own_clause_of(fault); own && !own->remedy.empty())
    remedy = own->remedy;
  if (fault.reason == Reason::kNoObject && fault.seen == 0)
    remedy = "check the result of the call that should have made the object";
  if (fault.reason == Reason::kPageProtection && !is_about(fault, "write")) remedy = {};
  if (!remedy.empty()) finding.details.push_back(help(std::string(remedy)));
}

}  // namespace hv::check
