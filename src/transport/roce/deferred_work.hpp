// Work that a receiving thread hands to the background thread, because it needs the control mutex:
// MADs, packets for other processes, and answers to their steering probes.
#pragma once

#include <vector>

#include "os/event_loop.hpp"
#include "transport/ipc.hpp"
#include "transport/roce/packet.hpp"

namespace hv::roce {

// A bounded queue of such work. Thread-safe: `lock_` guards the items, and is the last lock in the
// order.
class DeferredWork {
 public:
  static constexpr size_t kMaxItems = 4096;

  struct Item {
    uint32_t block;  // The process that the item is for, which may be this one.
    transport::IpcMessage ipc;
    std::vector<std::byte> body;
  };

  // The alarm's handler calls take().
  explicit DeferredWork(os::EventLoop::Alarm& alarm) : alarm_(alarm) {}

  // False if there is no room, and the item is lost.
  bool add(uint32_t block, const transport::IpcMessage& ipc, Bytes body) try {
    const std::lock_guard held(lock_);
    if (items_.size() == kMaxItems) return false;
    items_.push_back({block, ipc, {body.begin(), body.end()}});
    alarm_.ring_by(os::Instant());
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }

  std::vector<Item> take() {
    const std::lock_guard held(lock_);
    return std::exchange(items_, {});
  }

 private:
  os::EventLoop::Alarm& alarm_;
  os::SpinLock lock_;
  std::vector<Item> items_;
};

}  // namespace hv::roce
