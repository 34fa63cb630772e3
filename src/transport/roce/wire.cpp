#include "transport/roce/wire.hpp"

namespace hv::roce {

Wire::Wire(device::Device& device, transport::PostOffice& post_office, uint32_t block,
           const os::Settings& settings)
    : capture_(settings.pcap),
      alarm_(device.loop, [this] { run_control_work(); }),
      post(post_office),
      pushes_directly(!settings.doorbell),
      tx_pool(post, capture_, device.port_down),
      timers(device.loop, [this] { run_timers(); }),
      receiver(device, post, block, capture_, timers, deferred_),
      polling(device, receiver, timers),
      ports(device, post, block, polling, alarm_) {}

void Wire::run_timers() {
  const os::Instant now = os::Clock::now();
  if (timers.has_due(now)) {
    polling.drain_all();  // If this process was kept from running, the answers are waiting.
    const std::lock_guard held(receiver.lock);
    timers.expire_due(now);
  }
  polling.tick(now);
}

void Wire::run_control_work() {
  const os::Instant now = os::Clock::now();
  alarm_.ring_by(receiver.time_wait.expire(now));
  ports.attend(now);
  for (const DeferredWork::Item& item : deferred_.take()) ports.run(item);
}

void Wire::send_mad(const device::Correspondent& to, const device::Mad& mad) {
  const std::shared_ptr<UdpSocket> socket = ports.find(to.ours);
  if (!socket) return;
  const Packet header{.type = IBV_QPT_UD,
                      .opcode = IBV_WR_SEND,
                      .qpn = device::kManagementQpn,
                      .qkey = device::kManagementQkey,
                      .source_qpn = device::kManagementQpn};
  const TxPool::Lease tx(tx_pool);
  std::ranges::copy(mad, tx->begin({socket.get(), {to.ours, to.theirs}}, header, mad.size()));
  tx->commit();
}

void Wire::hear(uint32_t block, bool trusted, const transport::Letter& letter, Bytes body) {
  using enum transport::Letter::Kind;
  const bool direct = letter.kind == kPackets;
  if (!direct && !trusted) return;
  if (!direct && letter.kind != kForwarded) return ports.hear(block, letter, body);
  // Another process's open port is no way in to ours.
  if (!direct && !ports.find(letter.destination)) return;
  const std::lock_guard held(receiver.lock);
  receiver.receive_passed(
      {flow_of(letter), body, direct ? letter.segment : body.size(), direct ? block : 0});
}

std::shared_ptr<Congestion> Wire::congestion_of(const Route& route) {
  const Destination key{route.flow.source, route.flow.destination, route.block};
  std::weak_ptr<Congestion>& known = congestions_[key];
  std::shared_ptr<Congestion> shared = known.lock();
  if (shared) return shared;
  shared = {new Congestion(busy_), [this, key](const Congestion* last) {
              congestions_.erase(key);
              delete last;
            }};
  known = shared;
  return shared;
}

void Wire::enter_time_wait(uint32_t qpn, const LastAck& last, std::shared_ptr<UdpSocket> socket) {
  receiver.time_wait.add(qpn, last, std::move(socket));
  alarm_.ring_by(last.until);
}

}  // namespace hv::roce
