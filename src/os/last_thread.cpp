#include "os/last_thread.hpp"

#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <mutex>
#include <thread>

#include "os/process.hpp"
#include "os/thread.hpp"

namespace hv::os {
namespace {

// Has no destructor: at exit the library's threads are still there.
constinit struct {
  std::mutex mutex;
  unsigned count = 0;  // Without the watcher.
  bool main_has_left = false;
  bool watched = false;
} own_threads;

// Linux tells nobody of a thread's end, so this polls the count of threads. It has a thread of its
// own, since the program's exit handlers may stop the background thread.
void* watch(void*) {
  for (;;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    std::unique_lock lock(own_threads.mutex);
    if (own_threads.count == 0) return own_threads.watched = false, nullptr;
    if (count_living_threads() != own_threads.count + 1) continue;
    lock.unlock();
    std::exit(0);
  }
}

// The caller has the mutex.
void watch_if_needed() {
  if (own_threads.watched || !own_threads.main_has_left || own_threads.count == 0) return;
  const NoSignals inherited_by_the_thread;
  pthread_t watcher{};
  own_threads.watched = pthread_create(&watcher, nullptr, watch, nullptr) == 0;
  if (own_threads.watched) pthread_detach(watcher);
}

// A key's destructor runs at pthread_exit, and not at exit.
[[gnu::constructor]] void hear_of_main_threads_end() {
  static pthread_key_t key;
  const auto leave = [](void*) {
    if (gettid() != getpid()) return;
    const std::lock_guard lock(own_threads.mutex);
    own_threads.main_has_left = true;
    watch_if_needed();
  };
  if (pthread_key_create(&key, leave) != 0) return;
  pthread_setspecific(key, &own_threads);
  pthread_atfork(nullptr, nullptr, [] {
    std::construct_at(&own_threads);
    pthread_setspecific(key, &own_threads);
  });
}

}  // namespace

OwnThread::OwnThread() {
  const std::lock_guard lock(own_threads.mutex);
  ++own_threads.count;
  watch_if_needed();
}

OwnThread::~OwnThread() {
  const std::lock_guard lock(own_threads.mutex);
  --own_threads.count;
}

}  // namespace hv::os
