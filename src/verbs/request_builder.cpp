#include "verbs/request_builder.hpp"

#include "transport/rules/flush.hpp"

namespace hv::verbs {

RequestBuilder::RequestBuilder(Qp& qp, uint64_t send_ops_flags)
    : qp_(qp), opcodes_(send_ops_flags), store_(qp.cap()) {
  require_supported("send_ops_flags", send_ops_flags, send_ops_flags_of(qp.sq.opcodes()));
  ibv_qp_ex& ex = qp.ex;
  ex.wr_start = [](ibv_qp_ex* q) { of(q).start(); };
  ex.wr_complete = [](ibv_qp_ex* q) { return of(q).complete(); };
  ex.wr_abort = [](ibv_qp_ex* q) { of(q).building_.unlock(); };

  ex.wr_send = [](ibv_qp_ex* q) { of(q).add(IBV_WR_SEND); };
  ex.wr_send_imm = [](ibv_qp_ex* q, __be32 imm) { of(q).add(IBV_WR_SEND_WITH_IMM).imm_data = imm; };
  ex.wr_send_inv = [](ibv_qp_ex* q, uint32_t rkey) {
    of(q).add(IBV_WR_SEND_WITH_INV).invalidate_rkey = rkey;
  };
  ex.wr_local_inv = [](ibv_qp_ex* q, uint32_t rkey) {
    of(q).add(IBV_WR_LOCAL_INV).invalidate_rkey = rkey;
  };
  ex.wr_bind_mw = [](ibv_qp_ex* q, ibv_mw* mw, uint32_t rkey, const ibv_mw_bind_info* info) {
    of(q).add(IBV_WR_BIND_MW).bind_mw = {mw, rkey, *info};
  };
  ex.wr_rdma_read = [](ibv_qp_ex* q, uint32_t rkey, uint64_t address) {
    of(q).add_rdma(IBV_WR_RDMA_READ, rkey, address, 0);
  };
  ex.wr_rdma_write = [](ibv_qp_ex* q, uint32_t rkey, uint64_t address) {
    of(q).add_rdma(IBV_WR_RDMA_WRITE, rkey, address, 0);
  };
  ex.wr_rdma_write_imm = [](ibv_qp_ex* q, uint32_t rkey, uint64_t address, __be32 imm) {
    of(q).add_rdma(IBV_WR_RDMA_WRITE_WITH_IMM, rkey, address, imm);
  };
  ex.wr_atomic_cmp_swp = [](ibv_qp_ex* q, uint32_t rkey, uint64_t address, uint64_t compare,
                            uint64_t swap) {
    of(q).add(IBV_WR_ATOMIC_CMP_AND_SWP).wr.atomic = {address, compare, swap, rkey};
  };
  ex.wr_atomic_fetch_add = [](ibv_qp_ex* q, uint32_t rkey, uint64_t address, uint64_t add) {
    of(q).add(IBV_WR_ATOMIC_FETCH_AND_ADD).wr.atomic = {address, add, 0, rkey};
  };
  ex.wr_atomic_write = [](ibv_qp_ex* q, uint32_t rkey, uint64_t address, const void* value) {
    of(q).add_rdma(IBV_WR_ATOMIC_WRITE, rkey, address, 0);
    of(q).keep_inline({{{const_cast<void*>(value), 8}}}, 8);
  };
  newer::wr_flush(&ex) = [](ibv_qp_ex* q, uint32_t rkey, uint64_t address, size_t length,
                            uint8_t placement, uint8_t level) {
    transport::Flush{rkey, address, length, placement, level}.put_in(of(q).add(newer::kWrFlush));
  };

  ex.wr_set_ud_addr = [](ibv_qp_ex* q, ibv_ah* ah, uint32_t qpn, uint32_t qkey) {
    of(q).last_->wr.ud = {ah, qpn, qkey};
  };
  ex.wr_set_xrc_srqn = [](ibv_qp_ex* q, uint32_t srqn) {
    of(q).last_->qp_type.xrc.remote_srqn = srqn;
  };
  ex.wr_set_sge = [](ibv_qp_ex* q, uint32_t lkey, uint64_t address, uint32_t length) {
    of(q).set_sges({{{address, length, lkey}}});
  };
  ex.wr_set_sge_list = [](ibv_qp_ex* q, size_t count, const ibv_sge* sges) {
    of(q).set_sges({sges, count});
  };
  ex.wr_set_inline_data = [](ibv_qp_ex* q, void* address, size_t length) {
    of(q).set_inline({{{address, length}}});
  };
  ex.wr_set_inline_data_list = [](ibv_qp_ex* q, size_t count, const ibv_data_buf* buffers) {
    of(q).set_inline({buffers, count});
  };
}

void RequestBuilder::start() {
  building_.lock();
  count_ = 0;
  error_ = 0;
  last_ = &discarded_;
}

int RequestBuilder::complete() {
  const std::lock_guard held(building_, std::adopt_lock);
  const Call call("ibv_wr_complete");
  if (qp_.owner().inherited()) return refused(EINVAL, {Reason::kParentsObject, "qp"});
  return error_ != 0 || count_ == 0 ? error_ : qp_.sq.post_all(&store_.request(0));
}

void RequestBuilder::fail(int error, const Fault& fault) {
  const Call call("ibv_wr_complete");
  if (error_ == 0) error_ = refused(error, fault);
  last_ = &discarded_;
}

ibv_send_wr& RequestBuilder::add(ibv_wr_opcode opcode) {
  const uint32_t depth = qp_.cap().max_send_wr;
  if (!(opcodes_ & send_ops_flags_of(1 << opcode)))
    fail(EINVAL, {Reason::kBadValue, "opcode", opcode, opcodes_});
  if (count_ == depth) fail(ENOMEM, {Reason::kQueueFull, "sends", depth + 1, depth});
  if (error_ != 0) return discarded_;

  ibv_send_wr& wr = store_.request(count_);
  wr = {.wr_id = qp_.ex.wr_id,
        .sg_list = store_.sges(count_),
        .opcode = opcode,
        .send_flags = qp_.ex.wr_flags & ~unsigned{IBV_SEND_INLINE}};
  ++count_;
  last_ = last_->next = &wr;
  return wr;
}

void RequestBuilder::add_rdma(ibv_wr_opcode opcode, uint32_t rkey, uint64_t address,
                              __be32 immediate) {
  ibv_send_wr& wr = add(opcode);
  wr.wr.rdma = {address, rkey};
  wr.imm_data = immediate;
}

void RequestBuilder::set_sges(std::span<const ibv_sge> sges) {
  const uint32_t most = qp_.cap().max_send_sge;
  if (sges.size() > most) fail(ENOMEM, {Reason::kPastLimit, "num_sge", sges.size(), most});
  if (last_ == &discarded_) return fail(EINVAL, {Reason::kBadValue, "data before a request"});
  std::ranges::copy(sges, last_->sg_list);
  last_->num_sge = static_cast<int>(sges.size());
  last_->send_flags &= ~unsigned{IBV_SEND_INLINE};
}

void RequestBuilder::set_inline(std::span<const ibv_data_buf> buffers) {
  if (last_ == &discarded_ || !(is_send(last_->opcode) || is_write(last_->opcode))) {
    return fail(EINVAL, {Reason::kBadValue, "inline data without a send or write"});
  }
  keep_inline(buffers, qp_.cap().max_inline_data);
}

void RequestBuilder::keep_inline(std::span<const ibv_data_buf> buffers, uint32_t most) {
  if (last_ == &discarded_) return;
  std::byte* data = store_.inline_data(count_ - 1);
  size_t length = 0;
  for (const ibv_data_buf& buffer : buffers) {
    if (buffer.length > most - length) {
      return fail(ENOMEM, {Reason::kPastLimit, "the length of the inline data",
                           length + buffer.length, most});
    }
    std::copy_n(static_cast<const std::byte*>(buffer.addr), buffer.length, data + length);
    length += buffer.length;
  }
  *last_->sg_list = {reinterpret_cast<uintptr_t>(data), static_cast<uint32_t>(length), 0};
  last_->num_sge = 1;
  last_->send_flags |= IBV_SEND_INLINE;
}

}  // namespace hv::verbs
