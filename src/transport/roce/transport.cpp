#include "transport/roce/transport.hpp"

#include "transport/buffers.hpp"
#include "transport/roce/wire.hpp"
#include "verbs/mw.hpp"

namespace hv::roce {
namespace {

using namespace std::chrono_literals;

// How long a QP that has ended still acknowledges duplicates. It covers several hostverbs
// retransmits, and one of an adapter with the usual timeout.
constexpr os::Duration kLinger = 100ms;

}  // namespace

Transport::Transport(Wire& wire, verbs::Qp& qp, const ibv_qp_attr& attr, const Route& route,
                     std::vector<std::shared_ptr<UdpSocket>> sockets)
    : wire_(wire),
      qp_(qp),
      route_(route),
      peer_qpn_(attr.dest_qp_num),
      sockets_(std::move(sockets)),
      congestion_(wire.congestion_of(route)),
      // Within a host an ACK is lost only if its receiver's socket is full, so there is no
      // time-wait.
      linger_(is_reliable(qp.type()) && !qp.driver().devices.host.has(route.flow.destination)
                  ? kLinger
                  : 0ms),
      requester_(*this, *congestion_, qp.attributes(), qp.type()),
      responder_(qp, attr, wire.post) {
  const std::lock_guard held(wire.receiver.lock);
  wire.receiver.add(*this);
}

Transport::~Transport() {
  std::unique_lock held(wire_.receiver.lock);
  wire_.receiver.remove(*this);
  wire_.timers.cancel(*this);
  requester_.stop();
  run_waiting_qps();
  held.unlock();
  if (lingers_until_ > os::Clock::now() && !sockets_.empty())
    wire_.enter_time_wait(qpn(), last_ack(), sockets_.front());
}

bool Transport::sends() const { return qp_.state() == IBV_QPS_RTS || qp_.state() == IBV_QPS_SQD; }

template <class Step>
void Transport::drive(TxBatch& tx, Step step) {
  assert(qp_.sq.lock().is_locked());
  const os::Instant now = os::Clock::now();
  const shm::Hazard hazard(hint_, qp_.number(), 0);
  tx_ = &tx;
  transmitted_ = false;
  if (sends()) step(now);
  if (sends()) {
    requester_.push(now, qp_.state() == IBV_QPS_RTS);
  } else if (qp_.state() == IBV_QPS_ERR || qp_.state() == IBV_QPS_RESET) {
    requester_.stop();
  }
  tx_ = nullptr;
  wire_.timers.schedule(*this, requester_.due());
}

template <class Step>
void Transport::lock_and_drive(Step step) {
  assert(wire_.receiver.lock.is_locked());
  const std::lock_guard held(qp_.sq.lock());
  drive(wire_.receiver.tx, step);
  // Flush under the send lock, or the next post could overtake these packets.
  if (transmitted_) wire_.receiver.tx.flush();
}

Outcome Transport::execute(const ibv_send_wr& wr, bool) {
  if (is_local(wr.opcode)) return verbs::execute_locally(qp_, wr);
  if (is_reliable(qp_.type())) return Outcome::pending();
  return send_unreliable(wr, route_, {.qpn = peer_qpn_});
}

void Transport::push() {
  if (!is_reliable(qp_.type()) || !sends()) return;
  if (!wire_.pushes_directly) return wire_.timers.schedule(*this, os::Clock::now());
  const TxPool::Lease tx(wire_.tx_pool);
  // This WR may be the reply to the message whose ACK is delayed, and the peer's send should
  // complete first.
  if (const auto ack = responder_.delayed_ack.take(peer_qpn_)) tx->piggyback(route_, *ack);
  drive(*tx, [](os::Instant) {});
}

void Transport::take_turn() {
  lock_and_drive([](os::Instant) {});
}

void Transport::expire() {
  lock_and_drive([&](os::Instant now) { requester_.expire(now); });
  run_waiting_qps();
}

void Transport::finish_oldest(const Outcome& outcome) {
  if (outcome.done()) return qp_.sq.finish_oldest(outcome);
  // The requester has done all the waiting. All that it knows of a link's fault is the silence.
  Fault fault = outcome.fault;
  if (fault.reason == Reason::kNoAnswer) fault = explain_silence().value_or(fault);
  qp_.sq.finish_oldest(
      Outcome::failed(static_cast<ibv_wc_status>(outcome.status), fault, outcome.sge));
}

// The peer's settings are known if its device is in our run, as in a cluster.
std::optional<Fault> Transport::explain_silence() const {
  verbs::Driver& driver = qp_.driver();
  const Flow& flow = route_.flow;
  if (driver.devices.is_down_at(flow.source)) return fabric::kOwnPortDown;
  fabric::Page* ours = &*driver.links.page();
  const fabric::Crossing crossing(
      {ours, flow.source}, {ours->find_port(flow.destination) ? ours : nullptr, flow.destination});
  if (crossing.blocked) return crossing.blocked;
  if (2 * crossing.delay > transport::retry_budget(qp_.attributes())) return fabric::kSlowLink;
  return std::nullopt;
}

Outcome Transport::transmit(const Packet& header, const ibv_send_wr& wr, uint32_t offset,
                            uint32_t size) {
  transport::Buffers buffers;
  uint32_t length = 0;
  const Outcome checked = gather(qp_, wr, buffers, length);
  if (!checked.done() && !transport::fails_at_response(wr, checked)) return checked;
  buffers.skip(offset);
  std::byte* payload = tx_->begin(route_, header, size);
  if (const Outcome read = buffers.read(qp_.driver().regions.memory, payload, size); !read.done())
    return read;
  tx_->commit();
  transmitted_ = true;
  return {};
}

Outcome Transport::place(const ibv_send_wr& wr, uint32_t offset, Bytes bytes) {
  transport::Buffers buffers;
  uint32_t length = 0;
  if (const Outcome checked = gather(qp_, wr, buffers, length); !checked.done()) return checked;
  buffers.skip(offset);
  qp_.observers.tell(&verbs::QpObserver::placing);
  return buffers.write(qp_.driver().regions.memory, bytes.data(), bytes.size());
}

Outcome Transport::send_datagram(const ibv_send_wr& wr, bool by_udp) {
  const auto& address = *static_cast<const queue::AddressVector*>(wr.wr.ud.ah);
  const uint32_t qpn = wr.wr.ud.remote_qpn & kQpnMask;
  const auto socket = std::ranges::find(sockets_, address.source, &UdpSocket::address);
  if (by_udp && socket == sockets_.end()) {
    qp_.sq.note_drop({Reason::kNoRoute, "a source address whose UDP port is not open"});
    return {};
  }
  const Route route{by_udp ? socket->get() : nullptr,
                    {address.source, address.destination, kRocePort,
                     ShapedMark::removed_from(address.traffic_class)},
                    block_of(qpn)};
  return send_unreliable(wr, route, {.qpn = qpn, .qkey = transport::qkey_of(wr, qp_.attributes())});
}

Outcome Transport::send_unreliable(const ibv_send_wr& wr, const Route& route, Packet to) {
  if (const std::optional<os::Instant> until = wire_.shaper.pause_for(route.flow)) [[unlikely]] {
    qp_.sq.retry_at(os::Clock::now(), *until);
    return Outcome::pending();
  }
  // The batch is taken before the hazard pointer, as for drive().
  const TxPool::Lease tx(wire_.tx_pool);
  const shm::Hazard hazard(hint_, qp_.number(), 0);
  transport::Buffers buffers;
  uint32_t length = 0;
  if (const Outcome checked = gather_present(qp_, wr, buffers, length); !checked.done())
    return checked;
  ibv_qp_attr& attr = qp_.attributes();
  const uint8_t mtu = packet_mtu(qp_.type(), attr);
  Packet header = request_header(wr, qp_.type(), length);
  header.qpn = to.qpn;
  header.qkey = to.qkey;
  header.source_qpn = qp_.number();

  const uint32_t count = transport::packets_of(length, mtu);
  for (uint32_t index = 0; index < count; ++index) {
    header.psn = std::exchange(attr.sq_psn, (attr.sq_psn + 1) & kPsnMask);
    const uint32_t size = std::min(length - index * mtu_bytes(mtu), mtu_bytes(mtu));
    std::byte* payload = tx->begin(route, segment_of(header, index, count), size);
    if (const Outcome read = buffers.read(qp_.driver().regions.memory, payload, size); !read.done())
      return read;
    tx->commit();
  }
  return {};
}

PacketResponder::Reception Transport::receive(const Packet& packet, const RxBatch& batch) {
  assert(wire_.receiver.lock.is_locked());
  if (packet.type != requester_type(qp_.type()) ||
      (packet.type != IBV_QPT_UD && !route_.leads_back(batch)))
    return PacketResponder::Reception::kForeign;
  if (packet.is_request()) return responder_.receive(packet, batch.flow, route_, wire_.receiver.tx);
  if (is_reliable(qp_.type()))
    lock_and_drive([&](os::Instant now) { requester_.receive(packet, now); });
  return PacketResponder::Reception::kTaken;
}

LastAck Transport::last_ack() {
  Packet ack = responder_.sequencer().ack();
  ack.qpn = peer_qpn_;
  return {route_, ack, lingers_until_};
}

uint32_t Transport::publish_ack() {
  const uint32_t packets = responder_.sequencer().take_delayed_ack();
  if (packets == 0) return 0;
  if (linger_ > os::Duration()) lingers_until_ = os::Clock::now() + linger_;
  return responder_.delayed_ack.set(responder_.sequencer().ack(), packets);
}

void Transport::add_ack() {
  if (const auto ack = responder_.delayed_ack.peek(peer_qpn_)) wire_.receiver.tx.add(route_, *ack);
}

}  // namespace hv::roce
