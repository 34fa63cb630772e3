#include "os/interface_watch.hpp"

#include <linux/rtnetlink.h>
#include <sys/socket.h>

#include <cerrno>

namespace hv::os {

InterfaceWatch::InterfaceWatch(EventLoop& loop, EventLoop::Handler changed)
    : socket_(Fd::uninherited(
          socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_ROUTE))) {
  const sockaddr_nl groups{.nl_family = AF_NETLINK,
                           .nl_groups = RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR};
  if (bind(socket_.get(), reinterpret_cast<const sockaddr*>(&groups), sizeof groups) != 0) return;
  watch_.emplace(loop, socket_.get(), [this, changed = std::move(changed)] {
    constexpr int kBatch = 256;  // The loop calls again if more are queued.
    for (int i = 0; i < kBatch; ++i) {
      if (recv(socket_.get(), nullptr, 0, 0) < 0 && errno != ENOBUFS) break;
    }
    changed();
  });
}

}  // namespace hv::os
