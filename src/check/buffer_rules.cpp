#include "check/buffer_rules.hpp"

#include <fmt/format.h>
#include <isa-l/crc.h>

#include "check/names.hpp"
#include "check/reasons.hpp"

namespace hv::check {
namespace {

// Reading a long buffer twice costs more than sending it. Once a QP has had so many bytes in long
// WRs, only some of them are watched.
constexpr uint64_t kLongRequest = 16 << 10;
constexpr uint64_t kAllLongBytes = 64 << 20;
constexpr uint32_t kLongRequestsPerSample = 16;

// So many earlier WRs are searched for one that has the same buffers.
constexpr size_t kComparedRequests = 8;

os::Range hull_of(std::span<const ibv_sge> sges) {
  os::Range hull;
  for (const ibv_sge& sge : sges) hull = hull | range_of(sge);
  return hull;
}

bool same_buffers(const SendRecord& a, const SendRecord& b) {
  return std::ranges::equal(a.buffers, b.buffers, [](const ibv_sge& x, const ibv_sge& y) {
    return range_of(x) == range_of(y) && x.lkey == y.lkey;
  });
}

// Cuts a receive's SGEs down to the first `length` bytes.
std::span<const ibv_sge> filled_part(queue::Receive& receive, uint32_t length) {
  size_t count = 0;
  for (; count < receive.num_sge && length > 0; ++count) {
    ibv_sge& sge = receive.sges[count];
    sge.length = std::min(sge.length, length);
    length -= sge.length;
  }
  return {receive.sges.data(), count};
}

std::string title_of(const SendRecord& request) {
  return fmt::format("{} of {}", name_of(kOpcodes, request.opcode),
                     counted(request.length, "byte"));
}

}  // namespace

BufferRules::BufferRules(MemoryRules& rules, verbs::Qp& qp) : rules_(rules), qp_(qp) {}

BufferRules::Posted* BufferRules::find(uint32_t count) {
  const uint32_t place = count - retired_ - 1;
  return place < posted_.size() ? &posted_[place] : nullptr;
}

MemoryRules::User BufferRules::user_of(const Posted& request) {
  return {request.site, [this, &request] {
            return checker_.reporter.detail("request",
                                            fmt::format("wr_id {} on QP {:#x}, {}", request.id,
                                                        qp_.number(), describe_process(getpid())),
                                            "posted", request.site);
          }};
}

void BufferRules::posting(const ibv_send_wr& wr, uint32_t) {
  Posted& request = posted_.emplace_back(wr);
  if (qp_.state() == IBV_QPS_ERR) return;  // A WR that is only flushed touches nothing.
  request.site = checker_.here();
  request.peer_qpn = qp_.type() == IBV_QPT_UD ? wr.wr.ud.remote_qpn : qp_.attributes().dest_qp_num;
  if (is_fetch(request.opcode)) request.fetch = rules_.fetches.begin(hull_of(request.buffers));
  request.misplaced = check_pages(request);
  if (request.misplaced || request.buffers.empty() || is_fetch(request.opcode) ||
      !is_sampled(request))
    return;
  request.news = news_from(request.peer_qpn);
  request.fetches = rules_.fetches.now();
  request.receives = rules_.receives.now();
  request.checksum = checksum_of(request, true);
  compare_with_earlier(request);
}

bool BufferRules::check_pages(const Posted& request) {
  const MemoryRules::User user = user_of(request);
  bool lost = false;
  for (const ibv_sge& sge : request.buffers) lost |= rules_.check_pages(checker_.own, sge, user);
  if (peer_ && request.remote.length > 0) lost |= rules_.check_pages(*peer_, request.remote, user);
  return lost;
}

bool BufferRules::is_sampled(const Posted& request) {
  return request.length < kLongRequest || (long_bytes_ += request.length) <= kAllLongBytes ||
         ++long_requests_ % kLongRequestsPerSample == 0;
}

// At the post the bytes are read in place, as the device is about to. Later they may be gone, which
// must not crash the program.
std::optional<uint32_t> BufferRules::checksum_of(const Posted& request, bool posting) {
  verbs::Driver& driver = checker_.driver;
  const shm::Hazard hazard(hint_, qp_.number(), 0);
  uint32_t checksum = 0;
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
      checksum = crc32_iscsi(const_cast<unsigned char*>(first), static_cast<int>(size), checksum);
    }
  }
  return checksum;
}

// A buffer that is posted again shows its change now. By the time of the poll, messages from the
// peer would have made the change look harmless.
void BufferRules::compare_with_earlier(const Posted& request) {
  if (!request.checksum) return;
  size_t left = kComparedRequests;
  for (auto earlier = posted_.rbegin() + 1; earlier != posted_.rend() && left-- > 0; ++earlier) {
    if (!earlier->checksum || !same_buffers(*earlier, request)) continue;
    if (earlier->checksum != request.checksum) {
      report_change(*earlier, "posted again");
      earlier->checksum.reset();
    }
    return;
  }
}

BufferRules::News BufferRules::news_from(uint32_t peer_qpn) const {
  const uint32_t block = block_of(peer_qpn);
  // Within one process, the receives of this QP's own messages would count.
  const uint32_t others = block == block_of(qp_.number())
                              ? 0
                              : rules_.polled_from[block].load(std::memory_order_relaxed);
  return {others + receives_polled_, checker_.own.qp(qp_.number()).expected_psn()};
}

