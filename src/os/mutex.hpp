// Helpers for std::mutex.
#pragma once

#include <unistd.h>

#include <cassert>
#include <mutex>

namespace hv::os {

// For assertions. It reads the owner that glibc records in every mutex that it locks.
inline bool is_held(std::mutex& mutex) { return mutex.native_handle()->__data.__owner == gettid(); }

// Gives up a mutex while it lives, as a thread must before it waits for another process.
class Unlocked {
 public:
  explicit Unlocked(std::mutex& mutex) : mutex_(mutex) {
    assert(is_held(mutex));
    mutex.unlock();
  }
  explicit Unlocked(std::unique_lock<std::mutex>& held) : Unlocked(*held.mutex()) {}
  ~Unlocked() { mutex_.lock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  std::mutex& mutex_;
};

}  // namespace hv::os
