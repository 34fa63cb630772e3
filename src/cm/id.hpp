// An rdma_cm_id. id.cpp handles its addresses and events, and id_connect.cpp its connection.
#pragma once

#include "cm/channel.hpp"
#include "cm/manager.hpp"

namespace hv::cm {

// Turns librdmacm's calls into the steps of a Connection, and those into events and QP attributes.
// The control mutex guards it.
class Id : public rdma_cm_id {
 public:
  // A multicast group that the id has joined.
  struct Group {
    os::Address address;
    bool send_only;
  };

  Id(Manager& owner, EventChannel& events, void* user_context, rdma_port_space space,
     ibv_qp_type type);
  // Call close() first.
  ~Id();
  Id(const Id&) = delete;
  Id& operator=(const Id&) = delete;

  void set_option(int level, int name, const void* value, size_t size);
  void bind(const sockaddr* address);
  void listen(int backlog);
  void require_listening() const { require_stage(Stage::kListening); }
  void require_device() const;
  void resolve_address(const sockaddr* source, const sockaddr* destination);
  void resolve_route();
  void join(const sockaddr* address, bool send_only, void* user_context);
  Group leave(const sockaddr* address);
  [[nodiscard]] const Group* group(const os::Address& address) const;
  [[nodiscard]] const std::vector<Group>& groups() const { return groups_; }

  // connect() and accept() need responder_resources and initiator_depth within the device's limits,
  // with no RDMA_MAX_ placeholders left.
  void connect(const rdma_conn_param& parameters);
  void check_accept(const rdma_conn_param& parameters) const;
  void accept(const rdma_conn_param& parameters);
  void reject(const void* data, size_t size, Verdict verdict);
  void establish();
  void notify(ibv_event_type arrived);
  // False if there is no connection to end, so that no event follows.
  bool disconnect();
  [[nodiscard]] uint8_t max_depth() const {
    return static_cast<uint8_t>(manager.driver.profile.max_qp_rd_atom);
  }
  // The values that replace RDMA_MAX_RESP_RES and RDMA_MAX_INIT_DEPTH.
  [[nodiscard]] rdma_conn_param offer() const;
  // rdma_init_qp_attr: fills in the attributes that take a QP to `attr.qp_state`, and returns their
  // mask.
  int qp_attributes(ibv_qp_attr& attr) const;

  // Moves the id's queued and later events to another channel. Returns the old hook, on which the
  // caller awaits acknowledgements.
  std::shared_ptr<ChannelHook> migrate(EventChannel& events);
  // Drops the id's queued and later events, before it is destroyed. Returns its hook, as migrate()
  // does.
  std::shared_ptr<ChannelHook> close();
  // Gives `child` to the program, which has fetched its CONNECT_REQUEST event.
  void hand_over(Id& child, EventChannel& events);
  void discard(Id& child) { unclaimed_.erase(&child); }
  void post(Event made);

  // Manager calls these four.
  void report(rdma_cm_event_type type, int status, const Message* cause);
  [[nodiscard]] std::optional<Verdict> objection_to(const Message& request) const;
  [[nodiscard]] bool backlog_is_full() const { return unclaimed_.size() >= backlog_; }
  Id& spawn(verbs::Device& device, Manager::Communication& comm, const Message& request);

  // The entry points in src/abi use these.
  Manager& manager;
  unsigned born = 0;
  std::shared_ptr<Manager> hold;  // Keeps the devices open. Release it with no lock held.
  std::unique_ptr<EventChannel> own_channel;  // Only a synchronous id has one.
  std::optional<ibv_qp_init_attr> qp_for_requests;
  bool failed_to_connect = false;
  // Of `qp`, for the trace. A program may destroy that QP by ibv_destroy_qp, or in another thread.
  os::Relaxed<uint32_t> qp_number;

 private:
  enum class Stage { kIdle, kBound, kListening, kAddressResolved, kRouteResolved };

  // The QP attributes that the REQ and the REP have settled, as this end sees them.
  struct Terms {
    uint32_t peer_qpn = 0;
    uint32_t send_psn = 0;
    uint32_t receive_psn = 0;
    uint8_t responder_resources = 0;
    uint8_t initiator_depth = 0;
    uint8_t retry_count = 0;
    uint8_t rnr_retry_count = 0;
    bool known = false;
  };

  // Makes the id of an incoming request, which belongs to `listener` until hand_over().
  explicit Id(Id& listener);

  void require_stage(Stage stage) const;
  [[noreturn]] void refuse_state() const;
  void attach(verbs::Device& device, const os::Address& ours);
  void set_path(ibv_mtu mtu, uint32_t flow_label);
  [[nodiscard]] ibv_ah_attr path_to(const os::Address& destination) const;
  [[nodiscard]] bool datagram() const { return qp_type == IBV_QPT_UD; }
  [[nodiscard]] uint8_t ack_timeout() const {
    return ack_timeout_.value_or(path_.packet_life_time + 1);
  }
  void agree(const Message& peer);
  template <class Step>
  void advance(Step step);

  Stage stage_ = Stage::kIdle;
  std::shared_ptr<ChannelHook> hook_;
  std::shared_ptr<Ports::Binding> claim_;
  // The listener's port, which a passive id keeps bound until it answers. The peer retransmits its
  // REQ to that port, and would take an unbound port for the death of this process.
  std::shared_ptr<Ports::Binding> asked_through_;
  std::unique_ptr<Ports::Source> source_;
  verbs::PortHold wire_ports_;
  Manager::Communication* comm_ = nullptr;
  verbs::Device* device_ = nullptr;  // Set together with `verbs`.
  uint8_t gid_index_ = 0;
  ibv_sa_path_rec path_{};
  Terms terms_;
  std::vector<Group> groups_;

  uint8_t tos_ = 0;
  std::optional<uint8_t> ack_timeout_;
  bool reuse_address_ = false;
  bool one_family_ = false;

  size_t backlog_ = 0;
  // A listener's new ids whose CONNECT_REQUEST the program has not fetched.
  std::map<Id*, std::unique_ptr<Id>> unclaimed_;
  Id* listener_ = nullptr;   // Not null until the program fetches this id.
  std::vector<Event> held_;  // This id's events until then.
};

}  // namespace hv::cm
