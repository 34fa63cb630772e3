#include "check/buffer_rules.hpp"

#include <isa-l/crc.h>

#include "check/names.hpp"
#include "check/objects.hpp"
#include "check/reasons.hpp"
#include "os/format.hpp"

namespace hv::check {
namespace {

// Reading a long buffer twice costs more than sending it. Once a QP has had so many bytes in long
// WRs, only some of them are watched.
constexpr uint64_t kLongRequest = 16 << 10;
constexpr uint64_t kAllLongBytes = 64 << 20;
constexpr uint32_t kLongRequestsPerSample = 16;

// So many earlier WRs are searched for one that has the same buffers.
constexpr size_t kComparedRequests = 8;

constexpr const char* kSendRemedy =
    "leave it alone until its completion or a later one is polled, or send it inline";
constexpr const char* kFetchRemedy =
    "leave it alone until its completion or a later one is polled; to give the request up, move "
    "the "
    "QP to ERR and poll the flush";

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

}  // namespace

// Describes a send WR for MemoryRules.
class BufferRules::SendUser final : public MemoryRules::User {
 public:
  SendUser(const BufferRules& rules, const Posted& request, bool retired = false)
      : User(request.site), rules_(rules), request_(request), retired_(retired) {}

  [[nodiscard]] bool has_landed() const override { return retired_ && request_.fetch != 0; }

  [[nodiscard]] std::string title() const override {
    return os::format("{} of {}", name_of(kOpcodes, request_.opcode),
                      counted(request_.length, "byte"));
  }

  [[nodiscard]] Detail detail() const override {
    return rules_.checker_.reporter.detail(
        "request",
        os::format("wr_id {} on {}, {}", request_.id, name_of_qp(rules_.qp_),
                   describe_process(getpid())),
        "posted", site);
  }

