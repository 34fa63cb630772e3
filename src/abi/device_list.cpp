#include "abi/device_list.hpp"

#include <cstring>

#include "abi/entry.hpp"
#include "check/options.hpp"
#include "os/complain.hpp"
#include "os/format.hpp"

namespace hv::abi {
namespace {

// Never changed or freed once listed: programs use a device after ibv_free_device_list, and compare
// the pointers of two lists.
struct ListedDevice {
  ibv_device device;
  // Vendor libraries look right behind an ibv_device for a pointer that marks it as theirs.
  std::array<void*, 16> zeros;
  __be64 guid;
  ListedDevice* next;
};

// A list with no lock, so that it is whole in a forked child. It grows past the number of devices
// only if a program changes its HOSTVERBS_ variables. The compare-and-swap in listed_for()
// publishes an entry's fields to every load of the head.
std::atomic<ListedDevice*> listed_devices;

ibv_device* listed_for(const DeviceInfo& info, bool iwarp) {
  auto made = std::make_unique<ListedDevice>();
  ibv_device& device = made->device;
  device.node_type = iwarp ? IBV_NODE_RNIC : IBV_NODE_CA;
  device.transport_type = iwarp ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
  const auto fill = [](auto& field, const std::string& text) {
    text.copy(field, sizeof field - 1);
  };
  fill(device.name, info.name);
  fill(device.dev_name, os::format("uverbs{}", info.index));
  fill(device.dev_path, os::format("/sys/class/infiniband_verbs/uverbs{}", info.index));
  fill(device.ibdev_path, "/sys/class/infiniband/" + info.name);
  made->guid = info.guid;

  made->next = listed_devices.load();
  do {
    for (ListedDevice* old = made->next; old; old = old->next) {
      if (old->guid == info.guid && old->device.node_type == device.node_type &&
          old->device.name == info.name && std::strcmp(old->device.dev_name, device.dev_name) == 0)
        return &old->device;
    }
  } while (!listed_devices.compare_exchange_weak(made->next, made.get()));
  return &made.release()->device;
}

}  // namespace

bool is_listed(const ibv_device* device) {
  for (const ListedDevice* entry = listed_devices.load(); entry; entry = entry->next) {
    if (&entry->device == device) return true;
  }
  return false;
}

HV_EXPORT ibv_device** ibv_get_device_list(int* count) {
  return pointer([&] {
    Settings settings;
    Profile profile;
    try {
      settings = Settings::from_environment(check::Options::review);
      profile = check::Options(settings).profile;
    } catch (const BadSetting& bad) {
      // The list has hostverbs0, which cannot be opened. A program that wants another name never
      // tries, so the reason is given here.
      os::complain("bad setting", bad.what());
    }
    const std::vector<DeviceInfo> devices = describe_devices(settings, profile);
    auto list = std::make_unique<ibv_device*[]>(devices.size() + 1);
    for (const DeviceInfo& info : devices) list[info.index] = listed_for(info, profile.iwarp);
    if (count) *count = static_cast<int>(devices.size());
    return list.release();
  });
}

HV_EXPORT void ibv_free_device_list(ibv_device** list) { delete[] list; }
HV_EXPORT const char* ibv_get_device_name(ibv_device* device) { return device->name; }

HV_EXPORT __be64 ibv_get_device_guid(ibv_device* device) {
  return is_listed(device) ? reinterpret_cast<const ListedDevice*>(device)->guid : 0;
}

// The kernel has no index for the device, and -1 keeps programs from asking it about another one.
HV_EXPORT int ibv_get_device_index(ibv_device*) { return -1; }

}  // namespace hv::abi
