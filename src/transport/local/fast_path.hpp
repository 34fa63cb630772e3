// The fast path of a connected QP: flat functions, for a lone request and for a run of like ones,
// over a cache of all that the responder would look up. It declines whatever is unusual,
// and never fails a request: the responder then takes it from the start.
#pragma once

#include "mr/translation.hpp"
#include "transport/responder.hpp"

namespace hv::transport {

// Guarded by the QP's send lock.
class FastPath final : public verbs::DirectPoster {
 public:
  FastPath(verbs::Qp& qp, ResponderState& state, shm::HazardHint& hint)
      : qp_(qp), own_(qp.driver().shared), state_(state), hint_(hint) {}

  // For a peer that is ready, once the responder has nothing in hand.
  void open(Peer& peer);
  void close() { qp_.sq.direct = nullptr; }

  // ibv_post_send, for any QP.
  static int post_send(ibv_qp* handle, ibv_send_wr* wr, ibv_send_wr** bad_wr);
  ibv_send_wr* post(ibv_send_wr* wr) override;

 private:
  // Requests of a list share a hazard pointer, up to so many. A grace period waits for them all.
  static constexpr unsigned kLongestRun = shm::kMaxPieces;

  // A key of the target's.
  struct Remote : mr::Translation {
    [[nodiscard]] std::byte* ours(uint64_t at) const {
      return reinterpret_cast<std::byte*>(at + mapping);
    }

    mr::KeyEntry* region = nullptr;
    bool mapped = false;
    bool takes_payloads = false;
    uint64_t mapping = 0;                 // From an iova to our address.
    const mr::Import* fragile = nullptr;  // The import, if an access may raise SIGBUS.
  };

  // The target QP, and the queues that its receives use.
  struct Target : QpView {
    explicit Target(const QpView& seen) : QpView(seen) {}

    queue::CqRing ring = cq();
    const queue::ReceiveList list = receives();
  };

  [[nodiscard]] bool is_open() const { return qp_.sq.direct == this; }
  // Touch::kDirect is for such a key alone: with any other, it would make a revocation of private
  // memory wait for us.
  [[nodiscard]] bool is_mapped(uint32_t rkey) const {
    return remote_.mapped && remote_.key == rkey;
  }

  // These three have the send lock, by its bias, and give it up.
  int post_short(ibv_send_wr* wr, ibv_send_wr** bad_wr);
  int finish_short(const ibv_send_wr& wr, queue::CqRing::Place place, ibv_send_wr** bad_wr);
  // GCC heeds a template's attributes only on its first declaration.
  template <ibv_wr_opcode opcode>
  [[gnu::flatten, gnu::hot, gnu::noinline]] int post_lone(ibv_send_wr* wr, ibv_send_wr** bad_wr);
  // Like requests at the head of a list. It returns the rest, as do the two that it calls.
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
  [[nodiscard]] Access access_for(const ibv_send_wr& wr, ibv_wr_opcode opcode) const;

  // In fast_cache.cpp.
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

  // The rest hold while the sum of our epoch and the target's is this.
  static constexpr uint64_t kNoEpoch = UINT64_MAX;
  uint64_t epochs_ = kNoEpoch;
  std::optional<Target> target_;
  uint32_t opcodes_ = 0;  // One bit for each that both QPs allow.
  uint32_t pd_ = 0;
  uint8_t mtu_ = 0;
  queue::Cqe short_cqe_{};     // Of a short send, but for its length and WQE.
  uint64_t short_hazard_ = 0;  // What the hazard pointer of one shows.
  uint32_t short_below_ = 0;   // It is shorter than this, which is 0 if the receives allow none.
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

// Null unless a plain access to the request's one SGE is right.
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
