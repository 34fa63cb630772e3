// The CM's port numbers, which are unrelated to TCP's and UDP's. A process holds a port by binding
// an abstract Unix socket, so the port is free as soon as the process dies. Connection requests
// reach the process through that socket.
#pragma once

#include <map>

#include "os/tx_queue.hpp"
#include "verbs/device.hpp"
#include "verbs/management.hpp"

namespace hv::cm {

class Id;

// An address and port in one port space. An unspecified address is a wildcard of its family.
struct Service {
  uint16_t space = 0;
  uint16_t port = 0;
  os::Address address;
  bool both_families = false;  // The IPv6 wildcard, without RDMA_OPTION_ID_AFONLY.
};

// The ports that this process holds, and the delivery of requests to the holders of other ports.
// The control mutex guards it.
class Ports {
 public:
  // A bound port. Ids with RDMA_OPTION_ID_REUSEADDR share one Binding.
  struct Binding {
    Service service;
    Id* listener = nullptr;
    // Programs tell their clients a port between binding and listening, and a client here can
    // connect within that gap. A request that arrives before this time is dropped instead of
    // rejected, so the client retransmits it.
    os::Instant listener_expected_by;
    os::Fd socket;
    std::optional<os::EventLoop::Watch> watch;
  };

  // The source port of an active id. Nothing can listen on it, so it needs no socket of its own.
  class Source;

  using Arrival = std::function<void(Id* listener, const verbs::MadPeer&, const verbs::Mad&)>;
  Ports(os::EventLoop& loop, const verbs::Devices& devices, Arrival arrival);

  // Binds a port. Port 0 asks for any free port.
  std::shared_ptr<Binding> claim(Service wanted, bool reusable);
  // Lets other ids share a binding, when its id sets RDMA_OPTION_ID_REUSEADDR after binding.
  void allow_reuse(const std::shared_ptr<Binding>& claim);
  // True if another id of this process has the same binding, or a binding that overlaps it.
  [[nodiscard]] bool is_shared(const std::shared_ptr<Binding>& claim) const;
  std::unique_ptr<Source> claim_source(uint16_t space);

  // Sends a request to the process that holds its port, or queues the request if that socket is
  // full. False if no process holds the port.
  bool deliver(const Service& service, const verbs::MadPeer& sender, const verbs::Mad& mad);
  // Removes a request that deliver() has queued and not yet sent.
  void withdraw(const verbs::MadPeer& sender, const verbs::Mad& mad);

 private:
  // Source ports are claimed in runs, so that many connections take few descriptors.
  struct Run {
    uint16_t space;
    uint16_t first;
    os::Fd socket;
    uint32_t taken = 0;  // One bit for each port.
  };

  // The other bindings of the port that have an address in common with the service.
  [[nodiscard]] std::vector<Service> overlapping(Service service) const;
  std::shared_ptr<Binding> try_claim(const Service& wanted, bool reusable);
  // This process's binding with that socket name, if other ids may share the port.
  [[nodiscard]] std::shared_ptr<Binding> find_reusable(const std::string& name) const;
  bool send(const std::string& name, std::span<const std::byte> message);
  void hear(const Binding& claim);

  os::EventLoop& loop_;
  const verbs::Devices& devices_;
  Arrival arrival_;
  os::Fd sender_;
  std::map<std::string, os::TxQueue> queued_;  // For the ports whose sockets are full.
  std::map<std::string, std::weak_ptr<Binding>> reusable_;
  std::vector<std::weak_ptr<Run>> runs_;
  uint32_t turn_ = 0;
};

class Ports::Source {
 public:
  Source(std::shared_ptr<Run> run, unsigned index) : run_(std::move(run)), index_(index) {
    run_->taken |= 1U << index;
  }
  ~Source() { run_->taken &= ~(1U << index_); }
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;

  [[nodiscard]] uint16_t port() const { return static_cast<uint16_t>(run_->first + index_); }

 private:
  std::shared_ptr<Run> run_;
  unsigned index_;
};

}  // namespace hv::cm
