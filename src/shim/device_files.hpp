// The files in /dev and /sys that a kernel would have for the device, and that programs look at.
#pragma once

#include <net/if.h>

#include <array>
#include <optional>

namespace hv::shim {

// One line, without its end. The longest is an interface's name.
using Line = std::array<char, IF_NAMESIZE>;

struct DeviceFile {
  enum class Kind {
    kNode,       // The character device.
    kAttribute,  // A read-only file that holds `line`.
    kFolder,     // Its one entry is named `line`.
  };

  Kind kind;
  const char* stand_in;  // A file of the same type and permissions, which every Linux has.
  Line line;
};

// Nothing for any other path. For those it is safe in a signal handler. It keeps errno.
std::optional<DeviceFile> device_file(const char* path) noexcept;

}  // namespace hv::shim
