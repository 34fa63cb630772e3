#include "shim/device_files.hpp"

#include <net/if.h>

#include <cerrno>
#include <charconv>
#include <string_view>

#include "base/devices.hpp"
#include "check/options.hpp"
#include "os/thread.hpp"

namespace hv::shim {
namespace {

using Kind = DeviceFile::Kind;

constexpr std::string_view kNodePath = "/dev/infiniband/uverbs0";
constexpr std::string_view kSysfsPath = "/sys/class/infiniband/hostverbs0/";

constexpr const char* kAnyAttribute = "/proc/version";
// It has an entry for each interface of our network namespace, which /sys may not show.
constexpr const char* kInterfaces = "/proc/sys/net/ipv4/conf";

bool consume(std::string_view& text, std::string_view prefix) {
  const bool found = text.starts_with(prefix);
  if (found) text.remove_prefix(prefix.size());
  return found;
}

// The name of a GID's interface. The device need not be open, as it is not in `ls`.
std::optional<Line> interface_of_gid(std::string_view number) {
  size_t index = 0;
  const auto [end, error] = std::from_chars(number.begin(), number.end(), index);
  if (error != std::errc() || end != number.end()) return std::nullopt;
  const Settings settings = Settings::from_environment();
  const GidTable gids = describe_devices(settings, check::Options(settings).profile).front().gids;
  Line name{};
  if (index >= gids.size() || !gids[index] ||
      !if_indextoname(gids[index]->interface, name.data())) {
    return std::nullopt;
  }
  return name;
}

std::optional<DeviceFile> sysfs_file(std::string_view path) {
  if (path == "device/net" || path == "device/net/") {
    if (const auto name = interface_of_gid("0")) return {{Kind::kFolder, kInterfaces, *name}};
  } else if (consume(path, "ports/1/gid_attrs/ndevs/")) {
    if (const auto name = interface_of_gid(path)) return {{Kind::kAttribute, kAnyAttribute, *name}};
  } else if (consume(path, "ports/1/gid_attrs/types/")) {
    const bool infiniband = check::Options(Settings::from_environment()).profile.infiniband;
    if (interface_of_gid(path))
      return {{Kind::kAttribute, kAnyAttribute, infiniband ? Line{"IB/RoCE v1"} : Line{"RoCE v2"}}};
  }
  return std::nullopt;
}

}  // namespace

std::optional<DeviceFile> device_file(const char* path) noexcept {
  std::string_view rest = path;
  if (rest == kNodePath) return {{Kind::kNode, "/dev/null"}};
  if (!consume(rest, kSysfsPath)) return std::nullopt;

  const os::NoCancel no_cancel;
  const int error = errno;
  std::optional<DeviceFile> found;
  try {
    found = sysfs_file(rest);
  } catch (const std::exception&) {
    // A device that cannot be opened has no files. The attempt to open it says why.
  }
  errno = error;
  return found;
}

}  // namespace hv::shim