 private:
  const BufferRules& rules_;
  const Posted& request_;
  bool retired_;
};

BufferRules::BufferRules(MemoryRules& rules, verbs::Qp& qp) : rules_(rules), qp_(qp) {}

BufferRules::Posted* BufferRules::find(uint32_t count) {
  const uint32_t place = count - retired_ - 1;
  return place < posted_.size() ? &posted_[place] : nullptr;
}

void BufferRules::posting(const ibv_send_wr& wr, uint32_t) {
  Posted& request = posted_.emplace_back(wr);
  if (qp_.state() == IBV_QPS_ERR) return;  // A WR that is only flushed touches nothing.
  request.site = checker_.here();
  request.peer_qpn = qp_.type() == IBV_QPT_UD ? wr.wr.ud.remote_qpn : qp_.attributes().dest_qp_num;
  request.news = news_from(request.peer_qpn);
  if (is_fetch(request.opcode)) {
    request.fetch = rules_.fetches.begin(hull_of(request.buffers));
    watches_memory_ |= !qp_.sq.signals(wr);
  }
  request.exempt = check_memory(request);
  if (request.exempt || request.buffers.empty() || !is_sampled(request)) return;
  request.watched = true;
  request.fetches = rules_.fetches.now();
  request.receives = rules_.receives.now();
  request.checksum = checksum_of(request, true);
  if (request.fetch == 0) compare_with_earlier(request);
}

// True if it has reported bytes that are not the program's.
bool BufferRules::check_memory(const Posted& request) {
  const SendUser user(*this, request);
  bool reported = false;
  for (const ibv_sge& sge : request.buffers)
    reported |= rules_.check_posted(checker_.own, sge, user) || rules_.check_addressable(sge, user);
  if (!peer_ || request.remote.length == 0) return reported;
  show_target(request);
  return rules_.check_posted(*peer_, request.remote, user) || reported;
}

// A target under a sanitizer checks the request itself, and finds the post's stack in our journal.
void BufferRules::show_target(const Posted& request) {
  const std::optional<ProcessView::Bytes> target = peer_->locate(request.remote);
  if (!target || !(target->region->cautions_for(target->addresses) & mr::KeyEntry::kOwnerOnly))
    return;
  Journal::QpEntry& entry = checker_.own.journal()->qps[index_of(qp_.number())];
  checker_.note(entry.posted, request.site);
  entry.target_begin = target->addresses.begin;
  entry.target_end = target->addresses.end;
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

// Whether the buffers differ from their checksum, and no other RDMA READ or atomic explains that.
bool BufferRules::has_changed(const Posted& request) {
  return request.checksum &&
         checksum_of(request, false).value_or(*request.checksum) != request.checksum &&
         !rules_.fetches.may_have_touched(hull_of(request.buffers), request.fetches, request.fetch);
}

// A buffer that is posted again shows its change now. By the time of the poll, messages from the
// peer would have made the change look harmless.
void BufferRules::compare_with_earlier(const Posted& request) {
  if (!request.checksum) return;
  size_t left = kComparedRequests;
  for (auto earlier = posted_.rbegin() + 1; earlier != posted_.rend() && left-- > 0; ++earlier) {
    if (!earlier->checksum || earlier->fetch != 0 || !same_buffers(*earlier, request)) continue;
    if (earlier->checksum == request.checksum) return;
    if (!rules_.fetches.may_have_touched(hull_of(request.buffers), earlier->fetches))
      report_change(*earlier, "posted again");
    earlier->checksum.reset();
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

// Whether the peer has made an RDMA WRITE or another one-sided request since the post.
bool BufferRules::was_written_to(const Posted& request) const {
  const uint32_t psn = news_from(request.peer_qpn).psn;
  return qp_.type() != IBV_QPT_UD && psn != psn_of_sends_ && psn != request.news.psn;
}

// Whether the program may have learnt, without the completion, that the device was done with the
// buffers. It sees a message only when it polls it, but an RDMA WRITE as soon as that lands.
bool BufferRules::may_know_of_end(const Posted& request) {
  // A QP in ERR touches no more memory, so a program may give up the buffers, and then drain the
  // CQ.
  if (qp_.state() == IBV_QPS_ERR) return true;
  // The replies to an XRC QP come to other QPs.
  if (is_xrc(qp_.type()) || (request.fetch != 0 && watches_memory_)) return true;
  return !take_in_arrivals(request) || was_written_to(request) ||
         news_from(request.peer_qpn).polled != request.news.polled;
}

// `action` is what the program is doing now, which has shown the change.
void BufferRules::report_change(const Posted& request, const char* action) {
  const os::Range bytes = hull_of(request.buffers);
  const bool mild =
      may_know_of_end(request) || rules_.receives.may_have_touched(bytes, request.receives);
  const bool fetches = request.fetch != 0;
  const Rule rule = fetches ? Rule::kReadTargetChanged : Rule::kSendBufferChanged;
  // A protocol over UD reuses a buffer on its own acknowledgement, and not on the completion.
  const bool routine = mild && qp_.type() == IBV_QPT_UD;
  checker_.reporter.report({rule, request.site, {}, mild, routine}, [&] {
    const SendUser user(*this, request);
    const char* excuse =
        qp_.state() == IBV_QPS_ERR
            ? "; the QP is in ERR, so the device may have been done with it by then"
        : fetches
            ? "; the program may have seen the result arrive by then"
            : "; something came from the peer meanwhile, so it may have been delivered by then";
    return Finding{
        os::format("the buffer of {} at {:#x} changed before the request was retired{}",
                   user.title(), bytes.begin, mild ? excuse : ""),
        {user.detail(),
         checker_.reporter.detail("change", "made before this call", action, checker_.here()),
         help(fetches ? kFetchRemedy : kSendRemedy)}};
  });
}

// On shared memory the device writes a result during one of the WR's tries. Later tries may find
// part of it there already.
Outcome BufferRules::admit(uint32_t count) {
  Posted* request = find(count);
  if (!request || request->fetch == 0 || std::exchange(request->tried, true)) return {};
  // Within the WR's own post, the program has had no chance to change the buffer.
  const verbs::Call* call = verbs::Call::current;
  if (!call || !call->posts || request != &posted_.back()) check_before_result(*request);
  return {};
}

void BufferRules::placing() {
  Posted* request = find(finished_ + 1);
  if (!request || request->fetch == 0) return;
  check_before_result(*request);
  request->checksum.reset();
}

// The result is about to overwrite whatever the program has put there since the post.
void BufferRules::check_before_result(Posted& request) {
  if (!has_changed(request)) return;
  request.checksum.reset();
  request.watched = false;
  const os::Range bytes = hull_of(request.buffers);
  const bool mild =
      was_written_to(request) || rules_.receives.may_have_touched(bytes, request.receives);
  checker_.reporter.report({Rule::kReadTargetChanged, request.site, {}, mild}, [&] {
    const SendUser user(*this, request);
    return Finding{
        os::format("the buffer of {} at {:#x} changed before the result came and overwrote it{}",
                   user.title(), bytes.begin, mild ? "; a peer may have made the change" : ""),
        {user.detail(), help(kFetchRemedy)}};
  });
}

void BufferRules::finished(uint32_t count, const Outcome& outcome) {
  finished_ = count;
  Posted* request = find(count);
  if (!request) return;
  if (outcome.done()) {
    if (request->fetch != 0 && request->watched) request->checksum = checksum_of(*request, false);
    return;
  }
  // The pages may have gone since the post. QpRules leaves that finding to us.
  if (outcome.fault && !request->exempt) {
    const SendUser user(*this, *request);
    for (const ibv_sge& sge : request->buffers) rules_.check_pages(checker_.own, sge, user);
    if (peer_) rules_.check_pages(*peer_, request->remote, user);
  }
  request->exempt = true;
}

void BufferRules::polled(const queue::Completion& completion, ibv_wc&) {
  if (completion.is_receive()) return check_receive(completion);
  for (; retired_ != completion.send_count && !posted_.empty(); ++retired_) {
    const Posted& request = posted_.front();
    if (!request.exempt) check_retired(request);
    if (request.fetch != 0) rules_.fetches.end(request.fetch);
    posted_.pop_front();
  }
}

void BufferRules::check_retired(const Posted& request) {
  const SendUser user(*this, request, true);
  for (const ibv_sge& sge : request.buffers) {
    if (rules_.check_retired(sge, user, [&] { return may_know_of_end(request); })) return;
  }
  if (has_changed(request)) report_change(request, "polled");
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
  const MemoryRules::ReceiveUser user(checker_.reporter, site, completion.wr_id,
                                      filled ? cqe.byte_len : 0);
  // A program that has moved the QP to the error state may free buffers, and then drain the CQ.
  const auto may_know = [&] { return qp_.state() == IBV_QPS_ERR; };
  for (const ibv_sge& sge : filled_part(receive, filled ? cqe.byte_len : UINT32_MAX)) {
    if (!(filled && may_know()) && rules_.check_pages(checker_.own, sge, user)) return;
    if (filled && rules_.check_retired(sge, user, may_know)) return;
  }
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
  retired_ = finished_ = 0;
}

}  // namespace hv::check
