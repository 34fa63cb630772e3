// The devices of a process. Each stands for one adapter with one port.
#pragma once

#include <deque>
#include <list>

#include "os/interface_watch.hpp"
#include "verbs/port.hpp"

namespace hv::verbs {

class Context;

// Why a port is down. It is active while no cause holds.
enum class DownCause : uint8_t {
  kLinkCommand = 1,  // `hostverbs link ADDRESS down`.
  kInterface = 2,    // Its interface is down, or has lost the address.
  kFault = 4,        // --fault.
};

// One adapter: its identity, its port, and the contexts that get its events. The control mutex
// guards it, except where a member says otherwise.
class Device {
 public:
  Device(const DeviceInfo& described, std::span<const DeviceInfo> all, const Profile& profile,
         const HostNetwork& host);

  // What shm::QpRecord::device holds for the device's QPs.
  [[nodiscard]] uint64_t digest() const { return info.named ? info.address.digest() : 0; }

  // Any thread may ask. Relaxed: the port's state orders nothing else.
  [[nodiscard]] bool is_down() const { return causes_.load(std::memory_order_relaxed) != 0; }
  [[nodiscard]] bool is_down_for(DownCause cause) const {
    return (causes_.load(std::memory_order_relaxed) & static_cast<uint8_t>(cause)) != 0;
  }
  // Adds or removes a cause, and raises IBV_EVENT_PORT_ERR or IBV_EVENT_PORT_ACTIVE if the port's
  // state then differs from what the contexts last heard.
  void set_down(DownCause cause, bool down);
  // Takes the port down at once, under any lock. A later set_down() raises the event.
  void set_down_silently(DownCause cause) {
    causes_.fetch_or(static_cast<uint8_t>(cause), std::memory_order_relaxed);
  }
  // Gives every context an event of the port or the device.
  void announce(ibv_event_type event);

  // As it was when the device was opened, so any thread may read it. `port` has the present GIDs.
  const DeviceInfo& info;
  Port port;
  std::list<Context*> contexts;

 private:
  std::atomic<uint8_t> causes_;  // DownCause bits.
  bool announced_down_;
};

// All of a process's devices. It keeps their ports in step with the host's interfaces. The set
// never changes, so any thread may search it.
class Devices {
 public:
  Devices(const Settings& settings, const Profile& profile, os::EventLoop& loop,
          std::mutex& control);

  auto begin() { return devices_.begin(); }
  auto end() { return devices_.end(); }
  [[nodiscard]] size_t size() const { return devices_.size(); }

  // The device that takes what is sent to one of the host's addresses, or null. Without --device,
  // hostverbs0 takes all of it.
  [[nodiscard]] Device* at(const os::Address& ours);
  // True if that device's port is down.
  [[nodiscard]] bool is_down_at(const os::Address& ours) {
    const Device* device = at(ours);
    return device && device->is_down();
  }
  // The device that has a GID for this address now, or null.
  [[nodiscard]] Device* with_gid(const os::Address& ours);
  // The IP addresses of all GIDs.
  [[nodiscard]] std::vector<os::Address> addresses() const;
  // The address from which to reach a destination, if there is a route. with_gid() finds its
  // device.
  [[nodiscard]] std::optional<os::Address> source_for(const os::Address& destination);

  HostNetwork host;
  std::function<void()> on_interface_change;  // Set and called under the control mutex.

 private:
  void follow_interfaces();

  const Settings settings_;
  const Profile& profile_;
  std::vector<DeviceInfo> described_;
  std::deque<Device> devices_;
  std::optional<os::EventLoop::Timer> retry_;  // Runs follow_interfaces() again after a failure.
  std::optional<os::InterfaceWatch> watch_;
};

}  // namespace hv::verbs
