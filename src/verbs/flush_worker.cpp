#include "verbs/flush_worker.hpp"

#include <sys/mman.h>

#include "os/in_library.hpp"
#include "os/last_thread.hpp"
#include "os/thread.hpp"
#include "transport/rules/flush.hpp"

namespace hv::verbs {
namespace {

// Returns once the bytes are on their file's storage, with 0 or an errno.
int make_durable(os::Range bytes) {
  if (bytes.empty()) return 0;
  const os::Range pages{os::page_floor(bytes.begin), bytes.end};
  return msync(pages.data(), pages.size(), MS_SYNC) == 0 ? 0 : errno;
}

}  // namespace

FlushWorker::~FlushWorker() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard held(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void FlushWorker::serve(shm::SegmentHeader& shared, shm::QpRecord& record) {
  // Acquire: the flush's fields. Pairs with the release in Responder::ask_for_flush().
  const uint32_t asked = record.flushes_asked.load(std::memory_order_acquire);
  if (asked == record.flushes_made.load(std::memory_order_relaxed)) return;
  const transport::Flush flush{record.flush_key, record.flush_address, record.flush_length,
                               newer::kFlushPersistent, record.flush_level};
  os::Range bytes;
  const bool allowed = !flush.resolve(shared, record.pd, bytes).fault;
  add({&record, asked, allowed ? std::optional(bytes) : std::nullopt});
}

void FlushWorker::add(const Job& job) {
  std::unique_lock held(mutex_);
  // Relaxed: only sync_oldest() writes it, under the mutex.
  if (job.record->flushes_made.load(std::memory_order_relaxed) == job.asked) return;
  for (const Job& known : jobs_) {
    if (known.record == job.record && known.asked == job.asked) return;
  }
  // A QP has one flush at a time, so one that still waits here has been given up.
  jobs_.remove_if(
      [&](const Job& old) { return old.record == job.record && &old != &jobs_.front(); });
  jobs_.push_back(job);
  if (thread_.joinable()) return changed_.notify_one();
  try {
    const os::NoSignals inherited_by_the_thread;
    thread_ = std::thread([this] { run(); });
  } catch (const std::system_error&) {
    sync_oldest(held);  // The process has reached its limit of threads.
  }
}

void FlushWorker::run() {
  const os::InLibrary in_library;
  const os::OwnThread own;
  pthread_setname_np(pthread_self(), "hostverbs-flush");
  for (std::unique_lock held(mutex_);; sync_oldest(held)) {
    changed_.wait(held, [&] { return stopping_ || !jobs_.empty(); });
    if (stopping_) return;
  }
}

void FlushWorker::sync_oldest(std::unique_lock<std::mutex>& held) {
  const Job job = jobs_.front();
  held.unlock();
  const int error = job.bytes ? make_durable(*job.bytes) : EFAULT;
  held.lock();
  jobs_.pop_front();
  job.record->flush_error = error;
  // Release: the error. Pairs with the acquire in Responder::ask_for_flush().
  job.record->flushes_made.store(job.asked, std::memory_order_release);
  answered_();
}

}  // namespace hv::verbs
