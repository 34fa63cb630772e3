// The requester's half of a request on the local link: its own buffers, its PSN, and its peer.
#pragma once

#include "transport/local/fast_path.hpp"
#include "transport/local/local_link.hpp"

namespace hv::transport {

// The QP's send lock guards it.
class LocalPath final : public verbs::Path {
 public:
  LocalPath(LocalLink& link, verbs::Qp& qp, std::optional<uint32_t> dest_qpn);

  Outcome execute(const ibv_send_wr& wr, bool asleep) override;
  [[nodiscard]] bool has_begun_waiting() const override { return begun_; }
  void abandon() override;
  void drop_dead_peer() override;

 private:
  // What the steps of one try of a WR share.
  struct Try {
    const ibv_send_wr& wr;
    const Request& request;
    shm::Hazard& hazard;
    bool asleep;
    RecvInfo message;
    bool discards = false;  // The local buffers are bad, so the response is dropped.
    bool multicast = false;
    bool cancelled = false;  // See Responder::cancelled().
  };

  Outcome attempt(const ibv_send_wr& wr, bool asleep, bool& cancelled);
  std::optional<Outcome> resume(const Try& now, const Buffers& buffers);
  Outcome send_datagram(Try& now, uint32_t qpn, Buffers& buffers);
  Outcome send_to(Try& now, uint32_t qpn, Buffers& buffers);
  Outcome respond(Try& now, const QpView& target, const QpView& resources, shm::Hazard& hazard,
                  Buffers& buffers);
  Outcome run(Responder& responder, const Try& now, Buffers& buffers);
  bool is_streaming();
  Outcome find_peer(uint32_t block);

  LocalLink& link_;
  verbs::Qp& qp_;
  shm::SegmentHeader& own_;
  std::shared_ptr<Peer> peer_;
  uint32_t peer_block_ = 0;
  bool peer_died_ = false;  // Only for a connected QP, which can have no other peer.
  bool begun_ = false;
  uint32_t served_ = 0;          // The last group member that has got the current multicast.
  uint32_t heard_ = UINT32_MAX;  // The PSN that our own QP expected at the last long send.
  uint32_t generation_ = 0;      // The target QP's generation at the last try.
  uint32_t last_key_ = 0;
  shm::HazardHint hint_{own_.hazards};
  std::optional<shm::HazardHint> inner_hint_;
  ResponderState state_;
  FastPath fast_{qp_, state_, hint_};
};

}  // namespace hv::transport
