// The thread that makes persistent flushes. An msync can take seconds, so it runs under no lock,
// and not on the thread that serves packets, timers and the CM. The first flush starts the thread.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <thread>

#include "os/mapping.hpp"
#include "shm/segment_header.hpp"

namespace hv::verbs {

// Thread-safe: `mutex_` guards it.
class FlushWorker {
 public:
  // `answered` is called after each flush, to wake the requesters.
  explicit FlushWorker(std::function<void()> answered) : answered_(std::move(answered)) {}
  ~FlushWorker();

  // Takes on the flush that a requester has asked for in a QP's record, unless it has that one
  // already. The MR may go meanwhile: msync changes no memory, and the responder checks the key
  // again before it gives the answer.
  void serve(shm::SegmentHeader& shared, shm::QpRecord& record);

 private:
  struct Job {
    // Gets the answer. A record outlives its QP, and its counts of flushes are never reset.
    shm::QpRecord* record;
    uint32_t asked;
    std::optional<os::Range> bytes;  // None if the flush is not allowed.
  };

  void add(const Job& job);
  void run();
  void sync_oldest(std::unique_lock<std::mutex>& held);

  const std::function<void()> answered_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Job> jobs_;  // The first may be under way.
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace hv::verbs
