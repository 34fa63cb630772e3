// Notice of changes to the host's network interfaces and their addresses, from rtnetlink(7).
#pragma once

#include <optional>

#include "os/event_loop.hpp"

namespace hv::os {

// Calls a handler on the loop's thread, under the control mutex, after any such change. The handler
// reads the new state itself, so a notification that the kernel had to drop loses nothing. Where a
// sandbox forbids netlink, getifaddrs() fails too, and there is nothing to watch.
class InterfaceWatch {
 public:
  InterfaceWatch(EventLoop& loop, EventLoop::Handler changed);

 private:
  Fd socket_;
  std::optional<EventLoop::Watch> watch_;
};

}  // namespace hv::os
