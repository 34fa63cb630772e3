#include "os/event_fd.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/uio.h>
#include <unistd.h>

#include <memory>

#include "os/error.hpp"
#include "os/thread.hpp"

namespace hv::os {

EventFd::EventFd(int flags)
    : fd_(Fd::guarded(checked(eventfd(0, flags | EFD_CLOEXEC), "eventfd"))) {}

// Not instrumented, since a thread's cancellation in read() would leave this frame poisoned for
// ASan.
[[gnu::no_sanitize_address]] uint64_t EventFd::read() {
  entering_.lock();
  readers_.fetch_add(1, std::memory_order_relaxed);  // Relaxed: the mutex orders it.
  entering_.unlock();
  // Release: this thread's read is over. Pairs with the load in try_read().
  const auto leave = [](EventFd* self) { self->readers_.fetch_sub(1, std::memory_order_release); };
  const std::unique_ptr<EventFd, decltype(leave)> inside(this);
  uint64_t count = 0;
  return ::read(get(), &count, sizeof count) > 0 ? count : 0;
}

uint64_t EventFd::try_read() {
  const NoCancel no_cancel;
  uint64_t count = 0;
  const iovec into{&count, sizeof count};
  if (preadv2(get(), &into, 1, -1, RWF_NOWAIT) > 0 || errno == EAGAIN) return count;
  // Before Linux 5.8 an eventfd refuses that flag. A plain read does not wait either, if there is
  // something to read and no other thread can take it first.
  const std::lock_guard no_new_reader(entering_);
  pollfd waiting{get(), POLLIN, 0};
  // Acquire: the poll comes after the last reader's read. Pairs with the release in read().
  const bool ours = readers_.load(std::memory_order_acquire) == 0 && poll(&waiting, 1, 0) > 0;
  return ours && ::read(get(), &count, sizeof count) > 0 ? count : 0;
}

}  // namespace hv::os
