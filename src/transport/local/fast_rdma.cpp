// The fast path of writes, reads and atomics.
#include "transport/local/fast_path.hpp"

namespace hv::transport {
namespace {

using shm::Touch;

ibv_sge remote_of(const ibv_send_wr& wr, ibv_wr_opcode opcode) {
  if (is_atomic(opcode)) return {wr.wr.atomic.remote_addr, wr.sg_list->length, wr.wr.atomic.rkey};
  return {wr.wr.rdma.remote_addr, wr.sg_list->length, wr.wr.rdma.rkey};
}

}  // namespace

// True if the cached rkey allows the request.
bool FastPath::knows(const ibv_sge& remote, ibv_wr_opcode opcode) const {
  return remote_.covers(remote.lkey, remote.addr, remote.length) &&
         (remote_.access & access_needed(opcode));
}

// True if a WR has its run's opcode, and needs only the cached rkey.
bool FastPath::continues_run(const ibv_send_wr& wr, ibv_wr_opcode opcode, uint32_t ahead) const {
  if (wr.opcode != opcode || !qp_.sq.takes_simply(wr, ahead)) return false;
  const ibv_sge remote = remote_of(wr, opcode);
  return remote_.covers(remote.lkey, remote.addr, remote.length);
}

// The local buffer of a one-sided WR, or null to decline the WR.
std::byte* FastPath::check_one_sided(const ibv_send_wr& wr, ibv_wr_opcode opcode,
                                     const ibv_sge& remote) {
  const uint64_t address = remote_.address(remote.addr);
  if (remote.length - 1 >= kMaxMessage ||
      (is_atomic(opcode) && (remote.length != 8 || (remote.addr | address) % 8 != 0)) ||
      state_.payloads.overlaps({address, address + remote.length})) [[unlikely]]
    return nullptr;
  return local_bytes(wr, opcode != IBV_WR_RDMA_WRITE);
}

void FastPath::finish_one_sided(const ibv_send_wr& wr, ibv_wr_opcode opcode, uint32_t length) {
  target_->record.peer_traffic.count(opcode, length);
  post_done(wr, opcode, length);
}

MrAccess FastPath::access_for(const ibv_send_wr& wr, ibv_wr_opcode opcode) const {
  return {opcode,
          remote_.key,
          pd_,
          target_->tag,
          remote_.offset,
          remote_.region,
          wr.wr.atomic.compare_add,
          wr.wr.atomic.swap};
}

template <ibv_wr_opcode opcode>
[[gnu::flatten, gnu::hot, gnu::noinline]] ibv_send_wr* FastPath::post_one_sided(ibv_send_wr* wr) {
  const ibv_sge bytes = remote_of(*wr, opcode);
  shm::Hazard hazard(hint_, qpn_, bytes.lkey,
                     is_mapped(bytes.lkey) ? Touch::kDirect : Touch::kNothing);
  if ((!is_current() && !refresh(hazard)) || !(opcodes_ >> opcode & 1)) [[unlikely]]
    return wr;
  const bool known = knows(bytes, opcode) && (!remote_.fragile || remote_.fragile->is_safe());
  if (!known && !learn(remote_, opcode, bytes, hazard)) [[unlikely]]
    return wr;
  if (!remote_.mapped) return post_unmapped(wr, hazard);

  for (unsigned run = 1;; ++run) {
    const ibv_sge remote = remote_of(*wr, opcode);
    const Piece piece{remote.addr, check_one_sided(*wr, opcode, remote), remote.length};
    if (!piece.local) [[unlikely]]
      return wr;
    const auto apply = [=, access = access_for(*wr, opcode), theirs = remote_.ours(piece.iova)] {
      access.apply(theirs, piece);
    };
    if (const mr::Dma dma; !remote_.fragile) {
      apply();
    } else if (!remote_.fragile->reach(apply)) {
      return wr;
    }
    finish_one_sided(*wr, opcode, piece.length);
    wr = wr->next;
    if (!wr || run == kLongestRun || !continues_run(*wr, opcode, 0)) return wr;
  }
}

// A lone WR on mapped memory, with no call but the copy's. Any other WR goes the way of a list.
template <ibv_wr_opcode opcode>
int FastPath::post_lone(ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  const ibv_sge remote = remote_of(*wr, opcode);
  if (!is_mapped(remote.lkey) || remote_.fragile) return qp_.sq.post_and_unlock(wr, bad_wr);
  // The target may be polling this cache line, so fetch it while the WR is checked.
  if (opcode != IBV_WR_RDMA_READ) os::prefetch_for_write(remote_.ours(remote.addr));
  std::byte* local = nullptr;
  {
    const shm::Hazard hazard(hint_, qpn_, remote.lkey, Touch::kDirect);
    if (is_current() && (opcodes_ >> opcode & 1) && knows(remote, opcode) &&
        (local = check_one_sided(*wr, opcode, remote))) [[likely]] {
      const mr::Dma dma;
      access_for(*wr, opcode).apply(remote_.ours(remote.addr), {remote.addr, local, remote.length});
      finish_one_sided(*wr, opcode, remote.length);
    }
  }
  if (!local) [[unlikely]]
    return qp_.sq.post_and_unlock(wr, bad_wr);
  qp_.sq.own_lock.leave_biased();
  return 0;
}

template int FastPath::post_lone<IBV_WR_RDMA_WRITE>(ibv_send_wr*, ibv_send_wr**);
template int FastPath::post_lone<IBV_WR_RDMA_READ>(ibv_send_wr*, ibv_send_wr**);
template int FastPath::post_lone<IBV_WR_ATOMIC_FETCH_AND_ADD>(ibv_send_wr*, ibv_send_wr**);
template ibv_send_wr* FastPath::post_one_sided<IBV_WR_RDMA_WRITE>(ibv_send_wr*);
template ibv_send_wr* FastPath::post_one_sided<IBV_WR_RDMA_READ>(ibv_send_wr*);
template ibv_send_wr* FastPath::post_one_sided<IBV_WR_ATOMIC_CMP_AND_SWP>(ibv_send_wr*);
template ibv_send_wr* FastPath::post_one_sided<IBV_WR_ATOMIC_FETCH_AND_ADD>(ibv_send_wr*);

// A run of small requests is one turn of the request ring, or one system call.
[[gnu::flatten, gnu::noinline]] ibv_send_wr* FastPath::post_unmapped(ibv_send_wr* wr,
                                                                     shm::Hazard& hazard) {
  // A run of small WRs, or one WR of up to kLongest, fits one batch of the ring. If the batch has
  // to wait, the responder then takes over with nothing of it collected.
  constexpr uint32_t kSmall = 2048;
  constexpr uint32_t kLongest = 16 * shm::RequestRing::kLongestRequest;
  Pieces pieces;
  uint32_t count = 0;
  const ibv_wr_opcode opcode = wr->opcode;
  for (const ibv_send_wr* one = wr; one && !pieces.full() && continues_run(*one, opcode, count);
       one = one->next) {
    std::byte* local = check_one_sided(*one, opcode, remote_of(*one, opcode));
    if (!local || one->sg_list->length > (count == 0 ? kLongest : kSmall)) break;
    pieces.add({remote_address_of(*one), local, one->sg_list->length});
    ++count;
    if (one->sg_list->length > kSmall || is_atomic(one->opcode)) break;
  }
  if (count == 0) return wr;
  if (target_->owner.transfer(access_for(*wr, opcode), pieces, hazard, qp_.statistics()) ==
      EINPROGRESS) [[unlikely]] {
    state_.hold_ring(*peer_);
    close();
  }
  for (count = pieces.finished(); count > 0; --count, wr = wr->next) {
    finish_one_sided(*wr, opcode, wr->sg_list->length);
  }
  return wr;
}

}  // namespace hv::transport
