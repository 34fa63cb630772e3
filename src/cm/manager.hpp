// A process's connection manager. It gives each Connection its messages and its time, and carries
// what that sends. The caller holds the control mutex.
#pragma once

#include <set>

#include "cm/connection.hpp"
#include "cm/past_requests.hpp"
#include "cm/ports.hpp"
#include "cm/transit.hpp"
#include "verbs/driver.hpp"

namespace hv::cm {

class Manager final : public verbs::Management {
 public:
  // Names a passive call by its peer: the block, or else the address; and the peer's id.
  using RequestSource = std::tuple<uint32_t, std::array<uint8_t, 16>, uint32_t>;

  // A connection with its route. It outlives its id, to finish with the peer.
  struct Communication final : Connection::Output {
    Communication(Manager& owner, uint32_t number, const verbs::MadPeer& other);
    void send(const Message& message) override;
    void report(rdma_cm_event_type event, int status, const Message* cause) override;
    // We, as the holder of the port sees us.
    [[nodiscard]] verbs::MadPeer sender() const;

    Manager& manager;
    verbs::MadPeer peer;
    Connection connection;
    verbs::PortHold port;
    Service service;
    std::optional<Mad> request;  // While it is unanswered: a copy may be waiting for room.
    Id* id = nullptr;
    os::Instant scheduled = os::kNever;
    std::optional<RequestSource> listed_as;
    bool silent = false;  // The process is exiting, so its threads are best left waiting.
    bool undeliverable = false;
    bool delivered = false;
  };

  explicit Manager(verbs::Driver& attached);

  Communication& open(Id& id, const verbs::MadPeer& peer);

  // Every use of a connection goes through here, which may destroy a call that has no id.
  template <class Step>
  bool advance(Communication& comm, Step step) {
    const bool allowed = step(comm.connection, os::Clock::now());
    settle(comm);
    return allowed;
  }

  void receive(const verbs::MadPeer& sender, const Mad& mad) override;
  void bounce(const verbs::MadPeer& receiver, const Mad& mad) override;
  void lose(uint32_t block) override;
  [[nodiscard]] bool awaits_rtu(uint32_t id) const override;

  // At exit, with no lock: no kernel will tell other hosts that our connections have ended.
  void say_goodbye();

  verbs::Driver& driver;
  // librdmacm's own context of a device, and the default PD of the ids on it.
  struct OpenDevice {
    ibv_context* context;
    ibv_pd* pd;
  };
  std::vector<OpenDevice> open_devices;  // By DeviceInfo::index. Empty while there is no id.
  bool contexts_given = false;           // The program may have seen one of those contexts.
  Ports ports;

 private:
  static RequestSource source_of(const verbs::MadPeer& peer, uint32_t id);

  Communication& add(const verbs::MadPeer& peer);
  Communication* find(const verbs::MadPeer& sender, const Message& message);
  void hand(Communication& comm, const Message& message);
  void note_stray(const verbs::MadPeer& sender, const Message& message);
  void arrive(Id* listener, const verbs::MadPeer& sender, const Mad& mad);
  void answer(const verbs::MadPeer& sender, const std::optional<Message>& message);
  void settle(Communication& comm);
  void end_comms_with(uint32_t block);
  void expire();

  std::map<uint32_t, std::unique_ptr<Communication>> comms_;
  std::map<RequestSource, Communication*> by_source_;
  PastRequests<std::pair<RequestSource, uint64_t>> past_;  // With the transaction id.
  PastRequests<std::pair<RequestSource, uint64_t>>
      abandoned_;  // Likewise: their REJs have come first.
  std::set<std::pair<os::Instant, Communication*>> schedule_;
  os::Instant timer_due_ = os::kNever;
  os::EventLoop::Timer timer_;
  verbs::PortHold borrowed_port_;  // For a refusal.
  os::EventLoop::Timer returning_;
  Transit transit_{driver};
  uint32_t serial_;
};

}  // namespace hv::cm
