// The CM's ports, which have nothing to do with TCP's or UDP's. A process holds one by binding an
// abstract socket name, so it is free the moment that its owner dies. Requests reach the owner
// through that socket. The caller holds the control mutex.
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
  bool both_families = false;  // For the IPv6 wildcard.
};

class Ports {
 public:
  // A bound port. Ids that ask to reuse addresses share one.
  struct Binding {
    Service service;
    Id* listener = nullptr;
    // Programs announce a port between binding and listening, and their clients are fast here. So
    // a request that comes before this time is dropped, to be repeated, and not rejected.
    os::Instant listener_expected_by;
    os::Fd socket;
    std::optional<os::EventLoop::Watch> watch;
  };

  // A port for the active side, on which nothing can listen.
  class Source;

  using Arrival = std::function<void(Id* listener, const verbs::MadPeer&, const verbs::Mad&)>;
  Ports(os::EventLoop& loop, const verbs::Devices& devices, Arrival arrival);

  // Port 0 stands for any free one.
  std::shared_ptr<Binding> claim(Service wanted, bool reusable);
  // For an id that asks to reuse addresses after it has bound.
  void allow_reuse(const std::shared_ptr<Binding>& claim);
  // True if another id of this process has the claim too, or one that overlaps it.
  [[nodiscard]] bool is_shared(const std::shared_ptr<Binding>& claim) const;
  std::unique_ptr<Source> claim_source(uint16_t space);

  // True if a process of this host has bound a port that takes requests for the service. Any thread
  // may ask.
  static bool has_holder(const Service& service);
  // Hands a request to the holder of its port, once that has room. False if there is none.
  bool deliver(const Service& service, const verbs::MadPeer& sender, const verbs::Mad& mad);
  // Takes back a request that still waits for room.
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
  // Our claim of that name, if other ids may bind the port beside it.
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
