// The fast path of a connected QP: one flat function for sends, and one for writes, reads and
// atomics, over a cache of all that the responder would look up. It declines whatever is unusual,
// and never fails a request: the responder then takes it from the start.
#pragma once

#include "mr/translation.hpp"
#include "transport/responder.hpp"

namespace hv::transport {

// Guarded by the QP's send lock.
class FastPath final : public device::DirectPoster {
 public:
  FastPath(device::Qp& qp, ResponderState& state, shm::HazardHint& hint)
      : qp_(qp), own_(qp.device().shared), state_(state), hint_(hint) {}

  // For a peer that is ready, once the responder has nothing in hand.
  void open(Peer& peer);
  void close() { qp_.direct = nullptr; }

  // ibv_post_send, for any QP.
  static int post_send(ibv_qp* handle, ibv_send_wr* wr, ibv_send_wr** bad_wr);
  ibv_send_wr* post(ibv_send_wr* wr) override;

 private:
  // A key of the target's.
  struct Remote : mr::Translation {
    [[nodiscard]] std::byte* ours(uint64_t at) const {
      return reinterpret_cast<std::byte*>(at + mapping);
    }

    mr::KeyEntry* region = nullptr;
    bool mapped = false;
    bool takes_payloads = false;
    uint64_t mapping = 0;  // From an iova to our address.
    // If an access may raise SIGBUS: the import, and the one thread that is known not to block
    // that.
    const mr::Import* fragile = nullptr;
    const void* thread = nullptr;
  };

  // The target QP, and the queues that its receives use.
  struct Target : QpView {
    explicit Target(const QpView& seen) : QpView(seen) {}

    queue::CqRing ring = cq();
    const queue::ReceiveList list = receives();
  };

  [[nodiscard]] bool is_open() const { return qp_.direct == this; }
  queue::CqRing::Place publish_short(const ibv_send_wr& wr, uint32_t length);
  int finish_short(const ibv_send_wr& wr, queue::CqRing::Place place, ibv_send_wr** bad_wr);
  void post_done(const ibv_send_wr& wr, uint32_t length);
  ibv_send_wr* post_sends(ibv_send_wr* wr);
  bool send(const ibv_send_wr& wr, shm::Hazard& hazard);
  template <class Fill>
  bool complete_send(const ibv_send_wr& wr, queue::Cursor receive, const ibv_sge& buffer,
                     uint8_t flag, const std::byte* cell, shm::Hazard& hazard, Fill fill);
  ibv_send_wr* post_one_sided(ibv_send_wr* wr);
  ibv_send_wr* post_unmapped(ibv_send_wr* wr, shm::Hazard& hazard);
  std::byte* check_one_sided(const ibv_send_wr& wr, ibv_wr_opcode opcode, uint32_t ahead);
  [[nodiscard]] Access access_for(const ibv_send_wr& wr) const;
  std::byte* local_bytes(const ibv_send_wr& wr, bool fetches);
  void advance_psn(uint32_t packets);

  [[nodiscard]] bool is_current() const;
  bool refresh(shm::Hazard& hazard);
  bool learn_local(const ibv_sge& sge, bool fetches);
  bool learn(Remote& remote, ibv_wr_opcode opcode, ibv_sge bytes, shm::Hazard& hazard);
  void hand_over(queue::Cursor receive);
  bool was_missed(shm::Hazard& hazard, bool has_payload);

  device::Qp& qp_;
  device::Shared& own_;
  ResponderState& state_;
  shm::HazardHint& hint_;
  Peer* peer_ = nullptr;
  device::Shared* shared_ = nullptr;
  uint32_t qpn_ = 0;

  // The rest hold while the sum of our epoch and the target's is this.
  static constexpr uint64_t kNoEpoch = UINT64_MAX;
  uint64_t epochs_ = kNoEpoch;
  std::optional<Target> target_;
  uint32_t opcodes_ = 0;  // One bit for each that both QPs allow.
  uint8_t mtu_ = 0;
  queue::Cqe short_cqe_{};     // Of a short send, but for its length and WQE.
  uint64_t short_hazard_ = 0;  // What the hazard pointer of one shows.
  uint32_t short_below_ = 0;   // It is shorter than this, which is 0 if the receives allow none.
  mr::Translation local_;
  Remote receive_;
  Remote remote_;
};

}  // namespace hv::transport
