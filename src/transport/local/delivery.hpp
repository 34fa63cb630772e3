// Plays the target's adapter for one request: applies its rules, copies the bytes, and writes its
// completion. The process that does this may be stopped or killed between any two steps.
#pragma once

#include "device/responder.hpp"
#include "transport/buffers.hpp"
#include "transport/local/peer.hpp"
#include "transport/receiving.hpp"

namespace hv::transport {

class Delivery {
 public:
  struct Order {
    const ibv_send_wr& wr;
    const device::Request& request;
    uint32_t qpn;
    Buffers& buffers;
    uint32_t header_length;  // How much of the buffers is a datagram's header.
    uint8_t flags;           // For the receive's queue::Cqe.
    bool asleep;
    bool& flush_asked;                 // The target has yet to answer this request.
    device::QpStatistics& statistics;  // The requester's.
  };

  // The QP whose PD, receives and CQ the request uses: its target, or on XRC an SRQ's inlet.
  struct Home {
    Peer& peer;
    device::Visit& visit;
    uint32_t qpn;
  };

  Delivery(device::Shared& own, Peer& peer, const Order& order, const Home& home)
      : own_(own),
        peer_(peer),
        order_(order),
        qp_(peer.side().shared.qps[device::index_of(order.qpn)]),
        owner_(home.peer),
        side_(home.peer.side()),
        visit_(home.visit),
        home_qpn_(home.qpn),
        home_(side_.shared.qps[device::index_of(home.qpn)]) {}

  device::Outcome run();

 private:
  // What a send will do with a receive.
  struct Plan {
    Fault fault;
    bool carried = false;
    bool held_back = false;
    mr::Extent first;
  };

  device::Outcome send();
  device::Outcome write_with_immediate();
  device::Outcome read_or_write();
  device::Outcome atomic();
  device::Outcome flush();

  Plan plan(const queue::Receive& receive, uint32_t pd, const queue::CqRing& ring, uint32_t length);
  Fault scatter(const queue::Receive& receive, uint32_t pd, mr::Extent first, uint32_t length);
  Fault resolve(const ibv_sge& sge, uint32_t pd, uint32_t length, mr::Extent& extent);
  Fault resolve_remote(uint32_t rkey, uint64_t address, mr::Extent& extent);
  Fault copy(mr::Extent extent, uint32_t length);

  bool peek(const queue::ReceiveList& list, queue::Receive& receive);
  device::Outcome complete(queue::CqRing& ring, const queue::Receive& receive,
                           const device::Nak& nak, bool carried);
  device::Outcome reject(const device::Nak& nak);

  device::Shared& own_;
  Peer& peer_;
  const Order& order_;
  device::QpRecord& qp_;
  // These are the Home's.
  Peer& owner_;
  Peer::Side& side_;
  device::Visit& visit_;
  const uint32_t home_qpn_;
  device::QpRecord& home_;
};

}  // namespace hv::transport
