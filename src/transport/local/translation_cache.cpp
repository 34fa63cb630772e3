// Fills the fast path's translation cache with what the responder would say of the target and its
// keys.
#include "transport/local/fast_path.hpp"

#include "transport/local/peer_crossing.hpp"

namespace hv::transport {

using queue::Cqe;
using shm::Touch;

void FastPath::open(Peer& peer) {
  if (std::exchange(qp_.sq.direct, this) == this) return;
  peer_ = &peer;
  shared_ = &peer.side().shared;
  qpn_ = qp_.attributes().dest_qp_num;
  epochs_ = kNoEpoch;
  short_below_ = 0;
}

// Applies the responder's rules to the target QP again, after an epoch has advanced.
[[gnu::noinline]] bool FastPath::refresh(shm::Hazard& hazard) {
  const uint64_t epochs = own_.load_epoch() + shared_->load_epoch();
  epochs_ = kNoEpoch;
  local_ = {};
  receive_ = remote_ = {};
  short_below_ = 0;
  const QpView seen(Owner(qp_.driver(), *peer_), qpn_);
  const ibv_qp_attr& attr = qp_.attributes();
  Request request{.type = qp_.type(),
                  .source_qpn = qp_.number(),
                  .psn = attr.sq_psn,
                  .mtu = mtu_ = packet_mtu(qp_.type(), attr),
                  .device = qp_.record().dest_device};
  if (hazard.take_cancellation() || !peer_->alive() || qp_.state() != IBV_QPS_RTS ||
      qp_.sq.has_waiting() || ignores(seen.record, seen.word.state(), request) ||
      seen.record.mtu != mtu_ || (seen.word.state() == IBV_QPS_RTR && !seen.progress.established) ||
      seen.being_resized())
    return false;
  // `hostverbs link` advances the epoch, which is why a warm WR need not ask this.
  if (may_be_impaired(qp_.driver(), *peer_) && crossing_to(qp_, qp_.address(), *peer_, qpn_).any())
    return false;
  target_.emplace(seen);
  state_.payloads.follow(seen);
  pd_ = seen.record.pd;
  opcodes_ = 0;
  for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                     IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
    request.opcode = opcode;
    if (!finds_invalid(seen.record, request)) opcodes_ |= 1U << opcode;
  }
  opcodes_ &=
      static_cast<uint32_t>(qp_.sq.opcodes()) & ~(target_->ring.stamped() ? 1U << IBV_WR_SEND : 0);
  epochs_ = epochs;
  return true;
}

[[gnu::noinline]] bool FastPath::learn_local(const ibv_sge& sge, bool fetches) {
  const mr::Use use{false, qp_.pd_number(),
                    mr::KeyEntry::kLive | (fetches ? IBV_ACCESS_LOCAL_WRITE : 0)};
  mr::Extent extent{};
  if (own_.keys.resolve(sge.lkey, use, sge.addr, sge.length, extent) ||
      extent.region->has_cautions())
    return false;
  local_ = mr::Translation::of(own_.keys, sge.lkey);
  // The cached translation is narrowed to what the profile allows, so a warm WR needs no more
  // tests.
  const Profile& profile = qp_.driver().profile;
  if (profile.max_msg_sz < kMaxMessage && local_.length > profile.max_msg_sz) {
    local_.length =
        std::min<uint64_t>(local_.length - (sge.addr - local_.iova), profile.max_msg_sz);
    local_.iova = sge.addr;
  }
  if (profile.iwarp && !(local_.access & IBV_ACCESS_REMOTE_WRITE)) {
    local_.access &= ~uint32_t{IBV_ACCESS_LOCAL_WRITE};
  }
  return local_.covers(sge.lkey, sge.addr, sge.length) &&
         (!fetches || (local_.access & IBV_ACCESS_LOCAL_WRITE));
}

// Caches one key of the target's. If it is an rkey whose MR is mapped, the hazard pointer is left
// showing Touch::kDirect.
[[gnu::noinline]] bool FastPath::learn(Remote& remote, ibv_wr_opcode opcode, ibv_sge bytes,
                                       shm::Hazard& hazard) {
  const os::InLibrary in_library;
  const CachedQp& target = *target_;
  const bool sends = opcode == IBV_WR_SEND;
  remote = {};
  if (sends) short_below_ = 0;
  hazard.end();
  hazard.use(bytes.lkey);
  const uint32_t pd = sends ? uint32_t{target.list.header().pd} : pd_;
  mr::Extent extent{};
  if (shared_->keys.resolve(bytes.lkey, use_for(opcode, pd, qpn_), bytes.addr, bytes.length,
                            extent))
    return false;
  Remote found{mr::Translation::of(shared_->keys, bytes.lkey), extent.region};
  if (!found.covers(bytes.lkey, bytes.addr, bytes.length)) return false;
  const uint64_t first = found.address(found.iova);
  const bool plain = !extent.region->has_cautions();
  found.takes_payloads =
      sends && extent.region->accepts_payload({first, first + found.length}, target.ring.cq());
  if (target.owner.is_this_process()) {
    found.mapped = plain;
    found.mapping = found.offset;
  } else if (extent.region->export_id != 0) {
    if (!hazard.begin(Touch::kDirect)) return false;
    const mr::Import* import = target.owner.import_of(*extent.region, opcode != IBV_WR_RDMA_READ);
    const std::byte* ours = import ? import->find(first, found.length) : nullptr;
    // A send avoids a mapping that may raise SIGBUS, since it could not give its receive back.
    if (ours && !(sends && import->may_fault)) {
      found.mapped = true;
      found.mapping = reinterpret_cast<uintptr_t>(ours) - found.iova;
      found.fragile = import->may_fault ? import : nullptr;
      if (!import->writable) found.access &= IBV_ACCESS_REMOTE_READ;
    }
    if (sends || !found.mapped) hazard.end();
  }
  if (!found.mapped && !plain) return false;
  remote = found;
  if (found.mapped && !sends) qp_.statistics().note(shm::QpStatistics::kMapped);
  if (found.takes_payloads && target.list.header().exclusive) {
    short_cqe_ = target.cqe_for({IBV_WR_SEND, qp_.number(), 0, 0, Cqe::kInline}, {});
    short_hazard_ = shm::Hazard::word_for(qpn_, found.key);
    short_below_ = queue::kMaxInlinePayload + 1;
  }
  return true;
}

}  // namespace hv::transport
