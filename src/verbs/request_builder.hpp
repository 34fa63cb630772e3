// The ibv_wr_ calls. They build a list of WRs aside, which ibv_wr_complete posts whole or not at
// all.
#pragma once

#include "verbs/qp.hpp"

namespace hv::verbs {

// `building_` is held from ibv_wr_start to ibv_wr_complete or ibv_wr_abort, and guards the list.
class RequestBuilder {
 public:
  // Fills in the function pointers of the QP's ibv_qp_ex.
  RequestBuilder(Qp& qp, uint64_t send_ops_flags);

 private:
  static RequestBuilder& of(ibv_qp_ex* qp) { return *Qp::of(qp).builder(); }

  void start();
  int complete();
  ibv_send_wr& add(ibv_wr_opcode opcode);
  void add_rdma(ibv_wr_opcode opcode, uint32_t rkey, uint64_t address, __be32 immediate);
  void set_sges(std::span<const ibv_sge> sges);
  void set_inline(std::span<const ibv_data_buf> buffers);
  void keep_inline(std::span<const ibv_data_buf> buffers, uint32_t most);
  void fail(int error, const Fault& fault);

  Qp& qp_;
  uint64_t opcodes_;
  queue::RequestStore store_;
  os::SpinLock building_;
  uint32_t count_ = 0;
  int error_ = 0;
  ibv_send_wr discarded_{};  // The calls that follow an error write their WRs here.
  ibv_send_wr* last_ = &discarded_;
};

}  // namespace hv::verbs
