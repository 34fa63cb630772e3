#include "cm/id.hpp"

#include <bit>
#include <cstring>

#include "os/random.hpp"

namespace hv::cm {
namespace {

constexpr size_t kMaxBacklog = 1024;
// Linux's PacketLifeTime. A QP's timeout is twice this: 0.54 s.
constexpr uint8_t kPacketLifetime = 16;
constexpr uint8_t kHopLimit = 64;

os::Address address_in(const sockaddr* address) {
  if (!address) refuse(EINVAL, {Reason::kBadValue, "a null addr"});
  const std::optional<os::Address> found = os::Address::from(address);
  if (found) return *found;
  refuse(address->sa_family == AF_IB ? EAFNOSUPPORT : EINVAL,
         {Reason::kBadValue, "sa_family", address->sa_family, AF_INET});
}

// The link-local address of the interface `scope`, or of any interface if `scope` is 0. A QP knows
// its interface only by its address, so an address that several interfaces have means the first of
// them.
std::optional<os::Address> link_local_source(const verbs::Devices& devices, unsigned scope) {
  for (const os::Address& address : devices.addresses()) {
    if (address.is_link_local() &&
        (scope == 0 || devices.host.interface_of(address).interface == scope))
      return address;
  }
  return std::nullopt;
}

// As in Linux's cma_check_linklocal(), a local link-local address needs its interface's
// sin6_scope_id.
void check_scope(const verbs::HostNetwork& host, const sockaddr* address) {
  const os::Address ours = address_in(address);
  if (!ours.is_link_local()) return;
  const unsigned scope = os::scope_of(address);
  const unsigned interface = host.interface_of(ours).interface;
  if (scope == 0 || scope != interface)
    refuse(scope == 0 ? EINVAL : EADDRNOTAVAIL,
           {Reason::kBadValue, "sin6_scope_id", scope, interface});
}

template <class Value>
Value option_value(const void* value, size_t size) {
  if (!value || size != sizeof(Value)) {
    refuse(EINVAL, {Reason::kBadValue, "optlen", size, sizeof(Value)});
  }
  Value copy;
  std::memcpy(&copy, value, size);
  return copy;
}

}  // namespace

Id::Id(Manager& owner, EventChannel& events, void* user_context, rdma_port_space space,
       ibv_qp_type type)
    : rdma_cm_id{.channel = &events, .context = user_context, .ps = space, .qp_type = type},
      manager(owner),
      born(events.born),
      hook_(std::make_shared<ChannelHook>(ChannelHook{events.queue, events.born})) {}

Id::Id(Id& listener)
    : rdma_cm_id{.ps = listener.ps, .qp_type = listener.qp_type},
      manager(listener.manager),
      born(listener.born),
      asked_through_(listener.claim_),
      tos_(listener.tos_),
      ack_timeout_(listener.ack_timeout_),
      listener_(&listener) {}

Id::~Id() {
  if (!comm_) return;
  comm_->id = nullptr;
  try {
    manager.advance(*comm_, [](Connection& connection, os::Instant now) {
      connection.abandon(now);
      return true;
    });
  } catch (const std::bad_alloc&) {
    // The REJ or DREQ has been sent once. Without memory for its timer it is not retransmitted.
  }
}

void Id::require_stage(Stage stage) const {
  if (stage_ == stage) return;
  constexpr std::array kPhrases{
      "an id that is not bound or resolved", "an id that is bound", "an id that listens",
      "an id whose address is resolved, but not its route", "an id whose route is resolved"};
  refuse(EINVAL, {Reason::kWrongState, kPhrases.at(static_cast<size_t>(stage_))});
}

void Id::require_device() const {
  if (!verbs) refuse(EINVAL, {Reason::kWrongState, "an id that has no device yet"});
}

void Id::set_option(int level, int name, const void* value, size_t size) {
  if (level != RDMA_OPTION_ID) refuse(ENOSYS, {Reason::kUnsupported, "level", uint32_t(level)});
  if (name == RDMA_OPTION_ID_TOS) {
    tos_ = option_value<uint8_t>(value, size);
  } else if (name == RDMA_OPTION_ID_REUSEADDR) {
    const bool reuse = option_value<int>(value, size) != 0;
    if (!reuse || stage_ == Stage::kListening) require_stage(Stage::kIdle);
    reuse_address_ = reuse;
    if (claim_) manager.ports.allow_reuse(claim_);
  } else if (name == RDMA_OPTION_ID_AFONLY) {
    const bool only = option_value<int>(value, size) != 0;
    if (stage_ != Stage::kBound) require_stage(Stage::kIdle);
    one_family_ = only;
  } else if (name == RDMA_OPTION_ID_ACK_TIMEOUT) {
    const auto timeout = option_value<uint8_t>(value, size);
    if (datagram()) refuse(EINVAL, {Reason::kBadValue, "qp_type", qp_type, IBV_QPT_RC});
    require_at_most("the ACK timeout", timeout, 31);
    ack_timeout_ = timeout;
  } else {
    refuse(ENOSYS, {Reason::kUnsupported, "optname", static_cast<uint32_t>(name)});
  }
}

void Id::attach(verbs::Device& device, const os::Address& ours) {
  const Manager::OpenDevice& opened = manager.open_devices.at(device.info.index);
  device_ = &device;
  verbs = opened.context;
  manager.contexts_given = true;
  port_num = kPort;
  if (!pd) pd = opened.pd;
  const verbs::Port& port = device.port;
  gid_index_ = port.gid_index(ours).value_or(port.gid_index(device.info.address).value_or(0));
  route.addr.addr.ibaddr.sgid = std::bit_cast<ibv_gid>(ours);
  route.addr.addr.ibaddr.pkey = kDefaultPkey;
}

void Id::bind(const sockaddr* address) {
  const os::Address wanted = address_in(address);
  require_stage(Stage::kIdle);
  verbs::Devices& devices = manager.driver.devices;
  check_scope(devices.host, address);
  verbs::Device* device = devices.with_gid(wanted);
  // As in Linux, loopback can be bound though no device has it. libfabric does so to find devices.
  if (!device && !wanted.is_unspecified() && !wanted.is_loopback()) {
    refuse(devices.host.has(wanted) ? ENODEV : EADDRNOTAVAIL,
           {Reason::kNoRoute, "an address that is not among the port's GIDs"});
  }
  const bool both = wanted == os::Address() && !one_family_;
  claim_ = manager.ports.claim({static_cast<uint16_t>(ps), os::port_of(address), wanted, both},
                               reuse_address_);
  route.addr.src_storage = os::with_port(address, claim_->service.port);
  if (device) attach(*device, wanted);
  stage_ = Stage::kBound;
}

void Id::listen(int backlog) {
  if (stage_ == Stage::kIdle) {
    const sockaddr_storage any = os::Address::from_v4(0).with_port(0);
    bind(reinterpret_cast<const sockaddr*>(&any));
  }
  require_stage(Stage::kBound);
  if (manager.ports.is_shared(claim_))
    refuse(EADDRINUSE, {Reason::kInUse, "port", claim_->service.port});
  wire_ports_ =
      manager.driver.router().hold_ports(claim_->service.address, claim_->service.both_families);
  claim_->listener = this;
  claim_->listener_expected_by = {};
  backlog_ = backlog > 0 ? std::min<size_t>(backlog, kMaxBacklog) : kMaxBacklog;
  stage_ = Stage::kListening;
}

void Id::resolve_address(const sockaddr* source, const sockaddr* destination) {
  os::Address theirs = address_in(destination);
  verbs::Devices& devices = manager.driver.devices;
  if (stage_ != Stage::kIdle) {
    require_stage(Stage::kBound);
    source = &route.addr.src_addr;
  }
  if (source && source->sa_family == AF_UNSPEC) source = nullptr;
  os::Address ours = source ? address_in(source) : theirs.wildcard();
  if (source && source->sa_family != destination->sa_family) {
    refuse(EINVAL, {Reason::kBadValue, "sa_family", destination->sa_family, source->sa_family});
  }
  if (source) check_scope(devices.host, source);
  // An id with no source port need not be bound. An address that no device has goes through bind()
  // too, which refuses it.
  if (stage_ == Stage::kIdle && source &&
      (os::port_of(source) != 0 || (!ours.is_unspecified() && !devices.with_gid(ours)))) {
    bind(source);
  }

  route.addr.dst_storage = os::with_port(destination, os::port_of(destination));
  unsigned scope = os::scope_of(destination);
  if (scope == 0 && source) scope = os::scope_of(source);
  if (theirs.is_unspecified()) {
    theirs = ours.is_unspecified() ? theirs.loopback_of_family() : ours;
    // A named device does not answer at the loopback address.
    if (!devices.at(theirs)) theirs = devices.source_for(theirs).value_or(theirs);
    route.addr.dst_storage = devices.host.interface_of(theirs).name_of(
        theirs, os::port_of(destination), destination->sa_family);
  }
  const std::optional<os::Address> routed =
      theirs.is_link_local() ? link_local_source(devices, scope) : devices.source_for(theirs);
  if (!routed) return post({{.event = RDMA_CM_EVENT_ADDR_ERROR, .status = -EHOSTUNREACH}});
  if (ours.is_unspecified()) ours = *routed;
  verbs::Device* device = devices.at(ours);
  if (!device) return post({{.event = RDMA_CM_EVENT_ADDR_ERROR, .status = -ENODEV}});

  if (!claim_) source_ = manager.ports.claim_source(static_cast<uint16_t>(ps));
  route.addr.src_storage = devices.host.interface_of(ours).name_of(
      ours, claim_ ? claim_->service.port : source_->port(), destination->sa_family);
  attach(*device, ours);
  route.addr.addr.ibaddr.dgid = std::bit_cast<ibv_gid>(theirs);
  stage_ = Stage::kAddressResolved;
  post({{.event = RDMA_CM_EVENT_ADDR_RESOLVED}});
}

void Id::set_path(ibv_mtu mtu, uint32_t flow_label) {
  constexpr uint8_t kExactly = 2;
  path_ = {.dgid = route.addr.addr.ibaddr.dgid,
           .sgid = route.addr.addr.ibaddr.sgid,
           .flow_label = htobe32(flow_label),
           .hop_limit = kHopLimit,
           .traffic_class = tos_,
           .reversible = 1,
           .numb_path = 1,
           .pkey = kDefaultPkey,
           .mtu_selector = kExactly,
           .mtu = static_cast<uint8_t>(mtu),
           .rate_selector = kExactly,
           .rate = IBV_RATE_100_GBPS,
           .packet_life_time_selector = kExactly,
           .packet_life_time = kPacketLifetime};
  route.path_rec = &path_;
  route.num_paths = 1;
  stage_ = Stage::kRouteResolved;
}

void Id::resolve_route() {
  require_stage(Stage::kAddressResolved);
  set_path(
      manager.driver.devices.host.mtu_at(std::bit_cast<os::Address>(route.addr.addr.ibaddr.sgid)),
      os::random_bits() % (1 << 20));
  post({{.event = RDMA_CM_EVENT_ROUTE_RESOLVED}});
}

ibv_ah_attr Id::path_to(const os::Address& destination) const {
  return {.grh = {.dgid = std::bit_cast<ibv_gid>(destination),
                  .flow_label = be32toh(path_.flow_label),
                  .sgid_index = gid_index_,
                  .hop_limit = kHopLimit,
                  .traffic_class = tos_},
          .is_global = 1,
          .port_num = kPort};
}

const Id::Group* Id::group(const os::Address& address) const {
  const auto found = std::ranges::find(groups_, address, &Group::address);
  return found == groups_.end() ? nullptr : &*found;
}

void Id::join(const sockaddr* address, bool send_only, void* user_context) {
  const os::Address wanted = address_in(address);
  if (!verbs || !datagram())
    refuse(EINVAL, {Reason::kWrongState, "an id that is unbound, or not for UD"});
  if (!wanted.is_multicast())
    refuse(EINVAL, {Reason::kBadValue, "an address that is not multicast"});
  if (group(wanted)) refuse(EADDRINUSE, {Reason::kInUse, "multicast group"});
  groups_.push_back({wanted, send_only});
  Event joined{{.event = RDMA_CM_EVENT_MULTICAST_JOIN}};
  joined.param.ud = {user_context, 0, path_to(wanted), kMulticastQpn, RDMA_UDP_QKEY};
  post(joined);
}

Id::Group Id::leave(const sockaddr* address) {
  const Group* found = group(address_in(address));
  if (!found) refuse(EADDRNOTAVAIL, {Reason::kBadValue, "a group that was not joined"});
  const Group left = *found;
  groups_.erase(groups_.begin() + (found - groups_.data()));
  return left;
}

void Id::post(Event made) {
  if (!made.id) made.id = this;
  if (listener_) return held_.push_back(made);
  made.hook = hook_;
  hook_->queue->push(hook_->source, made);
}

std::shared_ptr<ChannelHook> Id::migrate(EventChannel& events) {
  std::shared_ptr<ChannelHook> old =
      std::exchange(hook_, std::make_shared<ChannelHook>(ChannelHook{events.queue, events.born}));
  channel = &events;
  for (const Event& queued : old->queue->withdraw(old->source)) post(queued);
  return old;
}

std::shared_ptr<ChannelHook> Id::close() {
  if (claim_ && claim_->listener == this) claim_->listener = nullptr;
  hook_->queue->close(hook_->source);
  return hook_;
}

void Id::hand_over(Id& child, EventChannel& events) {
  child.hook_ = std::make_shared<ChannelHook>(ChannelHook{events.queue, events.born});
  child.channel = &events;
  child.context = context;
  child.listener_ = nullptr;
  std::ignore = unclaimed_.extract(&child).mapped().release();
  for (const Event& waiting : std::exchange(child.held_, {})) child.post(waiting);
}

}  // namespace hv::cm
