#include "check/path_rules.hpp"

#include "check/names.hpp"
#include "check/objects.hpp"
#include "check/reasons.hpp"
#include "os/format.hpp"

namespace hv::check {
namespace {

using LinkKind = shm::QpStatistics::Link;

// One end of a connection, as its process's segment shows it.
struct QpEnd {
  [[nodiscard]] const shm::QpRecord& record() const { return process.qp(qpn); }
  // Null if the process is not checked.
  [[nodiscard]] const Journal::QpEntry* journal() const {
    return process.journal() ? &process.journal()->qps[index_of(qpn)] : nullptr;
  }
  [[nodiscard]] Detail describe() const { return process.describe_qp(label, qpn); }

  const ProcessView& process;
  uint32_t qpn;
  const char* label;
};

void check_grh(Checker& checker, const QpEnd& ours, const queue::AddressVector& path, Site site) {
  if (path.global || checker.driver.profile.infiniband) return;
  checker.reporter.report({Rule::kMissingGrh, site}, [&] {
    return Finding{"a QP's path has no GRH, which works here on one host; RoCE hardware refuses it",
                   {ours.describe(), help(kGrhRemedy)}};
  });
}

// A note, since RoCE v1 works between adapters on one Ethernet segment.
template <class Describe>
void check_gid_type(Reporter& reporter, const queue::AddressVector& path, Site site,
                    Describe user) {
  if (!path.roce_v1) return;
  reporter.report({Rule::kRoceV1Gid, site}, [&] {
    return Finding{
        os::format("sgid_index names a RoCE v1 GID, for {}; its packets cross no router, "
                   "and a peer that uses RoCE v2 drops them",
                   path.source.text()),
        {user(), help(kRoceV1Remedy)}};
  });
}

// `peer` is null for the port's MTU.
void report_mtu(Reporter& reporter, const QpEnd& ours, const QpEnd* peer, uint32_t their_mtu,
                Site site) {
  const Fault fault{Reason::kMtuMismatch, peer ? "path_mtu" : "active_mtu",
                    mtu_bytes(ours.record().mtu), mtu_bytes(their_mtu)};
  reporter.report({Rule::kMtuMismatch, site, fault}, [&] {
    Finding finding{explain(fault), {ours.describe()}};
    if (peer) finding.details.push_back(peer->describe());
    add_help(finding, fault);
    return finding;
  });
}

// A note, since the program may never have that many reads in flight.
void check_read_depth(Reporter& reporter, const QpEnd& requester, const QpEnd& responder,
                      Site site) {
  const Journal::QpEntry* entry = requester.journal();
  if (!entry || !(responder.record().access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)))
    return;
  // Seq_cst: with the store in check_connection(), at least one side sees both limits.
  const unsigned issued = entry->max_rd_atomic.load(std::memory_order_seq_cst);
  const unsigned served = responder.record().max_dest_rd_atomic;
  if (issued <= served) return;
  reporter.report({Rule::kRdAtomicMismatch, site, {}, true}, [&] {
    Detail reader = requester.describe();
    reader.label = "reader";
    reader.action = "taken to RTS";
    reader.stack = requester.process.stack(entry->ready);
    Detail target = responder.describe();
    target.label = "target";
    if (std::string_view(requester.label) == "peer")
      std::swap(reader, target);  // The first detail has the finding's own stack.
    return Finding{
        os::format("a QP's max_rd_atomic is {}, and its peer's max_dest_rd_atomic is only {}; "
                   "hardware fails the connection if more reads and atomics are in flight",
                   issued, served),
        {reader, target, help(kReadDepthRemedy)}};
  });
}

void check_against_peer(Reporter& reporter, const QpEnd& ours, const QpEnd& peer, Site site) {
  if (peer.record().mtu != ours.record().mtu)
    report_mtu(reporter, ours, &peer, peer.record().mtu, site);
  check_read_depth(reporter, peer, ours, site);
  if (!has_one_sided_wire(ours.record(), peer.record())) return;
  // A note, since the side without the option can still send.
  reporter.report({Rule::kPeerMismatch, site, kOneSidedWire, true}, [&] {
    return Finding{explain_one_sided_wire(ours.record()),
                   {ours.describe(), peer.describe(), help(kWireRemedy)}};
  });
}

}  // namespace

