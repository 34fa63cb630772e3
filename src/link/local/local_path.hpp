// The requester's half of a request on the local link: its own buffers, its PSN, and its peer.
#pragma once

#include "device/qp.hpp"
#include "link/local/delivery.hpp"
#include "link/local/local_link.hpp"
#include "link/local/shortcut.hpp"

namespace hv::link {

class LocalPath final : public device::Path {
 public:
  LocalPath(LocalLink& link, device::Qp& qp, std::optional<uint32_t> neighbour);

  device::Outcome execute(const ibv_send_wr& wr, bool asleep) override;
  Run execute_run(ibv_send_wr*& wr, uint32_t most) override;
  void drop_dead_peer() override;

 private:
  template <bool kWrites>
  Run execute_run(ibv_send_wr*& wr, uint32_t most);
  device::Outcome check_and_execute(const ibv_send_wr& wr, bool asleep);
  device::Outcome deliver(device::Visit& visit, const Delivery::Order& order);
  device::Outcome send_datagram(device::Visit& visit, Delivery::Order order);
  device::Outcome deliver_to_srq(device::Visit& visit, const Delivery::Order& order);
  device::Outcome find_peer(uint32_t block);
  // Only a reliable QP hears of it.
  [[nodiscard]] bool overran(Shortcut::Result result) const {
    return result == Shortcut::Result::kCqOverrun && qp_.type() == IBV_QPT_RC;
  }

  LocalLink& link_;
  device::Qp& qp_;
  device::Shared& own_;
  std::shared_ptr<Peer> peer_;
  std::optional<Shortcut> shortcut_;
  uint32_t peer_block_ = 0;
  bool peer_died_ = false;  // Only for a connected QP, which can never have another.
  bool flush_asked_ = false;
  uint32_t served_ = 0;  // The last member that has the multicast in hand.
  uint32_t visit_record_ = 0;
  uint32_t inner_record_ = device::VisitTable::kInner;
  uint32_t last_key_ = 0;
};

}  // namespace hv::link
