#include "check/qp_chaos.hpp"

#include "check/process_view.hpp"

namespace hv::check {

QpChaos::QpChaos(Process& process, verbs::Qp& qp, uint64_t number)
    // A send's delay is the longer one, so that its CQE can follow that of the reply to it.
    : sends{{process.chaos_seed, number, 1, number <= 4 ? 4U : 0U}, 400, 800},
      receives{{process.chaos_seed, number, 2}, 0, 60},
      process_(process),
      qp_(qp),
      requests_(process.chaos_seed, number, 0),
      swaps_({process.chaos_seed, number, 4}),
      swap_gaps_(process.chaos_seed, number, 5, 2) {}

// Only a peer on this host shows which of its regions have relaxed ordering.
void QpChaos::modified(ibv_qp_state from, const ibv_qp_attr& attr) {
  if (from != IBV_QPS_INIT || attr.qp_state != IBV_QPS_RTR || qp_.type() != IBV_QPT_RC) return;
  verbs::Driver& driver = qp_.driver();
  has_local_peer_ = driver.devices.host.knows(qp_.address().destination);
  if (has_local_peer_) driver.peers().introduce(attr.dest_qp_num);  // The wire would not.
}

void QpChaos::posting(const ibv_send_wr& wr, uint32_t count) {
  const os::Duration delay = requests_.next_delay(20, 120);
  Held& request =
      held_.emplace_back(Held{SendRecord(wr), process_.reporter.stacks.here(),
                              delay > os::Duration() ? os::Clock::now() + delay : os::Instant()});
  oldest_count_ = count - static_cast<uint32_t>(held_.size()) + 1;
  if (!request.fenced && request.opcode < IBV_WR_RDMA_READ) overtake_fetches(wr, request);
  request.may_swap = swaps_.one_in(2);
}

void QpChaos::queued(ibv_send_wr& wr) {
  Held& request = held_.back();
  request.stored = &wr;
  if (!request.early.empty()) {
    *wr.sg_list = {reinterpret_cast<uintptr_t>(request.early.data()),
                   static_cast<uint32_t>(request.early.size())};
    wr.num_sge = 1;
    wr.send_flags |= IBV_SEND_INLINE;
  }
  if (request.may_swap && has_local_peer_ && held_.size() > 1)
    swap_relaxed_writes(held_[held_.size() - 2], request);
}

Outcome QpChaos::admit(uint32_t count) {
  Held& request = held_.at(count - oldest_count_);
  if (request.swapped_with_earlier && count != oldest_count_) return Outcome::busy();
  if (request.due == os::Instant()) return {};
  // On a slow or busy machine the post itself may outlast the delay.
  const bool in_post = verbs::Call::current && verbs::Call::current->posts;
  if (in_post || os::Clock::now() < request.due) return Outcome::busy();
  request.due = {};
  log_chaos(process_, ChaosAct::kLateRequest, request.site);
  return {};
}

void QpChaos::finished(uint32_t count, const Outcome& outcome) {
  if (held_.front().swapped_with_earlier && !outcome.done()) lost_write_ = count - 1;
  for (const Patch& patch : held_.front().patches) {
    if (outcome.done()) transfer(true, held_.front(), patch.offset, patch.bytes);
    copied_bytes_ -= patch.bytes.size();
  }
  copied_bytes_ -= held_.front().early.size();
  held_.pop_front();
  ++oldest_count_;
  // The target gets time to see the later write alone.
  if (is_between_swapped_writes())
    held_.front().due = os::Clock::now() + swap_gaps_.next_delay(200, 400);
}

void QpChaos::emptied(bool) {
  held_.clear();
  copied_bytes_ = 0;
  lost_write_.reset();
  sends.ends = receives.ends = std::nullopt;
}

// True for the first of two swapped writes, if the QP has failed before that WR's bytes could go.
bool QpChaos::has_lost_bytes(uint32_t count) const {
  return count == lost_write_ ||
         (!held_.empty() && held_.front().swapped_with_earlier && count + 1 == oldest_count_);
}

void QpChaos::polled(const queue::Completion& completion, ibv_wc& wc) {
  if (wc.status == IBV_WC_SUCCESS) {
    if (completion.is_receive() || !has_lost_bytes(completion.send_count)) return;
    wc.status = IBV_WC_WR_FLUSH_ERR;
  }
  Dice dice(
      {wc.wr_id, (completion.is_receive() ? receives : sends).pace.dice.between(0, UINT32_MAX)});
  const auto junk = [&](auto& field) {
    field = static_cast<std::decay_t<decltype(field)>>(field ^ dice.between(1, 255));
  };
  // The opcode is a valid one of the other queue, which a program expects least.
  wc.opcode =
      static_cast<ibv_wc_opcode>(completion.is_receive() ? dice.between(0, IBV_WC_FETCH_ADD)
                                                         : IBV_WC_RECV + dice.between(0, 1));
  junk(wc.byte_len), junk(wc.imm_data), junk(wc.src_qp), junk(wc.wc_flags), junk(wc.pkey_index);
  junk(wc.slid), junk(wc.sl), junk(wc.dlid_path_bits);
  log_chaos(process_, ChaosAct::kJunk, process_.reporter.stacks.here());
}

// Both links keep requests in order, so a send or write only gets the effects of having gone first:
// it takes its bytes now, and an earlier read returns the bytes that it writes.
void QpChaos::overtake_fetches(const ibv_send_wr& wr, Held& request) {
  constexpr uint64_t kMostCopied = 32 << 20;
  const uint64_t copied_before = copied_bytes_;
  size_t left = kLookBack;
  for (auto fetch = held_.rbegin() + 1; fetch != held_.rend() && left-- > 0; ++fetch) {
    if (is_fetch(fetch->opcode)) {
      if (copied_bytes_ + request.length > kMostCopied) break;
      if (request.early.empty() && !request.shared_locally(*fetch).empty()) {
        request.early = bytes_of(wr, request, 0, request.length);
        copied_bytes_ += request.early.size();
      }
      if (const os::Range both = request.may_overtake(*fetch);
          !both.empty() && fetch->opcode == IBV_WR_RDMA_READ && fetch->patches.size() < kLookBack) {
        fetch->patches.push_back(
            {both.begin - fetch->remote.addr,
             bytes_of(wr, request, both.begin - request.remote.addr, both.size())});
        copied_bytes_ += fetch->patches.back().bytes.size();
      }
    }
    if (fetch->fenced) break;
  }
  if (copied_bytes_ != copied_before) log_chaos(process_, ChaosAct::kOvertaking, request.site);
  // Only a request that waits has a copy in the send queue, which queued() can change.
  if (!request.early.empty())
    request.due = std::max(request.due, os::Clock::now() + std::chrono::microseconds(20));
}

// The addresses that a write will change, if its keys are good and its target has relaxed ordering.
// A write that will fail must stay in its place, or another WR would get its error.
std::optional<os::Range> QpChaos::relaxed_target(shm::SegmentHeader& peer,
                                                 const Held& write) const {
  constexpr uint32_t kLive = mr::KeyEntry::kLive;
  const uint32_t qpn = qp_.attributes().dest_qp_num;
  const mr::Use use{true, peer.qps[index_of(qpn)].pd,
                    kLive | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING, qpn};
  const ibv_sge& remote = write.remote;
  mr::Extent target{};
  if (peer.keys.resolve(remote.lkey, use, remote.addr, remote.length, target)) return std::nullopt;
  for (const ibv_sge& sge : write.buffers) {
    if (mr::Extent source{}; qp_.driver().shared.keys.resolve(
            sge.lkey, {false, qp_.pd_number(), kLive}, sge.addr, sge.length, source))
      return std::nullopt;
  }
  return target.bytes(remote.length);
}

// Lets a write land before the one ahead of it, by exchanging the payloads of the two stored WRs.
void QpChaos::swap_relaxed_writes(Held& first, Held& second) {
  const auto is_plain_write = [](const Held& request) {
    return request.opcode == IBV_WR_RDMA_WRITE && request.length > 0 &&
           request.length <= kMaxMessage && request.stored && request.early.empty();
  };
  const bool has_begun = first.due == os::Instant();
  if (has_begun || first.swapped_with_earlier || second.fenced || !is_plain_write(first) ||
      !is_plain_write(second))
    return;
  verbs::Driver& driver = qp_.driver();
  const uint32_t block = block_of(qp_.attributes().dest_qp_num);
  std::optional<verbs::MappedProcess> process = driver.peers().mapped_process(block);
  if (!process) return;
  auto& peer = *process->segment.at<shm::SegmentHeader>(0);
  const std::optional<os::Range> earlier = relaxed_target(peer, first);
  const std::optional<os::Range> later = relaxed_target(peer, second);
  if (!earlier || !later || !(*earlier & *later).empty()) return;

  // The first slot's SGEs and inline data stay valid, since the slot is reused only after the
  // program has polled a CQE, and CqChaos withholds those until both writes are done.
  ibv_send_wr& one = *first.stored;
  ibv_send_wr& other = *second.stored;
  std::swap(one.sg_list, other.sg_list);
  std::swap(one.num_sge, other.num_sge);
  std::swap(one.wr, other.wr);
  const unsigned one_is_inline = (one.send_flags ^ other.send_flags) & IBV_SEND_INLINE;
  one.send_flags ^= one_is_inline;
  other.send_flags ^= one_is_inline;
  second.swapped_with_earlier = true;
  log_chaos(process_, ChaosAct::kRelaxedWrite, second.site, [&](Finding& finding) {
    finding.details.push_back(
        process_.reporter.detail("earlier", "the write that landed later", "posted", first.site));
    ProcessView(*process).describe_region(finding.details, second.remote.lkey);
  });
}

// Some of a request's payload. Empty if its lkeys do not allow that.
std::vector<std::byte> QpChaos::bytes_of(const ibv_send_wr& wr, const Held& request,
                                         uint64_t offset, size_t size) {
  std::vector<std::byte> bytes;
  if (!queue::is_inline(wr)) {
    bytes.resize(size);
    return transfer(false, request, offset, bytes) ? bytes : std::vector<std::byte>();
  }
  for (const ibv_sge& sge : std::span(wr.sg_list, wr.num_sge)) {
    const auto* first = reinterpret_cast<const std::byte*>(sge.addr);
    bytes.insert(bytes.end(), first, first + sge.length);
  }
  return {bytes.begin() + static_cast<ptrdiff_t>(offset),
          bytes.begin() + static_cast<ptrdiff_t>(offset + size)};
}

// Copies between `bytes` and a request's buffers, from `offset` on. False if an lkey forbids it.
bool QpChaos::transfer(bool write, const SendRecord& request, uint64_t offset,
                       std::span<const std::byte> bytes) {
  verbs::Driver& driver = qp_.driver();
  const shm::Hazard hazard(hint_, qp_.number(), 0);
  for (const ibv_sge& sge : request.buffers) {
    const uint64_t skipped = std::min<uint64_t>(offset, sge.length);
    const size_t size = std::min<size_t>(sge.length - skipped, bytes.size());
    offset -= skipped;
    mr::Extent extent{};
    if (size == 0) continue;
    if (driver.shared.keys.resolve(sge.lkey, {false, qp_.pd_number(), mr::KeyEntry::kLive},
                                   sge.addr + skipped, size, extent) ||
        (write ? driver.regions.memory.write(extent, bytes.data(), size)
               : driver.regions.memory.read(extent, const_cast<std::byte*>(bytes.data()), size)) !=
            0) {
      return false;
    }
    bytes = bytes.subspan(size);
  }
  return true;
}

}  // namespace hv::check
