// A process's RoCEv2 link.
#pragma once

#include "transport/roce/udp_ports.hpp"

namespace hv::roce {

// Owns the parts that the QPs on the wire share, each of which names its lock. Its background work
// is of two kinds: packets and the QPs' timers need only the RX lock, and the rest runs under the
// control mutex.
class Wire {
 public:
  Wire(verbs::Driver& driver, transport::IpcSender& post, uint32_t block, const Settings& settings);
  // Time-wait's sockets close through `ports`, so they must go before that does.
  ~Wire() { receiver.time_wait.clear(); }

  // The caller of all four methods holds the control mutex.
  void send_mad(const verbs::MadPeer& to, const verbs::Mad& mad);
  // Handles an IPC message from the holder of `block`. `trusted` says that the sender is our own
  // user.
  void hear(uint32_t block, bool trusted, const transport::IpcMessage& ipc, Bytes body);
  // The Congestion of the socket at the route's end. Release it under the control mutex too.
  std::shared_ptr<Congestion> congestion_of(const Route& route);
  void enter_time_wait(uint32_t qpn, const LastAck& last, std::shared_ptr<UdpSocket> socket);

 private:
  using Destination = std::tuple<os::Address, os::Address, uint32_t>;

  void run_timers();
  void run_control_work();

  const Capture capture_;
  os::EventLoop::Alarm alarm_;
  DeferredWork deferred_{alarm_};
  Congestion::BusyCount busy_{0};
  std::map<Destination, std::weak_ptr<Congestion>> congestions_;

 public:
  transport::IpcSender& post;
  const bool pushes_directly;
  TimerQueue timers;
  Shaper shaper;
  TxPool tx_pool;
  Receiver receiver;
  Polling polling;
  UdpPorts ports;
};

}  // namespace hv::roce
