// The fast path of a connected QP: flat functions, for a lone WR and for a run of WRs with one
// opcode, over a translation cache of all that the responder would look up. It declines whatever is
// unusual, and never fails a WR: the responder then takes the WR from the start.
#pragma once

#include "mr/translation.hpp"
#include "transport/responder.hpp"

namespace hv::transport {

// Guarded by the QP's send lock.
class FastPath final : public verbs::DirectPoster {
 public:
  FastPath(verbs::Qp& qp, ResponderState& state, shm::HazardHint& hint)
      : qp_(qp), own_(qp.driver().shared), state_(state), hint_(hint) {}

  // Opens the fast path to a peer that is ready, once the responder holds nothing of an earlier WR.
  void open(Peer& peer);
  void close() { qp_.sq.direct = nullptr; }

  // ibv_post_send, for any QP.
  static int post_send(ibv_qp* handle, ibv_send_wr* wr, ibv_send_wr** bad_wr);
  ibv_send_wr* post(ibv_send_wr* wr) override;

 private:
  // Up to this many WRs of a list share one hazard pointer. More would hold up grace periods.
  static constexpr unsigned kLongestRun = shm::kMaxPieces;

  // The cached translation of one of the target's keys.
  struct Remote : mr::Translation {
    [[nodiscard]] std::byte* ours(uint64_t at) const {
      return reinterpret_cast<std::byte*>(at + mapping);
    }

    mr::KeyEntry* region = nullptr;
    bool mapped = false;
    bool takes_payloads = false;
    uint64_t mapping = 0;                 // Adding this to an iova gives our address.
    const mr::Import* fragile = nullptr;  // The import, if an access may raise SIGBUS.
  };

  // The target QP, and the queues that its receives use.
  struct CachedQp : QpView {
    explicit CachedQp(const QpView& seen) : QpView(seen) {}

    queue::CqRing ring = cq();
    const queue::ReceiveList list = receives();
  };

  [[nodiscard]] bool is_open() const { return qp_.sq.direct == this; }
  // True if the rkey is cached and its MR is mapped here. Only then may the hazard pointer show
  // Touch::kDirect, which would make a revocation of private memory wait for us.
  [[nodiscard]] bool is_mapped(uint32_t rkey) const {
    return remote_.mapped && remote_.key == rkey;
  }

  // The caller of these three holds the send lock by its bias, and they release it.
  int post_short(ibv_send_wr* wr, ibv_send_wr** bad_wr);
  int finish_short(const ibv_send_wr& wr, queue::CqRing::Place place, ibv_send_wr** bad_wr);
  // GCC heeds a template's attributes only on its first declaration.
  template <ibv_wr_opcode opcode>
  [[gnu::flatten, gnu::hot, gnu::noinline]] int post_lone(ibv_send_wr* wr, ibv_send_wr** bad_wr);
  // Posts a run of WRs with one opcode from the head of a list, and returns the rest of the list.
  ibv_send_wr* post_run(ibv_send_wr* wr);

  // In fast_path.cpp.
  queue::CqRing::Place publish_short(const ibv_send_wr& wr, uint32_t length);
  ibv_send_wr* post_sends(ibv_send_wr* wr);
  bool send(const ibv_send_wr& wr, shm::Hazard& hazard);
  template <class Fill>
  bool complete_send(const ibv_send_wr& wr, queue::Cursor receive, const ibv_sge& buffer,
                     uint8_t flag, const std::byte* cell, shm::Hazard& hazard, Fill fill);
  void hand_over(queue::Cursor receive);
  bool was_missed(shm::Hazard& hazard, bool has_payload);

  // In fast_rdma.cpp.
  template <ibv_wr_opcode opcode>
  ibv_send_wr* post_one_sided(ibv_send_wr* wr);
  ibv_send_wr* post_unmapped(ibv_send_wr* wr, shm::Hazard& hazard);
  [[nodiscard]] bool knows(const ibv_sge& remote, ibv_wr_opcode opcode) const;
  [[nodiscard]] bool continues_run(const ibv_send_wr& wr, ibv_wr_opcode opcode,
                                   uint32_t ahead) const;
  std::byte* check_one_sided(const ibv_send_wr& wr, ibv_wr_opcode opcode, const ibv_sge& remote);
  void finish_one_sided(const ibv_send_wr& wr, ibv_wr_opcode opcode, uint32_t length);
  [[nodiscard]] MrAccess access_for(const ibv_send_wr& wr, ibv_wr_opcode opcode) const;

  // In translation_cache.cpp.
  bool refresh(shm::Hazard& hazard);
  bool learn_local(const ibv_sge& sge, bool fetches);
  bool learn(Remote& remote, ibv_wr_opcode opcode, ibv_sge bytes, shm::Hazard& hazard);

  [[nodiscard]] bool is_current() const;
  std::byte* local_bytes(const ibv_send_wr& wr, bool fetches);
  void advance_psn(uint32_t packets);
  void post_done(const ibv_send_wr& wr, ibv_wr_opcode opcode, uint32_t length);

  verbs::Qp& qp_;
  shm::SegmentHeader& own_;
  ResponderState& state_;
  shm::HazardHint& hint_;
  Peer* peer_ = nullptr;
  shm::SegmentHeader* shared_ = nullptr;
  uint32_t qpn_ = 0;

  // The translation cache. It is valid while the sum of our epoch and the target's equals
  // `epochs_`.
  static constexpr uint64_t kNoEpoch = UINT64_MAX;
  uint64_t epochs_ = kNoEpoch;
  std::optional<CachedQp> target_;
  uint32_t opcodes_ = 0;  // One bit for each opcode that both QPs allow.
  uint32_t pd_ = 0;
  uint8_t mtu_ = 0;
  queue::Cqe short_cqe_{};     // A short send's CQE, but for its length and WQE.
  uint64_t short_hazard_ = 0;  // What a short send's hazard pointer shows.
  uint32_t short_below_ = 0;   // A short send has fewer bytes. 0 if the receives allow none.
  mr::Translation local_;
  Remote receive_;
  Remote remote_;
};

inline bool FastPath::is_current() const {
  return epochs_ == own_.load_epoch() + shared_->load_epoch() && shared_->alive.held();
}

inline void FastPath::post_done(const ibv_send_wr& wr, ibv_wr_opcode opcode, uint32_t length) {
  advance_psn(packets_of(length, mtu_));
  if (!qp_.sq.signals(wr)) return qp_.sq.post_done(wr, opcode, length, false);
  const std::lock_guard held(qp_.sq.cq().lock);
  qp_.sq.post_done(wr, opcode, length, true);
}

// The address of the WR's one SGE; or null if its lkey fails, or a plain access might fault.
inline std::byte* FastPath::local_bytes(const ibv_send_wr& wr, bool fetches) {
  const ibv_sge& sge = *wr.sg_list;
  if (!fetches && (wr.send_flags & IBV_SEND_INLINE)) return reinterpret_cast<std::byte*>(sge.addr);
  const bool known = local_.covers(sge.lkey, sge.addr, sge.length) &&
                     (!fetches || (local_.access & IBV_ACCESS_LOCAL_WRITE));
  return known || learn_local(sge, fetches) ? local_.data(sge.addr) : nullptr;
}

inline void FastPath::advance_psn(uint32_t packets) {
  uint32_t& psn = qp_.attributes().sq_psn;
  target_->progress.expected_psn = psn = (psn + packets) & kPsnMask;
}

}  // namespace hv::transport
