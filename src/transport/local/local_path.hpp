// The requester's half of a request on the local link: its own buffers, its PSN, and its peer.
#pragma once

#include "device/qp.hpp"
#include "transport/local/delivery.hpp"
#include "transport/local/local_link.hpp"

namespace hv::transport {

class LocalPath final : public device::Path {
 public:
  LocalPath(LocalLink& link, device::Qp& qp, std::optional<uint32_t> neighbour);

  device::Outcome execute(const ibv_send_wr& wr, bool asleep) override;
  void drop_dead_peer() override;

 private:
  device::Outcome deliver(device::Visit& visit, const Delivery::Order& order);
  device::Outcome send_datagram(device::Visit& visit, Delivery::Order order);
  device::Outcome deliver_to_srq(device::Visit& visit, const Delivery::Order& order);
  device::Outcome find_peer(uint32_t block);

  LocalLink& link_;
  device::Qp& qp_;
  device::Shared& own_;
  std::shared_ptr<Peer> peer_;
  uint32_t peer_block_ = 0;
  bool peer_died_ = false;  // Only for a connected QP, which can never have another.
  bool flush_asked_ = false;
  uint32_t served_ = 0;  // The last member that has the multicast in hand.
  uint32_t visit_record_ = 0;
  uint32_t inner_record_ = device::VisitTable::kInner;
  uint32_t last_key_ = 0;
};

}  // namespace hv::transport
