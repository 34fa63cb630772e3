// Messages that wait, in order, for room in a connected Unix socket. The background thread sends
// them. Use and destroy it under the event loop's `control` mutex.
#pragma once

#include <deque>
#include <map>
#include <span>
#include <vector>

#include "os/event_loop.hpp"

namespace hv::os {

class TxQueue {
 public:
  // `emptied` is called when all have gone, and must destroy the queue.
  TxQueue(EventLoop& loop, Fd socket, std::function<void()> emptied);

  // Loses the message if an equal one waits, as it does for a retransmission, or if too many wait.
  // `passed` is a descriptor to go with it, which outlives the queue.
  void push(std::span<const std::byte> message, int passed = -1);

 private:
  // Bounds what a peer that never reads can make us hold.
  static constexpr size_t kLongest = 4096;

  using Messages = std::map<std::vector<std::byte>, int>;

  void flush();

  Messages waiting_;
  std::deque<Messages::iterator> order_;
  Fd socket_;
  EventLoop::Watch watch_;
};

}  // namespace hv::os
