// A process's connection manager.
#pragma once

#include <set>

#include "cm/connection.hpp"
#include "cm/past_requests.hpp"
#include "cm/ports.hpp"
#include "cm/transit.hpp"
#include "verbs/driver.hpp"

namespace hv::cm {

// Owns every Connection of the process: it dispatches MADs to them, runs their timers, and sends
// their messages by the right link. The control mutex guards it.
class Manager final : public verbs::Management {
 public:
  // Identifies an incoming request: the peer's block of QP numbers, its address if it is on the
  // wire, and its communication id.
  using RequestSource = std::tuple<uint32_t, std::array<uint8_t, 16>, uint32_t>;

  // What a communication id identifies: a Connection, with the route to its peer. It outlives its
  // id, to finish the exchange with the peer and the time-wait.
  struct Communication final : Connection::Output {
    Communication(Manager& owner, uint32_t number, const verbs::MadPeer& other);
    void send(const Message& message) override;
    void report(rdma_cm_event_type event, int status, const Message* cause) override;
    // This end, as the process that holds the listener's port sees it.
    [[nodiscard]] verbs::MadPeer sender() const;

    Manager& manager;
    verbs::MadPeer peer;
    Connection connection;
    verbs::PortHold port;
    Service service;
    // The REQ while it is unanswered, so that a queued copy can be withdrawn.
    std::optional<Mad> request;
    Id* id = nullptr;
    os::Instant scheduled = os::kNever;
    std::optional<RequestSource> listed_as;
    bool silent = false;  // The process is exiting, so no event should wake its threads.
    bool undeliverable = false;
    bool delivered = false;
  };

  explicit Manager(verbs::Driver& attached);

  Communication& open(Id& id, const verbs::MadPeer& peer);

  // Runs one step of a Connection, and then updates its timer. It may destroy a communication that
  // has no id.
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

  // Ends the connections on the wire at exit, since no kernel will do so. Hold no lock.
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
  // Accepted REQs, with their transaction ids.
  PastRequests<std::pair<RequestSource, uint64_t>> past_;
  // REQs whose REJ has arrived before them.
  PastRequests<std::pair<RequestSource, uint64_t>> abandoned_;
  std::set<std::pair<os::Instant, Communication*>> schedule_;
  os::Instant timer_due_ = os::kNever;
  os::EventLoop::Timer timer_;
  verbs::PortHold borrowed_port_;  // Keeps the UDP port open briefly after a REJ.
  os::EventLoop::Timer returning_;
  Transit transit_{driver};
  uint32_t serial_;
};

}  // namespace hv::cm
