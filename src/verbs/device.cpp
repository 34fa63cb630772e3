#include "verbs/device.hpp"

#include "verbs/context.hpp"

namespace hv::verbs {
namespace {

// 127.0.0.0/8 is always there, so devices on it have nothing to follow.
bool only_on_loopback(const Settings& settings) {
  const auto always_there = [](const os::Address& address) {
    return address.is_v4() && address.is_loopback();
  };
  if (settings.devices.empty()) return settings.address && always_there(*settings.address);
  return std::ranges::all_of(settings.devices, always_there, &NamedDevice::address);
}

unsigned common_prefix_bits(const os::Address& one, const os::Address& other) {
  const auto [ours, theirs] = std::ranges::mismatch(one.bytes, other.bytes);
  const auto bits = static_cast<unsigned>(ours - one.bytes.begin()) * 8;
  if (ours == one.bytes.end()) return bits;
  return bits + std::countl_zero(static_cast<uint8_t>(*ours ^ *theirs));
}

}  // namespace

Device::Device(const DeviceInfo& described, std::span<const DeviceInfo> all, const Profile& profile,
               const HostNetwork& host)
    : info(described),
      port(described, all, profile, host),
      causes_(info.interface_up ? 0 : static_cast<uint8_t>(DownCause::kInterface)),
      announced_down_(!info.interface_up) {}

void Device::set_down(DownCause cause, bool down) {
  if (down) {
    set_down_silently(cause);
  } else {
    // Relaxed, as in is_down().
    causes_.fetch_and(static_cast<uint8_t>(~static_cast<unsigned>(cause)),
                      std::memory_order_relaxed);
  }
  const bool now_down = is_down();
  if (std::exchange(announced_down_, now_down) == now_down) return;
  announce(now_down ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE);
}

void Device::announce(ibv_event_type event) {
  for (Context* context : contexts) {
    assert(os::is_held(context->driver.control));
    context->raise(context->port_events, {{.port_num = kPort}, event});
  }
}

Devices::Devices(const Settings& settings, const Profile& profile, os::EventLoop& loop,
                 std::mutex& control)
    : settings_(settings), profile_(profile) {
  // The watch comes before the first look, so that no change is missed. Its handler needs
  // `control`.
  const std::lock_guard held(control);
  try {
    if (!only_on_loopback(settings)) {
      retry_.emplace(loop, [this] { follow_interfaces(); });
      watch_.emplace(loop, [this] { follow_interfaces(); });
    }
    const std::vector<os::InterfaceAddress> assigned = os::assigned_addresses();
    settings.require_address(assigned);
    host.update(assigned);
    described_ = describe_devices(settings, profile, assigned);
    for (const DeviceInfo& info : described_)
      devices_.emplace_back(info, described_, profile, host);
  } catch (const std::exception&) {
    watch_.reset();  // While `control` is held.
    throw;
  }
}

void Devices::follow_interfaces() {
  bool complete = false;
  std::vector<os::InterfaceAddress> assigned = os::assigned_addresses(&complete);
  // A partial list would take working ports down.
  if (!complete) return retry_->set(os::Clock::now() + std::chrono::milliseconds(100));
  // hostverbs0 keeps its first address while that is up, wherever the default route has moved:
  // programs have told their peers the GID at index 0.
  const auto first = std::ranges::find_if(assigned, [&](const os::InterfaceAddress& entry) {
    return entry.up && entry.address == described_.front().address;
  });
  if (first != assigned.end()) std::rotate(assigned.begin(), first, first + 1);
  host.update(assigned);
  for (const DeviceInfo& info : describe_devices(settings_, profile_, assigned)) {
    Device& device = devices_[info.index];
    if (device.port.update(info)) device.announce(IBV_EVENT_GID_CHANGE);
    device.set_down(DownCause::kInterface, !info.interface_up);
  }
  if (on_interface_change) on_interface_change();
}

Device* Devices::at(const os::Address& ours) {
  for (Device& device : devices_) {
    if (!device.info.named || device.info.address == ours) return &device;
  }
  return nullptr;
}

Device* Devices::with_gid(const os::Address& ours) {
  Device* device = at(ours);
  return device && device->port.gid_index(ours) ? device : nullptr;
}

std::vector<os::Address> Devices::addresses() const {
  std::vector<os::Address> all;
  for (const Device& device : devices_)
    std::ranges::copy(device.port.addresses(), std::back_inserter(all));
  return all;
}

std::optional<os::Address> Devices::source_for(const os::Address& destination) {
  if (with_gid(destination)) return destination;
  const bool here = destination.is_multicast() || host.has(destination);
  if (!here) {
    const std::optional<os::Address> routed = os::routed_source(destination);
    if (!routed || with_gid(*routed)) return routed;
  }
  // The routing table is no help. Among named devices the nearest address is on the destination's
  // rail; hostverbs0 takes its first.
  const bool nearest = described_.front().named && !destination.is_multicast();
  std::optional<os::Address> best;
  for (const os::Address& address : addresses()) {
    if (address.is_v4() != destination.is_v4() || (!here && address.is_loopback())) continue;
    if (!best || (nearest && common_prefix_bits(address, destination) >
                                 common_prefix_bits(*best, destination))) {
      best = address;
    }
  }
  return best;
}

}  // namespace hv::verbs
