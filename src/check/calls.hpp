// What the library's entry points tell the checker, chaos and faults.
#pragma once

#include <functional>

#include "device/device.hpp"

namespace hv::check {

// At the start of a verb. Refuses it if a fault says so.
void begin(const device::Call& call);

// Gives a device that is being opened the observers that the options ask for.
device::Device& with_observers(device::Device& device);

void after_fork_in_child();

// These make libc's call through `sync`, and note what that has made durable.
int sync_pages(os::Range range, const std::function<int()>& sync);
int sync_file(int fd, const std::function<int()>& sync);

}  // namespace hv::check
