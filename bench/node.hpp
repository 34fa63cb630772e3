// The verbs that the benchmark's programs need, for RC QPs on one host. What a Node makes lasts as
// long as the process.
#pragma once

#include <infiniband/verbs.h>

#include <cstdlib>
#include <span>
#include <stdexcept>

#include "tools.hpp"

namespace bench {

template <class T>
T* made(T* object, const char* verb) {
  require(object != nullptr, verb);
  return object;
}

inline void succeeded(int error, const char* verb) {
  if (error != 0) throw std::system_error(error, std::generic_category(), verb);
}

enum class Waiting { kSpin, kSleep };

class Node {
 public:
  static constexpr uint32_t kDepth = 16;

  explicit Node(Waiting waiting = Waiting::kSpin, int cq_size = 4 * kDepth) {
    setenv("HOSTVERBS_ADDRESS", "127.0.0.1", 1);
    ibv_device** devices = made(ibv_get_device_list(nullptr), "ibv_get_device_list");
    ibv_context* context = made(ibv_open_device(devices[0]), "ibv_open_device");
    ibv_free_device_list(devices);
    pd_ = made(ibv_alloc_pd(context), "ibv_alloc_pd");
    if (waiting == Waiting::kSleep) {
      channel_ = made(ibv_create_comp_channel(context), "ibv_create_comp_channel");
    }
    cq_ = made(ibv_create_cq(context, cq_size, nullptr, channel_, 0), "ibv_create_cq");
  }

  [[nodiscard]] ibv_mr* expose(std::span<char> bytes) const {
    const unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    return made(ibv_reg_mr(pd_, bytes.data(), bytes.size(), access), "ibv_reg_mr");
  }

  // For sends and receives alone.
  [[nodiscard]] ibv_mr* messages(std::span<char> bytes) const {
    return made(ibv_reg_mr(pd_, bytes.data(), bytes.size(), int{IBV_ACCESS_LOCAL_WRITE}),
                "ibv_reg_mr");
  }

  [[nodiscard]] ibv_srq* make_srq(uint32_t depth) const {
    ibv_srq_init_attr initial{.attr = {.max_wr = depth, .max_sge = 1}};
    return made(ibv_create_srq(pd_, &initial), "ibv_create_srq");
  }

  [[nodiscard]] ibv_qp* make_qp(ibv_srq* srq = nullptr) const {
    ibv_qp_init_attr initial{nullptr, cq_, cq_, srq, {kDepth, kDepth, 1, 1}, IBV_QPT_RC, 1};
    return made(ibv_create_qp(pd_, &initial), "ibv_create_qp");
  }

  static void connect(ibv_qp* qp, uint32_t remote) {
    ibv_qp_attr attr{.path_mtu = IBV_MTU_4096,
                     .dest_qp_num = remote,
                     .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                     .ah_attr = {.port_num = 1},
                     .min_rnr_timer = 12,
                     .port_num = 1,
                     .timeout = 18,
                     .retry_cnt = 7,
                     .rnr_retry = 7};
    const auto enter = [&](ibv_qp_state state, int mask) {
      attr.qp_state = state;
      succeeded(ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask), "ibv_modify_qp");
    };
    enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    enter(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    enter(IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                           IBV_QP_MAX_QP_RD_ATOMIC);
  }

  static void send(ibv_qp* qp, const ibv_mr* region, uint32_t bytes) {
    ibv_sge sge{reinterpret_cast<uintptr_t>(region->addr), bytes, region->lkey};
    ibv_send_wr wr{.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND};
    ibv_send_wr* bad = nullptr;
    succeeded(ibv_post_send(qp, &wr, &bad), "ibv_post_send");
  }

  // Into the part of the region that has this number, which the completion gives back.
  static void receive(ibv_qp* qp, const ibv_mr* region, uint32_t bytes, uint64_t part = 0) {
    ibv_sge sge{reinterpret_cast<uintptr_t>(region->addr) + part * bytes, bytes, region->lkey};
    ibv_recv_wr wr{part, nullptr, &sge, 1};
    ibv_recv_wr* bad = nullptr;
    succeeded(qp->srq ? ibv_post_srq_recv(qp->srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad),
              "posting a receive");
  }

  // The time limit of Child bounds these two.
  ibv_wc next() {
    ibv_wc wc{};
    while (ibv_poll_cq(cq_, 1, &wc) == 0) {
      if (channel_) arm_or_sleep();
    }
    if (wc.status != IBV_WC_SUCCESS) throw std::runtime_error(ibv_wc_status_str(wc.status));
    return wc;
  }

  ibv_wc next_receive() {
    for (;;) {
      if (const ibv_wc wc = next(); wc.opcode == IBV_WC_RECV) return wc;
    }
  }

 private:
  void arm_or_sleep() {
    armed_ = !armed_;
    if (armed_) return succeeded(ibv_req_notify_cq(cq_, 0), "ibv_req_notify_cq");
    void* context = nullptr;
    require(ibv_get_cq_event(channel_, &cq_, &context) == 0, "ibv_get_cq_event");
    ibv_ack_cq_events(cq_, 1);
  }

  ibv_pd* pd_;
  ibv_comp_channel* channel_ = nullptr;
  ibv_cq* cq_;
  bool armed_ = false;
};

}  // namespace bench
