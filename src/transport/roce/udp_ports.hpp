// Keeps UDP port 4791 open at the addresses that need it, and does the work that comes of sharing
// it with other processes. It also carries the connection manager's MADs.
#pragma once

#include <condition_variable>

#include "transport/roce/polling.hpp"

namespace hv::roce {

// The process's UDP sockets. The control mutex guards it, and callers hold that mutex unless a
// method says otherwise.
class UdpPorts {
 public:
  // The alarm's handler calls attend().
  UdpPorts(verbs::Driver& driver, transport::IpcSender& post, uint32_t block, Polling& polling,
           os::EventLoop::Alarm& alarm)
      : driver_(driver), post_(post), block_(block), polling_(polling), alarm_(alarm) {}

  // Finds or opens the socket of an address. If the port is taken, it prints a line and throws.
  // Release the result under the control mutex, and no other lock.
  std::shared_ptr<UdpSocket> open(const os::Address& address);
  // Null if the address has no open socket.
  [[nodiscard]] std::shared_ptr<UdpSocket> find(const os::Address& address) const;
  // True if a search has found the block's holder on a port, and it has not left since.
  [[nodiscard]] bool found_by_name(uint32_t block) const;
  // Waits briefly until this process's packets come straight to its sockets. The caller holds no
  // lock.
  void await_steering();

  void attend(os::Instant now);
  void run(const DeferredWork::Item& item);
  // Handles an IPC message from the holder of `block`, which may be this process.
  void hear(uint32_t block, const transport::IpcMessage& ipc, Bytes body);

 private:
  struct Entry {
    std::weak_ptr<UdpSocket> socket;
    os::Fd name;            // Lets a later process find us while we are stopped.
    bool searched = false;  // We have looked up the others' names.
    // The blocks that the search found. They are kept apart from Steering's sharers, whose number
    // slows discoveries, since a stopped process runs none.
    std::set<uint32_t> found;
  };

  void close(UdpSocket* socket);
  void steer(UdpSocket& socket, os::Instant now);
  bool search(const os::Address& address, std::set<uint32_t>& found);
  void look_for_others(UdpSocket& socket);
  void forward(uint32_t block, const transport::IpcMessage& ipc, Bytes body);
  void hear_mad(const transport::IpcMessage& ipc, Bytes body);

  verbs::Driver& driver_;
  transport::IpcSender& post_;
  const uint32_t block_;
  Polling& polling_;
  os::EventLoop::Alarm& alarm_;
  std::map<os::Address, Entry> sockets_;
  std::condition_variable steered_;
};

}  // namespace hv::roce
