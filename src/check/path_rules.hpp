// The rules about how a QP is connected: its path, and whether its attributes suit its peer's.
#pragma once

#include "check/checker.hpp"
#include "verbs/ah.hpp"
#include "verbs/qp.hpp"

namespace hv::check {

inline constexpr Fault kOneSidedWire{Reason::kPeerMismatch, "link"};
constexpr const char* kWireRemedy = "give --wire or --pcap to both processes, or to neither";

// True if only one of two QPs on this host uses the wire, so that its packets reach nobody.
bool has_one_sided_wire(const shm::QpRecord& ours, const shm::QpRecord& theirs);
// For such a pair: a clause that says which side lacks the option.
std::string explain_one_sided_wire(const shm::QpRecord& ours);

void check_address_handle(Reporter& reporter, const verbs::Ah& ah);

// The callers of the rest hold no lock.

// For a connected QP that has entered RTR or RTS. Returns its peer's process, if that shares its
// segment with us.
std::shared_ptr<ProcessView> check_connection(Checker& checker, verbs::Qp& qp,
                                              const ibv_qp_attr& attr, Site site);
// For a datagram that a UD QP has accepted.
void check_destination(Reporter& reporter, verbs::Qp& qp, const ibv_send_wr& wr);

}  // namespace hv::check
