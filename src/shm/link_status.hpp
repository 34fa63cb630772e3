// What a process's segment says of its links: to `hostverbs link`, and to requesters.
#pragma once

#include <bit>

#include "base/limits.hpp"
#include "os/address.hpp"
#include "os/atomic.hpp"

namespace hv::shm {

// Only the segment's owner writes it, under its control mutex.
struct LinkStatus {
  struct DeviceEntry {
    [[nodiscard]] os::Address load_address() const {
      return std::bit_cast<os::Address>(std::array<uint64_t, 2>{address[0], address[1]});
    }

    os::Relaxed<uint64_t> digest;  // As in QpRecord::device.
    std::array<os::Relaxed<uint64_t>, 2> address;
    os::Relaxed<uint8_t> interface_down;
  };

  // The device of a QP whose QpRecord::device is `digest`.
  [[nodiscard]] const DeviceEntry& device(uint64_t digest) const {
    for (const DeviceEntry& entry : devices) {
      if (entry.digest == digest) return entry;
    }
    return devices.front();
  }

  // The command writes a byte to this pipe, which it opens through /proc, to have the background
  // thread read the fabric::Page again. No socket could do that across network namespaces.
  os::Relaxed<int32_t> pipe_fd;
  os::Relaxed<uint64_t> pipe_inode;
  // The inode of the process's fabric::Page, or 0 until the pipe is ready. Seq_cst, as is the
  // page's version: the command sees this, or else the process's first look sees the command's
  // change.
  std::atomic<uint64_t> page;
  // The version of that page whose port events have been raised. Release pairs with the command's
  // acquire, so that the events are there when the command returns.
  std::atomic<uint32_t> followed;

  // The epoch advances after a change of these.
  os::Relaxed<uint8_t> any_interface_down;
  std::array<DeviceEntry, kMaxDevices> devices;
};

}  // namespace hv::shm
