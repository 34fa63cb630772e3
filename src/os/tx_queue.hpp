// Messages that wait, in order, for room in a connected Unix socket. The background thread sends
// them. Use and destroy it under the event loop's `control` mutex.
#pragma once

#include <algorithm>
#include <list>
#include <map>
#include <span>
#include <vector>

#include "os/event_loop.hpp"

namespace hv::os {

class TxQueue {
 public:
  // `emptied` is called when all messages have been sent, and must destroy the queue.
  TxQueue(EventLoop& loop, Fd socket, std::function<void()> emptied);

  // Loses the message if an equal one waits, as it does for a retransmission, or if too many wait.
  // `passed` is a descriptor to go with it, which outlives the queue.
  void push(std::span<const std::byte> message, int passed = -1);
  // Takes back an equal message, if one waits.
  void withdraw(std::span<const std::byte> message);

 private:
  // Bounds what a peer that never reads can make us hold.
  static constexpr size_t kLongest = 4096;

  using Bytes = std::span<const std::byte>;
  struct Message {
    std::vector<std::byte> bytes;
    int passed;
  };
  struct Before {
    bool operator()(Bytes one, Bytes other) const {
      return std::ranges::lexicographical_compare(one, other);
    }
  };

  void flush();

  std::list<Message> waiting_;
  std::map<Bytes, std::list<Message>::iterator, Before> by_content_;
  Fd socket_;
  EventLoop::Watch watch_;
};

}  // namespace hv::os
