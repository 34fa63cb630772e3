// The choice between shared memory and the wire, and the UDP ports that the wire needs.
#pragma once

#include <memory>

#include "os/address.hpp"
#include "verbs/path.hpp"

namespace hv::verbs {

class Qp;

// Keeps a UDP port of RoCEv2 open. Release it under the control mutex.
using PortHold = std::shared_ptr<void>;

// The control mutex guards it, except where a method says otherwise.
class Router {
 public:
  // Any thread may ask.
  [[nodiscard]] virtual bool uses_wire(const os::Address& destination) const = 0;
  // For a QP that is entering RTR. Destroy the path under the control mutex and no other lock.
  virtual std::unique_ptr<Path> open_path(Qp& qp, const ibv_qp_attr& attr) = 0;
  virtual PortHold hold_port(const os::Address& ours) = 0;
  // Opens the port at each address where other hosts could reach a listener, unless it is taken.
  virtual PortHold hold_ports(const os::Address& listening, bool both_families) = 0;
  // Waits briefly until ports that have just been opened get their own packets. Hold no lock.
  virtual void await_ports() = 0;

 protected:
  ~Router() = default;
};

// A link on which the program's polling threads receive, so that a packet need wake nobody. The
// caller holds no lock.
class Poller {
 public:
  virtual ~Poller() = default;
  // A CQ was found empty. `awake` says that the CQ is not armed.
  virtual void poll(bool awake) = 0;
  // A CQ has been armed, so the background thread must receive again.
  virtual void expect_sleep() = 0;
};

}  // namespace hv::verbs
