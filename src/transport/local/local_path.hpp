// The requester's half of a request on the local link: its own buffers, its PSN, and its peer.
#pragma once

#include "transport/local/fast_path.hpp"
#include "transport/local/local_link.hpp"

namespace hv::transport {

// An ImpairedPath owns it, and makes it a verbs::Path. The QP's send lock guards it.
class LocalPath {
 public:
  // How far a WR has got on a link that has a delay or a rate.
  enum class Timing {
    kUntimed,  // It has not set out. On such a link execute() does nothing, and gives kPending.
    kArrived,  // It takes effect now, and completes later.
    kDue,      // It may complete now too.
  };

  LocalPath(LocalLink& link, verbs::Qp& qp, std::optional<uint32_t> dest_qpn);

  // These four are as in verbs::Path.
  Outcome execute(const ibv_send_wr& wr, bool asleep, Timing timing);
  [[nodiscard]] bool has_begun_waiting() const { return begun_; }
  void abandon();
  void drop_dead_peer();
  // What a WR would meet on its way. Nothing if its peer is not ready.
  std::optional<fabric::Crossing> crossing_of(const ibv_send_wr& wr);

 private:
  // What the steps of one try of a WR share.
  struct Try {
    const ibv_send_wr& wr;
    const Request& request;
    shm::Hazard& hazard;
    bool asleep;
    Timing timing;
    RecvInfo message;
    bool discards = false;  // The local buffers are bad, so the response is dropped.
    bool multicast = false;
    bool cancelled = false;  // See Responder::cancelled().
  };

  Outcome attempt(const ibv_send_wr& wr, bool asleep, Timing timing, bool& cancelled);
  std::optional<Outcome> resume(const Try& now, const Buffers& buffers);
  Outcome send_datagram(Try& now, uint32_t qpn, Buffers& buffers);
  Outcome send_to(Try& now, uint32_t qpn, Buffers& buffers);
  Outcome cross(const Try& now, uint32_t qpn);
  [[nodiscard]] const queue::AddressVector& address_of(const ibv_send_wr& wr) const;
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