// Brings the counts of what has arrived up to date. False if it cannot: a message shows in them
// only after its bytes have landed.
bool BufferRules::take_in_arrivals(const Posted& request) {
  const auto at_work = [&](const ProcessView& view) {
    return !view.shared.hazards.await(shm::Revoked::qp(qp_.number()), 0, false,
                                      [](auto&, auto&) { return false; });
  };
  const std::shared_ptr<ProcessView> peer = checker_.view_of(request.peer_qpn);
  if (at_work(checker_.own) || (peer && at_work(*peer))) return false;
  verbs::Cq& cq = qp_.recv_cq();
  std::unique_lock held(cq.lock, std::defer_lock);
  if (&cq != &qp_.send_cq() && !held.try_lock()) return false;
  cq.absorb();
  return true;
}

// Whether the peer may have told the program that the WR was delivered. The program sees a message
// when it polls it, but may see an RDMA WRITE as soon as it lands.
bool BufferRules::has_news(const Posted& request) const {
  if (is_xrc(qp_.type())) return true;  // Replies come to other QPs.
  const News now = news_from(request.peer_qpn);
  const bool only_sends = qp_.type() == IBV_QPT_UD || now.psn == psn_of_sends_;
  return now.polled != request.news.polled || (!only_sends && now.psn != request.news.psn);
}

// `action` is what the program is doing now, which has shown the change.
void BufferRules::report_change(const Posted& request, const char* action) {
  const os::Range bytes = hull_of(request.buffers);
  if (rules_.fetches.may_have_touched(bytes, request.fetches, request.fetch)) return;
  const bool may_know = !take_in_arrivals(request) || has_news(request) ||
                        rules_.receives.may_have_touched(bytes, request.receives);
  checker_.reporter.report({Rule::kSendBufferChanged, request.site, {}, may_know}, [&] {
    return Finding{
        fmt::format(
            "the buffer of {} at {:#x} changed before the request was retired{}", title_of(request),
            bytes.begin,
            may_know
                ? "; something came from the peer meanwhile, so it may have been delivered by then"
                : ""),
        {user_of(request).detail(),
         checker_.reporter.detail("change", "made before this call", action, checker_.here()),
         help("leave it alone until its completion or a later one is polled, or send it inline")}};
  });
}

void BufferRules::finished(uint32_t count, const Outcome& outcome) {
  Posted* request = outcome.done() ? nullptr : find(count);
  if (!request) return;
  request->checksum.reset();
  // The pages may have gone since the post. QpRules leaves those to us.
  if (outcome.fault && !request->misplaced) check_pages(*request);
}

void BufferRules::polled(const queue::Completion& completion, ibv_wc&) {
  if (completion.is_receive()) return check_receive(completion);
  for (; retired_ != completion.send_count && !posted_.empty(); ++retired_) {
    const Posted& request = posted_.front();
    if (request.checksum &&
        checksum_of(request, false).value_or(*request.checksum) != request.checksum)
      report_change(request, "polled");
    if (request.fetch != 0) rules_.fetches.end(request.fetch);
    posted_.pop_front();
  }
}

void BufferRules::received(const queue::Cqe& cqe) {
  if (cqe.status != IBV_WC_SUCCESS || cqe.opcode != IBV_WC_RECV) return;
  const uint32_t packets = cqe.byte_len <= mtu_ ? 1 : (cqe.byte_len - 1) / mtu_ + 1;
  psn_of_sends_ = (psn_of_sends_ + packets) & kPsnMask;
  queue::Receive receive;
  qp_.rq.with_queue([&](const queue::ReceiveQueue& queue) { queue.recall(cqe.wqe, receive); });
  rules_.receives.note(hull_of(filled_part(receive, cqe.byte_len)));
}

void BufferRules::check_receive(const queue::Completion& completion) {
  const queue::Cqe& cqe = completion.cqe;
  receives_polled_.add();
  rules_.polled_from[block_of(cqe.src_qp)].fetch_add(1, std::memory_order_relaxed);
  const bool filled = cqe.status == IBV_WC_SUCCESS && cqe.opcode == IBV_WC_RECV;
  if (!filled && cqe.reason != Reason::kUnmapped) return;
  queue::Receive receive;
  const Site site = qp_.rq.with_queue(
      [&](const queue::ReceiveQueue& queue) { return queue.recall(cqe.wqe, receive); });
  const auto detail = [&] {
    return checker_.reporter.detail("receive",
                                    fmt::format("wr_id {} on QP {:#x}, {}", completion.wr_id,
                                                qp_.number(), describe_process(getpid())),
                                    "posted", site);
  };
  const MemoryRules::User user{site, std::cref(detail)};
  for (const ibv_sge& sge : filled_part(receive, filled ? cqe.byte_len : UINT32_MAX))
    rules_.check_pages(checker_.own, sge, user);
}

void BufferRules::modified(ibv_qp_state from, const ibv_qp_attr& attr) {
  if (from != IBV_QPS_INIT || attr.qp_state != IBV_QPS_RTR || qp_.type() == IBV_QPT_UD) return;
  mtu_ = mtu_bytes(attr.path_mtu);
  psn_of_sends_ = attr.rq_psn & kPsnMask;
  // QpRules has introduced the two processes by now.
  std::shared_ptr<ProcessView> peer = checker_.driver.devices.host.knows(qp_.address().destination)
                                          ? checker_.view_of(attr.dest_qp_num)
                                          : nullptr;
  const std::lock_guard held(qp_.sq.lock());
  peer_ = std::move(peer);
}

void BufferRules::emptied(bool) {
  forget_posted();
  peer_.reset();
}

void BufferRules::forget_posted() {
  for (const Posted& request : posted_) {
    if (request.fetch != 0) rules_.fetches.end(request.fetch);
  }
  posted_.clear();
  retired_ = 0;
}

}  // namespace hv::check
