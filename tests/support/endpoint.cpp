#include "support/endpoint.hpp"

#include <arpa/inet.h>

namespace hv::test {

Endpoint::Endpoint(const Options& chosen)
    : options(chosen),
      buffer(chosen.bytes, chosen.memory),
      context(open_device(chosen.device)),
      pd(own(ibv_alloc_pd(context), "ibv_alloc_pd")),
      mr(register_memory(pd, buffer.all(), chosen.mr_access)),
      channel(own(ibv_create_comp_channel(context), "ibv_create_comp_channel")),
      cq(own(ibv_create_cq(context, chosen.cq_size, this, channel, 0), "ibv_create_cq")) {
  if (options.recv_cq_size != 0) {
    separate_cq =
        own(ibv_create_cq(context, options.recv_cq_size, this, channel, 0), "ibv_create_cq");
  }
  if (options.srq_depth != 0) {
    ibv_srq_init_attr initial{.attr = {.max_wr = options.srq_depth, .max_sge = kSges}};
    srq = own(ibv_create_srq(pd, &initial), "ibv_create_srq");
  }
  add_qp();
}

ibv_qp_init_attr Endpoint::qp_init_attributes() const {
  return {.send_cq = cq,
          .recv_cq = recv_cq(),
          .srq = srq,
          .cap = {options.send_depth, options.recv_depth, kSges, kSges, kInlineBytes},
          .qp_type = options.type,
          .sq_sig_all = options.signal_all};
}

size_t Endpoint::add_qp() {
  const ibv_qp_init_attr basic = qp_init_attributes();
  ibv_qp_init_attr_ex initial{.send_cq = basic.send_cq,
                              .recv_cq = basic.recv_cq,
                              .srq = basic.srq,
                              .cap = basic.cap,
                              .qp_type = basic.qp_type,
                              .sq_sig_all = basic.sq_sig_all,
                              .comp_mask = IBV_QP_INIT_ATTR_PD,
                              .pd = pd,
                              .send_ops_flags = options.send_ops};
  // Without this bit the header calls plain ibv_create_qp.
  if (options.send_ops != 0) initial.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  links.push_back({.qp = own(ibv_create_qp_ex(context, &initial), "ibv_create_qp")});
  return links.size() - 1;
}

Card Endpoint::card(size_t index) const {
  const uint32_t qpn = qp(index)->qp_num;
  // Sequence numbers start just short of wrapping round.
  Card card{.qpn = qpn, .psn = 0xfffff0 + qpn % 13, .address = address_of(buffer.data())};
  if (mr) card.rkey = mr->rkey;
  require_zero(ibv_query_gid(context, 1, options.gid_index, &card.gid), "ibv_query_gid");
  return card;
}

ibv_ah_attr Endpoint::path_to(const Card& remote) const {
  if (!options.grh) return {.port_num = 1};
  return {.grh = {.dgid = remote.gid, .sgid_index = options.gid_index, .hop_limit = 64},
          .is_global = 1,
          .port_num = 1};
}

Transition Endpoint::transition(ibv_qp_state to, const Card& remote, size_t index) const {
  Transition step{.attributes = {.qp_state = to,
                                 .path_mtu = options.mtu,
                                 .qkey = kQkey,
                                 .rq_psn = remote.psn,
                                 .sq_psn = card(index).psn,
                                 .dest_qp_num = remote.qpn,
                                 .qp_access_flags = options.qp_access,
                                 .ah_attr = path_to(remote),
                                 .max_rd_atomic = 4,
                                 .max_dest_rd_atomic = options.max_dest_rd_atomic,
                                 .min_rnr_timer = options.min_rnr_timer,
                                 .port_num = 1,
                                 .timeout = options.timeout,
                                 .retry_cnt = options.retry_cnt,
                                 .rnr_retry = options.rnr_retry},
                  .mask = IBV_QP_STATE};
  const bool connected = qp(index)->qp_type != IBV_QPT_UD;
  const bool reliable = qp(index)->qp_type != IBV_QPT_UC && connected;
  if (to == IBV_QPS_INIT) {
    step.mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | (connected ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY);
  } else if (to == IBV_QPS_RTR) {
    if (connected) step.mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    if (reliable) step.mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  } else {
    step.mask |= IBV_QP_SQ_PSN;
    if (reliable) {
      step.mask |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    }
  }
  return step;
}

void Endpoint::connect(const Card& remote, size_t index, ibv_qp_state until) {
  Link& link = links.at(index);
  link.remote = remote;
  for (const ibv_qp_state to : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    if (to <= link.qp->state || to > until) continue;
    require_zero(transition(to, remote, index).apply(link.qp), "ibv_modify_qp");
  }
  if (link.qp->qp_type == IBV_QPT_UD) {
    ibv_ah_attr path = path_to(remote);
    link.ah = own(ibv_create_ah(pd, &path), "ibv_create_ah");
  }
}

void Endpoint::aim_at(const ibv_mr& region, size_t index) {
  links.at(index).remote.address = address_of(region.addr);
  links.at(index).remote.rkey = region.rkey;
}

ibv_sge Endpoint::sge(uint64_t offset, uint32_t length) const {
  return {address_of(buffer.data()) + offset, length, mr ? mr->lkey : 0};
}

ibv_send_wr Endpoint::work_request(const Request& request) const {
  const Link& link = links.at(request.qp);
  const uint64_t address = link.remote.address + request.remote_offset;
  const uint32_t rkey = request.rkey.value_or(link.remote.rkey);
  ibv_send_wr wr{.wr_id = request.id, .opcode = request.op, .send_flags = request.flags};
  wr.qp_type.xrc.remote_srqn = request.srqn;
  wr.imm_data = request.invalidate.value_or(htonl(request.immediate));
  if (link.qp->qp_type == IBV_QPT_UD) {
    wr.wr.ud = {link.ah, link.remote.qpn, kQkey};
  } else if (wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    wr.wr.atomic = {address, request.compare_add, request.swap, rkey};
  } else {
    wr.wr.rdma = {address, rkey};
  }
  return wr;
}

int Endpoint::post_list(const Request& request, std::span<ibv_sge> sges) const {
  ibv_send_wr wr = work_request(request);
  wr.sg_list = sges.data();
  wr.num_sge = static_cast<int>(sges.size());
  ibv_send_wr* bad = nullptr;
  const int error = ibv_post_send(qp(request.qp), &wr, &bad);
  if (error != 0 && bad != &wr) add_failure("bad_wr does not point to the refused request");
  return error;
}

int Endpoint::receive_list(const Receive& receive, std::span<ibv_sge> sges) const {
  ibv_recv_wr wr{receive.id, nullptr, sges.data(), static_cast<int>(sges.size())};
  ibv_recv_wr* bad = nullptr;
  const int error =
      srq ? ibv_post_srq_recv(srq, &wr, &bad) : ibv_post_recv(qp(receive.qp), &wr, &bad);
  if (error != 0 && bad != &wr) add_failure("bad_wr does not point to the refused receive");
  return error;
}

int Endpoint::try_post(const Request& request) const {
  ibv_sge only = sge(request.offset, request.length);
  only.lkey = request.lkey.value_or(only.lkey);
  return post_list(request, {&only, request.length == 0 ? 0U : 1U});
}

int Endpoint::try_post(const Request& request, std::vector<ibv_sge> sges) const {
  return post_list(request, sges);
}

int Endpoint::try_receive(const Receive& receive) const {
  ibv_sge only = sge(receive.offset, receive.length);
  only.lkey = receive.lkey.value_or(only.lkey);
  return receive_list(receive, {&only, receive.length == 0 ? 0U : 1U});
}

int Endpoint::try_receive(const Receive& receive, std::vector<ibv_sge> sges) const {
  return receive_list(receive, sges);
}

ibv_wc_status Endpoint::execute(const Request& request) const {
  post(request);
  return next().status;
}

}  // namespace hv::test
