// librdmacm: channels, the life of an id, and fetching events.
#include <fcntl.h>

#include "abi/cm.hpp"

namespace hv::abi {
namespace {

using cm::Event;
using cm::EventChannel;
using cm::Id;

// librdmacm's state in this process, guarded by `mutex`. It has no destructor, since other threads
// may still use it at exit.
struct CmProcess {
  std::mutex mutex;
  cm::Manager* manager = nullptr;  // Not null while librdmacm has the devices open.
  unsigned born = 0;
  size_t holds = 0;
  // Programs commonly destroy a channel just before their event thread waits on it again. The last
  // few channels stay allocated, so that such a thread blocks, as it would have if it had called a
  // moment earlier.
  std::array<EventChannel*, 16> destroyed{};
  size_t destroyed_count = 0;
} cm_process;

[[gnu::constructor]] void forget_cm_at_fork() {
  pthread_atfork(nullptr, nullptr, [] { std::construct_at(&cm_process); });
}

using OpenDevices = std::vector<cm::Manager::OpenDevice>;

void close_devices(const OpenDevices& devices) {
  for (const auto& [context, pd] : devices) {
    if (pd) ibv_dealloc_pd(pd);
    ibv_close_device(context);
  }
}

// Opens every device, since a request may arrive at any of them. The caller holds cm_process.mutex.
void open_devices() {
  OpenDevices opened;
  opened.reserve(kMaxDevices);
  const auto give_up = [&] {
    const int error = errno;
    close_devices(opened);
    refuse(error, {Reason::kSystemCall, "opening the device"});
  };
  int count = 0;
  const std::unique_ptr<ibv_device*[]> list(ibv_get_device_list(&count));
  if (!list) give_up();
  for (ibv_device* device : std::span(list.get(), count)) {
    ibv_context* context = ibv_open_device(device);
    if (!context) give_up();
    opened.push_back({context, ibv_alloc_pd(context)});
    if (!opened.back().pd) give_up();
  }
  verbs::Driver& driver = verbs::Context::of(opened.front().context).driver;
  const std::lock_guard control(driver.control);
  cm_process.manager = static_cast<cm::Manager*>(driver.connection_manager);
  cm_process.manager->open_devices = std::move(opened);
  cm_process.born = verbs::Context::generation;
  cm_process.holds = 0;
}

// Closes the devices with the last id, unless the program has seen a context. rdma_get_devices(3)
// promises that contexts stay open, and programs keep an id's `verbs` after destroying the id.
void release_manager(cm::Manager* manager) {
  const std::lock_guard lock(cm_process.mutex);
  if (manager != cm_process.manager || --cm_process.holds > 0 || manager->contexts_given) return;
  cm_process.manager = nullptr;
  close_devices(std::exchange(manager->open_devices, {}));
}

std::shared_ptr<cm::Manager> hold_manager() {
  abandon_device_if_lost();
  std::unique_lock lock(cm_process.mutex);
  if (!cm_process.manager || cm_process.born != verbs::Context::generation) open_devices();
  cm::Manager* manager = cm_process.manager;
  ++cm_process.holds;
  lock.unlock();
  return {manager, release_manager};
}

std::unique_ptr<EventChannel> make_channel() {
  abandon_device_if_lost();
  return std::make_unique<EventChannel>(verbs::Context::generation);
}

// Hands a CONNECT_REQUEST's new id to the program. If there is no descriptor or memory for it, this
// rejects the request and returns false.
bool claim_request(Event& event) {
  auto& listener = *static_cast<Id*>(event.listen_id);
  auto& child = *static_cast<Id*>(event.id);
  const int result = with_id(
      &listener,
      [&](Id&) {
        if (listener.own_channel) child.own_channel = std::make_unique<EventChannel>(listener.born);
        listener.hand_over(child, child.own_channel
                                      ? *child.own_channel
                                      : *static_cast<EventChannel*>(listener.channel));
      },
      "rdma_get_request");
  if (result != 0) locked(listener, [&] { listener.discard(child); });
  return result == 0;
}

// Does the work that librdmacm does when an event is fetched, such as readying the QP. False if the
// program must not see the event.
bool act_on(Event& event) {
  auto& id = *static_cast<Id*>(event.id);
  switch (event.event) {
    case RDMA_CM_EVENT_CONNECT_REQUEST:
      return claim_request(event);
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
      if (!id.qp) return true;
      if (const int error = connect_qp(id, nullptr)) {
        fail_qp(id);
        with_id(
            &id,
            [](Id& failed) {
              failed.failed_to_connect = true;
              failed.reject(nullptr, 0, cm::kConsumerReject);
            },
            "rdma_reject");
        event.event = RDMA_CM_EVENT_CONNECT_ERROR;
        event.status = -error;
        return true;
      }
      // If the peer has given up meanwhile, the next event says so.
      with_id(
          &id, [](Id& ready) { ready.establish(); }, "rdma_establish");
      event.event = RDMA_CM_EVENT_ESTABLISHED;
      return true;
    case RDMA_CM_EVENT_REJECTED:
      fail_qp(id);
      [[fallthrough]];
    case RDMA_CM_EVENT_DISCONNECTED:
      return !locked(id, [&] { return id.failed_to_connect; });
    case RDMA_CM_EVENT_MULTICAST_JOIN: {
      const ibv_gid& gid = event.param.ud.ah_attr.grh.dgid;
      const auto [joined, receives] = locked(id, [&] {
        const Id::Group* group = id.group(std::bit_cast<os::Address>(gid));
        return std::pair(group != nullptr, group && !group->send_only);
      });
      if (id.qp && receives) event.status = -ibv_attach_mcast(id.qp, &gid, 0);
      if (event.status != 0) event.event = RDMA_CM_EVENT_MULTICAST_ERROR;
      return joined;
    }
    default:
      return true;
  }
}

}  // namespace

HV_EXPORT ibv_context** hv_rdma_get_devices(int* count) {
  if (count) *count = 0;
  return pointer([&] {
    const std::shared_ptr<cm::Manager> manager = hold_manager();
    const std::lock_guard control(manager->driver.control);
    const OpenDevices& devices = manager->open_devices;
    auto** list = new ibv_context*[devices.size() + 1]();
    std::ranges::transform(devices, list, &cm::Manager::OpenDevice::context);
    manager->contexts_given = true;
    if (count) *count = static_cast<int>(devices.size());
    return list;
  });
}

HV_EXPORT void hv_rdma_free_devices(ibv_context** list) { delete[] list; }

HV_EXPORT rdma_event_channel* hv_rdma_create_event_channel() {
  return pointer([]() -> rdma_event_channel* { return make_channel().release(); });
}

HV_EXPORT void hv_rdma_destroy_event_channel(rdma_event_channel* handle) {
  status([&] {
    EventChannel& channel = usable(handle);
    const std::lock_guard lock(cm_process.mutex);
    channel.was_blocking = !(fcntl(channel.fd, F_GETFL) & O_NONBLOCK);
    channel.queue.reset();
    delete std::exchange(
        cm_process.destroyed[cm_process.destroyed_count++ % cm_process.destroyed.size()], &channel);
  });
}

int create_id(rdma_event_channel* channel, rdma_cm_id** made, void* context, int space, int type) {
  return zero_or_minus_one(
      [&] {
        if (!made) refuse(EINVAL, {Reason::kBadValue, "a null id"});
        if (space == RDMA_PS_TCP) {
          type = IBV_QPT_RC;
        } else if (space == RDMA_PS_UDP || space == RDMA_PS_IPOIB) {
          type = IBV_QPT_UD;
        } else if (space != RDMA_PS_IB || type < IBV_QPT_RC || type > IBV_QPT_UD) {
          refuse(EINVAL, {Reason::kBadValue, "ps", static_cast<uint32_t>(space), RDMA_PS_TCP});
        }
        std::unique_ptr<EventChannel> own = channel ? nullptr : make_channel();
        std::shared_ptr<cm::Manager> manager = hold_manager();
        auto* id = new Id(*manager, own ? *own : usable(channel), context,
                          static_cast<rdma_port_space>(space), static_cast<ibv_qp_type>(type));
        id->own_channel = std::move(own);
        id->hold = std::move(manager);
        *made = id;
      },
      "rdma_create_id");
}

HV_EXPORT int hv_rdma_create_id(rdma_event_channel* channel, rdma_cm_id** made, void* context,
                                int space) {
  return create_id(channel, made, context, space, IBV_QPT_RC);
}

HV_EXPORT int hv_rdma_destroy_id(rdma_cm_id* handle) {
  return zero_or_minus_one([&] {
    Id& id = usable(handle);
    acknowledge_last(id);
    const std::shared_ptr<cm::ChannelHook> hook = locked(id, [&] { return id.close(); });
    verbs::await_acknowledged(*hook->queue, hook->source, "CM");
    const std::shared_ptr<cm::Manager> released_last = std::move(id.hold);
    const std::lock_guard control(id.manager.driver.control);
    delete &id;
  });
}

HV_EXPORT int hv_rdma_migrate_id(rdma_cm_id* handle, rdma_event_channel* channel) {
  return zero_or_minus_one([&] {
    Id& id = usable(handle);
    if (id.own_channel && !channel)
      refuse(EINVAL, {Reason::kBadValue, "a null channel for an id that has none"});
    if (channel == id.channel) return;
    std::unique_ptr<EventChannel> own = channel ? nullptr : make_channel();
    EventChannel& next = own ? *own : usable(channel);
    if (id.own_channel) acknowledge_last(id);
    const std::shared_ptr<cm::ChannelHook> old = locked(id, [&] {
      id.own_channel.swap(own);
      return id.migrate(next);
    });
    verbs::await_acknowledged(*old->queue, old->source, "CM");
  });
}

// This call is a cancellation point, so no function around its wait may be noexcept.
HV_EXPORT int hv_rdma_get_cm_event(rdma_event_channel* handle, rdma_cm_event** fetched) {
  std::shared_ptr<cm::EventQueue> queue;
  std::unique_ptr<Event> event;
  bool waits = false;
  const int error = status([&] {
    if (!fetched) refuse(EINVAL, {Reason::kBadValue, "a null event"});
    const std::lock_guard lock(cm_process.mutex);
    queue = usable(handle).queue;
    waits = usable(handle).was_blocking;
    event = std::make_unique<Event>();
  });
  if (error != 0) return -1;
  if (!queue) return waits ? pause() : (errno = EBADF, -1);
  while (std::optional<Event> popped = queue->pop()) {
    const os::NoCancel no_cancel;
    *event = std::move(*popped);
    if (act_on(*event)) {
      if (event->param.conn.private_data_len > 0) {
        event->param.conn.private_data = event->private_data.data();
      }
      if (verbs::CallObserver* observer = verbs::call_observer; observer && event->status != 0) {
        observer->connection_failed(*event);
      }
      check::fetched(*event, static_cast<const Id*>(event->id)->qp_number);
      *fetched = event.release();
      return 0;
    }
    queue->acknowledge(event->hook->source, 1);
  }
  return -1;
}

HV_EXPORT int hv_rdma_ack_cm_event(rdma_cm_event* handle) {
  return zero_or_minus_one([&] {
    if (!handle) refuse(EINVAL, {Reason::kBadValue, "a null event"});
    if (static_cast<Event*>(handle)->hook->born != verbs::Context::generation) return;
    const std::unique_ptr<Event> event(static_cast<Event*>(handle));
    event->hook->queue->acknowledge(event->hook->source, 1);
  });
}

void acknowledge_last(Id& id) {
  if (id.event) hv_rdma_ack_cm_event(std::exchange(id.event, nullptr));
}

int complete(rdma_cm_id* handle) {
  auto& id = *static_cast<Id*>(handle);
  acknowledge_last(id);
  if (hv_rdma_get_cm_event(id.channel, &id.event) != 0) return -1;
  if (id.event->status == 0) return 0;
  // A positive status is a REJ's reason or a SIDR REP's status, and not an errno.
  errno = id.event->status > 0 ? ECONNREFUSED : -id.event->status;
  return -1;
}

HV_EXPORT int hv_rdma_write_cm_event(rdma_cm_id* handle, int type, int event_status,
                                     uint64_t argument) {
  constexpr int kUserEvent = 18;  // Since rdma-core 60.
  return with_id(handle, [&](Id& id) {
    if (type != kUserEvent) {
      refuse(EINVAL, {Reason::kBadValue, "event", static_cast<uint32_t>(type), kUserEvent});
    }
    Event event{{.event = std::bit_cast<rdma_cm_event_type>(type), .status = event_status}};
    // `param.arg` is at this offset.
    event.param.conn.private_data = reinterpret_cast<void*>(argument);
    id.post(event);
  });
}

}  // namespace hv::abi
