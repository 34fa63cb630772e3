// An eventfd that the program is given to wait on. Its O_NONBLOCK is the program's to set.
#pragma once

#include <atomic>
#include <mutex>

#include "os/fd.hpp"

namespace hv::os {

// Thread-safe. `entering_` keeps readers out during try_read(), and comes after all other locks.
class EventFd {
 public:
  explicit EventFd(int flags = 0);

  [[nodiscard]] int get() const { return fd_.get(); }
  void add(uint64_t amount) const { add_to_eventfd(fd_, amount); }

  // Waits as read() does: it is a cancellation point, and heeds O_NONBLOCK. 0, with errno set, on
  // failure.
  uint64_t read();
  // Never waits. 0 if the count is 0, or if a thread that is blocked in read() will take it.
  uint64_t try_read();

 private:
  Fd fd_;
  std::mutex entering_;
  std::atomic<unsigned> readers_;  // The threads in read().
};

}  // namespace hv::os