bool has_one_sided_wire(const shm::QpRecord& ours, const shm::QpRecord& theirs) {
  const LinkKind our_link = ours.statistics.link;
  const LinkKind their_link = theirs.statistics.link;
  return our_link != LinkKind::kNone && their_link != LinkKind::kNone &&
         (our_link == LinkKind::kWire) != (their_link == LinkKind::kWire);
}

std::string explain_one_sided_wire(const shm::QpRecord& ours) {
  return ours.statistics.link == LinkKind::kWire
             ? "this process has --wire or --pcap, and its peer on this host lacks the option, so "
               "no packet reaches the peer"
             : "the peer has --wire or --pcap, and this process lacks the option, so it receives "
               "none "
               "of the peer's packets";
}

std::shared_ptr<ProcessView> check_connection(Checker& checker, verbs::Qp& qp,
                                              const ibv_qp_attr& attr, Site site) {
  verbs::Driver& driver = checker.driver;
  const queue::AddressVector& path = qp.address();
  const bool can_send = attr.qp_state == IBV_QPS_RTS;
  Journal::QpEntry& entry = checker.own.journal()->qps[index_of(qp.number())];
  if (can_send) {
    checker.note(entry.ready, site);
    // Seq_cst: pairs with the load in check_read_depth().
    entry.max_rd_atomic.store(attr.max_rd_atomic, std::memory_order_seq_cst);
  }
  std::shared_ptr<ProcessView> process;
  if (driver.devices.host.knows(path.destination)) {
    if (!can_send) driver.peers().introduce(attr.dest_qp_num);  // The wire would not.
    process = checker.view_of(attr.dest_qp_num);
  }

  const QpEnd ours{checker.own, qp.number(), "qp"};
  if (!can_send) {
    check_grh(checker, ours, path, site);
    check_gid_type(checker.reporter, path, site, [&] { return ours.describe(); });
    if (const ibv_mtu most = driver.devices.host.mtu_at(path.source); attr.path_mtu > most)
      report_mtu(checker.reporter, ours, nullptr, most, site);
  }
  if (!process) return nullptr;
  // Each side shows its attributes before it looks at the other's, so at least one sees both.
  const QpEnd peer{*process, attr.dest_qp_num, "peer"};
  if (shm::QpRecord::can_receive(peer.record().load_state()) &&
      peer.record().dest_qpn == qp.number()) {
    can_send ? check_read_depth(checker.reporter, ours, peer, site)
             : check_against_peer(checker.reporter, ours, peer, site);
  }
  return process;
}

void check_address_handle(Reporter& reporter, const verbs::Ah& ah) {
  check_gid_type(reporter, ah, ah.mark, [&] { return describe_object(reporter, ah); });
}

void check_destination(Reporter& reporter, verbs::Qp& qp, const ibv_send_wr& wr) {
  // The option is a whole process's, so one look at each destination process is enough.
  static std::array<os::Relaxed<bool>, block_of(kQpnMask) + 1> looked_at;
  const auto& address = *static_cast<const queue::AddressVector*>(wr.wr.ud.ah);
  const uint32_t qpn = wr.wr.ud.remote_qpn;
  verbs::Driver& driver = qp.driver();
  if (!address.by_wire || looked_at[block_of(qpn)]) return;
  looked_at[block_of(qpn)] = true;
  if (!driver.devices.host.knows(address.destination)) return;
  driver.peers().introduce(qpn);
  std::optional<verbs::MappedProcess> mapped = driver.peers().mapped_process(block_of(qpn));
  if (!mapped) return;
  const ProcessView process(std::move(*mapped));
  if (!has_one_sided_wire(qp.record(), process.qp(qpn))) return;
  const Site site = reporter.stacks.here();
  reporter.report({Rule::kPeerMismatch, site, kOneSidedWire}, [&] {
    return Finding{
        "a datagram is lost: " + explain_one_sided_wire(qp.record()),
        {reporter.call_detail(site), process.describe_qp("peer", qpn), help(kWireRemedy)}};
  });
}

}  // namespace hv::check
