#include "os/event_loop.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <array>
#include <future>

#include "os/error.hpp"
#include "os/in_library.hpp"
#include "os/last_thread.hpp"
#include "os/thread.hpp"

namespace hv::os {
namespace {

constexpr uint64_t kStopId = 0;

void add(const Fd& epoll, int fd, uint64_t id, uint32_t events = EPOLLIN) {
  epoll_event event{.events = events, .data = {.u64 = id}};
  checked(epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd, &event), "epoll_ctl");
}

// Locks a mutex unless that takes long. POSIX can wait for any mutex with a timeout, though
// std::mutex does not offer that.
bool lock_soon(std::mutex& mutex) {
  constexpr Duration kLongestWait = std::chrono::microseconds(200);
  if (mutex.try_lock()) return true;
  const int64_t end =
      (std::chrono::system_clock::now().time_since_epoch() + kLongestWait) / Duration(1);
  const timespec until{end / 1'000'000'000, end % 1'000'000'000};
  return pthread_mutex_timedlock(mutex.native_handle(), &until) == 0;
}

}  // namespace

EventLoop::Watch::Watch(EventLoop& loop, int fd, Handler handler, Ready ready, Needs needs)
    : loop_(loop), fd_(fd) {
  const std::lock_guard lock(loop.handlers_mutex_);
  id_ = ++loop.last_id_;
  loop.handlers_.emplace(id_, std::make_shared<Watcher>(Watcher{std::move(handler), needs}));
  try {
    add(loop.epoll_, fd, id_, ready == Ready::kToRead ? EPOLLIN : EPOLLOUT);
  } catch (const Error&) {
    loop.handlers_.erase(id_);
    throw;
  }
}

EventLoop::Watch::~Watch() {
  const std::lock_guard lock(loop_.handlers_mutex_);
  epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_DEL, fd_, nullptr);
  loop_.handlers_.erase(id_);
}

// Removes the descriptor. With an empty mask instead, each packet would still run epoll's callback
// in its sender's system call.
void EventLoop::Watch::suspend() { epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_DEL, fd_, nullptr); }

bool EventLoop::Watch::resume() {
  epoll_event input{.events = EPOLLIN, .data = {.u64 = id_}};
  return epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_ADD, fd_, &input) == 0;
}

EventLoop::Timer::Timer(EventLoop& loop, Handler handler, Needs needs)
    : fd_(Fd::uninherited(
          checked(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC), "timerfd_create"))),
      watch_(
          loop, fd_.get(),
          [this, expired = std::move(handler)] {
            uint64_t expirations = 0;
            if (read(fd_.get(), &expirations, sizeof expirations) > 0) expired();
          },
          Ready::kToRead, needs) {}

void EventLoop::Timer::set(Instant when) {
  // Zero would stop the timer, which is what kNever means.
  const int64_t time = when == kNever ? 0 : std::max<int64_t>(when.time_since_epoch().count(), 1);
  const itimerspec setting{.it_value = {time / 1'000'000'000, time % 1'000'000'000}};
  timerfd_settime(fd_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

EventLoop::Alarm::Alarm(EventLoop& loop, Handler handler)
    : timer_(loop, [this, rung = std::move(handler)] {
        {
          const std::lock_guard held(lock_);
          due_ = kNever;
        }
        rung();
      }) {}

void EventLoop::Alarm::ring_by(Instant when) {
  const std::lock_guard held(lock_);
  if (when < due_) timer_.set(due_ = when);
}

EventLoop::EventLoop(std::mutex& control, RobustMutex& alive)
    : control_(control),
      epoll_(Fd::uninherited(checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1"))),
      stop_(Fd::uninherited(checked(eventfd(0, EFD_CLOEXEC), "eventfd"))) {
  add(epoll_, stop_.get(), kStopId);
  std::promise<pid_t> started;
  std::future<pid_t> id = started.get_future();
  const NoSignals inherited_by_the_thread;
  thread_ = std::thread([this, &alive, report = std::move(started)]() mutable {
    const InLibrary in_library;
    const OwnThread own;
    pthread_setname_np(pthread_self(), "hostverbs");
    const std::unique_lock held(alive, std::try_to_lock);
    report.set_value(gettid());
    run();
  });
  thread_id_ = id.get();
}

void EventLoop::stop() {
  if (!thread_.joinable()) return;
  // If the program has closed the eventfd, the thread cannot be told to stop.
  if (stop_.lost()) return abandon();
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void EventLoop::run() {
  // The program may close all descriptors before this thread first runs, and the number could by
  // now be an epoll of the program's.
  if (epoll_.lost()) return;
  std::array<epoll_event, 32> events{};
  for (;;) {
    if (work_ && !work_()) work_ = nullptr;
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), work_ ? 0 : -1);
    // SIGSTOP and SIGCONT end the wait with EINTR, and the descriptor may be the program's by then.
    if (abandoned_ || (count < 0 && (errno != EINTR || epoll_.lost()))) return;
    bool control_is_kept = false;
    for (int i = 0; i < count; ++i) {
      if (events[i].data.u64 == kStopId) return;
      dispatch(events[i].data.u64, control_is_kept);
    }
  }
}

std::shared_ptr<EventLoop::Watcher> EventLoop::find(uint64_t id) {
  const std::lock_guard lock(handlers_mutex_);
  const auto found = handlers_.find(id);
  return found == handlers_.end() ? nullptr : found->second;
}

// Runs one handler. If another thread keeps `control` the handler is skipped: its descriptor stays
// readable, so epoll reports it again.
void EventLoop::dispatch(uint64_t id, bool& control_is_kept) {
  try {
    std::unique_lock<std::mutex> control;
    std::shared_ptr<Watcher> watcher = find(id);
    if (watcher && watcher->needs == Needs::kControl) {
      watcher.reset();
      if ((control_is_kept = control_is_kept || !lock_soon(control_))) return;
      control = std::unique_lock(control_, std::adopt_lock);
      watcher = find(id);  // The last holder of `control` may have destroyed its Watch.
    }
    if (watcher) watcher->handler();
  } catch (const std::exception&) {
    // Out of memory or descriptors. What is still readable gets another try, but not in a spin.
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace hv::os
