#include "transport/roce/wire.hpp"

namespace hv::roce {

Wire::Wire(verbs::Driver& driver, transport::IpcSender& post_office, uint32_t block,
           const Settings& settings)
    : capture_(settings.pcap),
      alarm_(driver.loop, [this] { run_control_work(); }),
      post(post_office),
      pushes_directly(!settings.doorbell),
      timers(driver.loop, [this] { run_timers(); }),
      shaper(driver, post, capture_, timers),
      tx_pool(shaper),
      receiver(driver, shaper, block, capture_, timers, deferred_),
      polling(driver, receiver, shaper, timers),
      ports(driver, post, block, polling, alarm_) {}

void Wire::run_timers() {
  const os::Instant now = os::Clock::now();
  if (timers.has_due(now)) {
    // If this process was kept from running, the ACKs that stop its timers are in the sockets.
    polling.receive_everywhere();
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

void Wire::send_mad(const verbs::MadPeer& to, const verbs::Mad& mad) {
  const std::shared_ptr<UdpSocket> socket = ports.find(to.ours);
  if (!socket) return;
  const Packet header{.type = IBV_QPT_UD,
                      .opcode = IBV_WR_SEND,
                      .qpn = verbs::kManagementQpn,
                      .qkey = verbs::kManagementQkey,
                      .source_qpn = verbs::kManagementQpn};
  const TxPool::Lease tx(tx_pool);
  std::ranges::copy(mad, tx->begin({socket.get(), {to.ours, to.theirs}}, header, mad.size()));
  tx->commit();
}

void Wire::hear(uint32_t block, bool trusted, const transport::IpcMessage& ipc, Bytes body) {
  using enum transport::IpcMessage::Kind;
  const bool direct = ipc.kind == kPackets;
  // A stopped process that dies has sent no Hello, which would have shown whose it is.
  const bool awaited = ipc.kind == kLeft && ports.found_by_name(block);
  if (!direct && !trusted && !awaited) return;
  if (!direct && ipc.kind != kForwarded) return ports.hear(block, ipc, body);
  // A packet that another process forwards is accepted only if our own port is open at that
  // address.
  if (!direct && !ports.find(ipc.destination)) return;
  const std::lock_guard held(receiver.lock);
  receiver.receive_passed(
      {flow_of(ipc), body, direct ? ipc.segment : body.size(), direct ? block : 0});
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
