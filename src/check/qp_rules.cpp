#include "check/qp_rules.hpp"

#include <fmt/format.h>
#include <isa-l/crc.h>

#include "check/names.hpp"
#include "check/reasons.hpp"

namespace hv::check {
namespace {

// Reading a long buffer twice costs more than sending it. Once a QP has had so many bytes in long
// requests, only some of them are watched.
constexpr uint64_t kLongRequest = 16 << 10;
constexpr uint64_t kAllLongBytes = 64 << 20;
constexpr uint32_t kLongRequestsPerSample = 16;

}  // namespace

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
  if (qp_.state() != IBV_QPS_ERR) {
    const bool sampled = request.length < kLongRequest ||
                         (long_bytes_ += request.length) <= kAllLongBytes ||
                         ++long_requests_ % kLongRequestsPerSample == 0;
    // Looking at pages takes system calls, and a stream may use the same ones again and again.
    if (sampled || posted_.empty() || !request.has_bytes_of(posted_.back())) {
      check_pages(request);
    } else {
      request.reported = posted_.back().reported;
    }
    if (sampled && !request.reported && !is_fetch(request.opcode)) {
      request.arrivals = arrivals_from(request.peer_qpn);
      request.digest = digest_of(request, true);
    }
    check_fence(request);
  }
  fetches_ += is_fetch(request.opcode);
  posted_.push_back(std::move(request));
}

void QpRules::check_pages(Posted& request) {
  const auto user = [&] { return describe(request); };
  for (const ibv_sge& sge : request.buffers) {
    request.reported |= checker_.has_lost_pages(checker_.own, sge, request.site, user);
  }
  if (peer_ && request.remote.length > 0) {
    request.reported |= checker_.has_lost_pages(*peer_, request.remote, request.site, user);
  }
}

void QpRules::check_fence(Posted& request) {
  const bool fetches = is_fetch(request.opcode);
  if (fetches_ == 0 && !fetches) return;
  bool fenced = request.fenced;
  size_t left = kLookBack;
  // A fetch that is too far back to look at may still change the buffer.
  if (fetches_ > 0 && posted_.size() > left &&
      !std::cmp_equal(std::count_if(posted_.end() - kLookBack, posted_.end(),
                                    [](const Posted& one) { return is_fetch(one.opcode); }),
                      fetches_))
    request.digest.reset();
  for (auto earlier = posted_.rbegin(); earlier != posted_.rend() && left-- > 0;
       fenced |= earlier++->fenced) {
    const bool earlier_fetches = is_fetch(earlier->opcode);
    if (!fetches && !earlier_fetches) continue;
    const os::Range local = request.shared_locally(*earlier);
    // The device itself changes those bytes.
    if (!local.empty()) request.digest = earlier->digest = std::nullopt;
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

// At its post the device reads the bytes as they are. Later they may be gone, which is no crash.
std::optional<uint32_t> QpRules::digest_of(const Posted& request, bool posting) {
  if (request.buffers.empty()) return std::nullopt;
  verbs::Driver& driver = checker_.driver;
  const shm::Hazard hazard(hint_, qp_.number(), 0);
  uint32_t digest = 0;
  for (const ibv_sge& sge : request.buffers) {
    mr::Extent extent{};
    if (sge.length == 0) continue;
    if (driver.shared.keys.resolve(sge.lkey, {false, qp_.pd_number(), mr::KeyEntry::kLive},
                                   sge.addr, sge.length, extent)) {
      return std::nullopt;
    }
    std::array<std::byte, 16 << 10> copy;
    for (size_t left = sge.length, size = 0; left > 0; left -= size, extent.address += size) {
      size = std::min(left, copy.size());
      const std::byte* bytes = posting && extent.cautions(size) == 0 ? extent.data() : nullptr;
      if (!bytes && driver.regions.memory.read(extent, copy.data(), size) != 0) return std::nullopt;
      const auto* first = reinterpret_cast<const unsigned char*>(bytes ? bytes : copy.data());
      digest = crc32_iscsi(const_cast<unsigned char*>(first), static_cast<int>(size), digest);
    }
  }
  return digest;
}

// Changes with whatever the program could learn of a delivery from.
uint64_t QpRules::arrivals_from(uint32_t peer_qpn) const {
  const uint32_t block = block_of(peer_qpn);
  // Within one process, our own messages would count.
  const uint32_t messages = block == block_of(qp_.number())
                                ? 0
                                : checker_.arrivals[block].load(std::memory_order_relaxed);
  // A protocol over datagrams may give one up on any word from the peer, however early it landed.
  const uint32_t polled = qp_.type() == IBV_QPT_UD ? uint32_t{receives_polled_} : 0;
  return uint64_t{checker_.own.qp(qp_.number()).expected_psn()} << 32 |
         (messages + receives_ + polled);
}

bool QpRules::something_arrived(const Posted& request) {
  if (is_xrc(qp_.type())) return true;  // Replies come to other QPs.
  // A request shows in the counts only after its bytes have landed.
  const auto at_work = [&](const ProcessView& view) {
    return !view.shared.hazards.await(verbs::Revoked::qp(qp_.number()), 0, false,
                                      [](auto&, auto&) { return false; });
  };
  const std::shared_ptr<ProcessView> peer = checker_.view_of(request.peer_qpn);
  if (at_work(checker_.own) || (peer && at_work(*peer))) return true;
  verbs::Cq& cq = qp_.recv_cq();
  std::unique_lock held(cq.lock, std::defer_lock);
  if (&cq != &qp_.send_cq() && !held.try_lock()) return true;
  cq.absorb();
  return arrivals_from(request.peer_qpn) != request.arrivals;
}

void QpRules::check_buffers(const Posted& request) {
  if (!request.digest || digest_of(request, false).value_or(*request.digest) == request.digest)
    return;
  const bool may_know = something_arrived(request);
  reporter_.report({Rule::kSendBufferChanged, request.site, {}, may_know}, [&] {
    Finding finding{
        fmt::format(
            "the buffer of {} at {:#x} changed before the request was retired{}", title(request),
            request.buffers.front().addr,
            may_know
                ? "; something came from the peer meanwhile, so it may have been delivered by then"
                : ""),
        {describe(request),
         reporter_.detail("retired", "by a poll of the send CQ", "polled", checker_.here())}};
    finding.details.push_back(
        help("leave it alone until its completion or a later one is polled, or send it inline"));
    return finding;
  });
}

void QpRules::received(const queue::Cqe& cqe) {
  receives_.add();
  checker_.arrivals[block_of(cqe.src_qp)].fetch_add(1, std::memory_order_relaxed);
}

void QpRules::polled(const queue::Completion& completion, ibv_wc&) {
  if (completion.is_receive()) {
    receives_polled_.add();
    return check_receive(completion);
  }
  for (; retired_ != completion.send_count && !posted_.empty(); ++retired_) {
    check_buffers(posted_.front());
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
  const queue::AddressVector path = driver.port.resolve(attr.ah_attr);
  std::shared_ptr<ProcessView> peer;
  if (driver.port.had_address(path.destination)) {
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
  if (const ibv_mtu most = driver.port.mtu_at(path.source); attr.path_mtu > most) {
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
