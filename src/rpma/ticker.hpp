// A descriptor that stands in for a completion channel's, and is also readable at intervals while a
// flush request waits. So every way to sleep on a CQ comes back to see whether the target lives.
#pragma once

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "rpma/waiting.hpp"

namespace hostverbs::internal {

class Ticker {
 public:
  static constexpr Timeout kInterval{100};
  enum class Woken { kNot, kByEvent, kByTick };

  explicit Ticker(int channel) : channel_(channel) {
    for (const int watched : {channel, timer_.fd}) {
      epoll_event readable{.events = EPOLLIN};
      check(epoll_ctl(both_.fd, EPOLL_CTL_ADD, watched, &readable), "epoll_ctl");
    }
  }

  [[nodiscard]] int fd() const { return both_.fd; }

  void run(bool running) const {
    const timespec period{0, running ? std::chrono::nanoseconds(kInterval).count() : 0};
    const itimerspec setting{period, period};
    timerfd_settime(timer_.fd, 0, &setting, nullptr);
  }

  // Takes a tick, and leaves an event. If it `may_sleep` it does as a read would: it heeds
  // O_NONBLOCK on fd().
  [[nodiscard]] Woken wait(bool may_sleep) const {
    std::array<pollfd, 2> fds{{{channel_, POLLIN}, {timer_.fd, POLLIN}}};
    const bool sleeps = may_sleep && !(fcntl(fd(), F_GETFL) & O_NONBLOCK);
    Deadline(sleeps ? kForever : kNoWait).sleep(fds);
    uint64_t ticks = 0;
    const bool ticked = fds[1].revents != 0 && read(timer_.fd, &ticks, sizeof ticks) > 0;
    return fds[0].revents != 0 ? Woken::kByEvent : ticked ? Woken::kByTick : Woken::kNot;
  }

 private:
  struct Fd {
    Fd(int made, const char* call) : fd(made) {
      if (fd < 0) fail_call(call, errno);
    }
    Fd(const Fd&) = delete;
    Fd& operator=(const Fd&) = delete;
    ~Fd() { close(fd); }

    const int fd;
  };

  int channel_;
  Fd timer_{timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "timerfd_create"};
  Fd both_{epoll_create1(EPOLL_CLOEXEC), "epoll_create1"};
};

}  // namespace hostverbs::internal
