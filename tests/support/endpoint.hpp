// One end of a connection: a context with a CQ, a registered buffer and one or more QPs.
#pragma once

#include <optional>
#include <vector>

#include "support/objects.hpp"

namespace hv::test {

inline constexpr uint32_t kQkey = 0x11223344;
inline constexpr uint32_t kGrhBytes = 40;

struct Options {
  ibv_qp_type type = IBV_QPT_RC;
  uint32_t send_depth = 16;
  uint32_t recv_depth = 16;
  uint32_t srq_depth = 0;  // if not 0, all QPs receive from one SRQ
  int cq_size = 256;
  int recv_cq_size = 0;  // if not 0, receives complete on a CQ of their own
  bool signal_all = false;
  uint64_t send_ops = 0;  // if not 0, the QPs offer ibv_wr_*
  size_t bytes = 16 * kPage;
  Memory memory = Memory::kPages;
  unsigned mr_access = kFullAccess;

  // These are read when a QP connects.
  unsigned qp_access = kRemoteAccess;
  ibv_mtu mtu = IBV_MTU_4096;
  uint8_t timeout = 17;
  uint8_t retry_cnt = 7;
  uint8_t rnr_retry = 7;
  uint8_t min_rnr_timer = 12;
  uint8_t max_dest_rd_atomic = 4;
  bool grh = true;

  size_t device = 0;  // its place in the device list
  uint8_t gid_index = 0;
};

inline constexpr uint32_t kSges = 4;
inline constexpr uint32_t kInlineBytes = 64;

// What the other end needs to know of a QP and its buffer.
struct Card {
  ibv_gid gid;
  uint32_t qpn;
  uint32_t psn;
  uint64_t address;
  uint32_t rkey;
};

// A work request with one SGE. Offsets count from the start of each end's buffer.
struct Request {
  ibv_wr_opcode op = IBV_WR_SEND;
  uint64_t id = 0;
  uint32_t length = 8;
  uint64_t offset = 0;
  uint64_t remote_offset = 0;
  unsigned flags = IBV_SEND_SIGNALED;
  uint32_t immediate = 0;
  std::optional<uint32_t> invalidate;
  uint64_t compare_add = 0;
  uint64_t swap = 0;
  std::optional<uint32_t> lkey;
  std::optional<uint32_t> rkey;
  size_t qp = 0;
  uint32_t srqn = 0;
};

inline constexpr auto kWrite = IBV_WR_RDMA_WRITE;
inline constexpr Request kSmallWrite{.op = kWrite};

struct Receive {
  uint64_t id = 0;
  uint32_t length = kPage;
  uint64_t offset = 0;
  std::optional<uint32_t> lkey;
  size_t qp = 0;
};

// The arguments of one ibv_modify_qp.
struct Transition {
  ibv_qp_attr attributes;
  int mask;

  int apply(ibv_qp* qp) { return ibv_modify_qp(qp, &attributes, mask); }
};

struct Endpoint {
  // Its first QP exists, in RESET.
  explicit Endpoint(const Options& chosen = {});

  ibv_qp_init_attr qp_init_attributes() const;
  // Returns the new QP's index.
  size_t add_qp();
  ibv_qp* qp(size_t index = 0) const { return links.at(index).qp; }
  ibv_cq* recv_cq() const { return separate_cq ? separate_cq : cq; }
  Card card(size_t index = 0) const;
  ibv_ah_attr path_to(const Card& remote) const;

  // The step into INIT, RTR or RTS, with just the attributes that it requires.
  Transition transition(ibv_qp_state to, const Card& remote, size_t index = 0) const;
  // Takes the steps that remain between the QP's state and `until`.
  void connect(const Card& remote, size_t index = 0, ibv_qp_state until = IBV_QPS_RTS);
  // Directs later writes, reads and atomics at another region of the same peer.
  void aim_at(const ibv_mr& region, size_t index = 0);

  ibv_sge sge(uint64_t offset, uint32_t length) const;
  // The request without its SGE, for tests that bring their own or build a chain.
  ibv_send_wr work_request(const Request& request) const;

  // These return the verb's result.
  int try_post(const Request& request) const;
  int try_post(const Request& request, std::vector<ibv_sge> sges) const;
  int try_receive(const Receive& receive) const;
  int try_receive(const Receive& receive, std::vector<ibv_sge> sges) const;

  // These throw if the verb refuses.
  void post(const Request& request) const { require_zero(try_post(request), "ibv_post_send"); }
  void receive(const Receive& entry) const {
    require_zero(try_receive(entry), "posting a receive");
  }

  ibv_wc next() const { return next_completion(cq); }
  ibv_wc next_receive() const { return next_completion(recv_cq()); }
  // Posts, and returns the status of the next completion.
  ibv_wc_status execute(const Request& request) const;

  struct Link {
    Owned<ibv_ah> ah;
    Owned<ibv_qp> qp;
    Card remote;
  };

  Options options;
  Buffer buffer;
  Owned<ibv_context> context;
  Owned<ibv_pd> pd;
  Owned<ibv_mr> mr;
  Owned<ibv_comp_channel> channel;
  Owned<ibv_cq> cq;
  Owned<ibv_cq> separate_cq;
  Owned<ibv_xrcd> xrcd;
  Owned<ibv_srq> srq;
  std::vector<Link> links;

 private:
  int post_list(const Request& request, std::span<ibv_sge> sges) const;
  int receive_list(const Receive& receive, std::span<ibv_sge> sges) const;
};

// Connects a QP of each, which may be an Endpoint or a Peer.
template <class A, class B>
void join(A& a, B& b, size_t a_index = 0, size_t b_index = 0) {
  a.connect(b.card(b_index), a_index);
  b.connect(a.card(a_index), b_index);
}

}  // namespace hv::test
