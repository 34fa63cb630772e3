// A process's RoCEv2 link: the parts that its QPs share, and their two kinds of background work.
// Packets and the QPs' timers need only the RX lock. The rest runs under the control mutex.
#pragma once

#include "transport/roce/udp_ports.hpp"

namespace hv::roce {

class Wire {
 public:
  Wire(verbs::Driver& driver, transport::IpcSender& post, uint32_t block, const Settings& settings);
  // Its sockets close through `ports`.
  ~Wire() { receiver.time_wait.clear(); }

  // Under the control mutex.
  void send_mad(const verbs::MadPeer& to, const verbs::Mad& mad);
  // `trusted` is for a sender of our own user.
  void hear(uint32_t block, bool trusted, const transport::IpcMessage& ipc, Bytes body);
  // That of the socket at the route's end. Release it under the control mutex too.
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
