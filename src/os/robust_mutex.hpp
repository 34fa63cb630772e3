#pragma once

#include <linux/futex.h>
#include <pthread.h>

#include <cerrno>

namespace hv::os {

// A lock in shared memory, which the kernel releases when the thread that holds it dies.
class alignas(64) RobustMutex {
 public:
  RobustMutex() {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&mutex_, &attributes);
    pthread_mutexattr_destroy(&attributes);
  }
  RobustMutex(const RobustMutex&) = delete;
  RobustMutex& operator=(const RobustMutex&) = delete;

  bool try_lock() {
    const int error = pthread_mutex_trylock(&mutex_);
    return error == 0 || (error == EOWNERDEAD && pthread_mutex_consistent(&mutex_) == 0);
  }
  void unlock() { pthread_mutex_unlock(&mutex_); }

  // The futex word. The kernel clears the holder's id from it when that thread exits.
  [[nodiscard]] const int& word() const { return mutex_.__data.__lock; }
  // True while a living thread holds the lock. Relaxed: the caller reads no data because of it.
  [[nodiscard]] bool held() const {
    return (__atomic_load_n(&word(), __ATOMIC_RELAXED) & FUTEX_TID_MASK) != 0;
  }

 private:
  pthread_mutex_t mutex_{};
};

}  // namespace hv::os
