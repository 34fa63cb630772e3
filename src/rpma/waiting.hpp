// Waiting for descriptors.
#pragma once

#include <poll.h>

#include <algorithm>
#include <climits>

#include "rpma/owned.hpp"

namespace hostverbs::internal {

// What is left of one call's Timeout. It lives on the caller's stack.
class Deadline {
 public:
  explicit Deadline(Timeout timeout) : timeout_(timeout) {}

  // Whether the caller should give up, having tried at least once.
  [[nodiscard]] bool passed() const { return left() == kNoWait; }

  // Sleeps until a descriptor is readable, and no longer than `limit`. The caller looks at
  // `revents`, since a signal also ends the sleep. With kOneEvent the caller's read of the first
  // descriptor does the waiting, unless there is a second.
  void sleep(std::span<pollfd> fds, Timeout limit = kForever) const {
    if (timeout_ == kOneEvent && fds.size() == 1) {
      fds[0].revents = POLLIN;
      return;
    }
    const Timeout time = std::min({timeout_ == kOneEvent ? kForever : left(), limit, kLongest});
    for (pollfd& entry : fds) entry.revents = 0;
    if (poll(fds.data(), fds.size(), static_cast<int>(time.count())) < 0 && errno != EINTR) {
      fail_call("poll", errno);
    }
  }

  [[nodiscard]] bool readable(int fd) const {
    pollfd entry{.fd = fd, .events = POLLIN};
    sleep({&entry, 1});
    return entry.revents != 0;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr Timeout kLongest{INT_MAX};

  [[nodiscard]] Timeout left() const {
    if (timeout_ <= kNoWait) return kNoWait;
    return std::max(kNoWait, timeout_ - std::chrono::floor<Timeout>(Clock::now() - start_));
  }

  Timeout timeout_;
  Clock::time_point start_ = Clock::now();
};

// Whether a read of a descriptor that has just failed merely found nothing.
inline bool nothing_to_read() { return errno == EAGAIN || errno == EINTR || errno == ENODATA; }

}  // namespace hostverbs::internal
