#include "os/tx_queue.hpp"

#include <cerrno>

#include "os/unix_socket.hpp"

namespace hv::os {

TxQueue::TxQueue(EventLoop& loop, Fd socket, std::function<void()> emptied)
    : socket_(std::move(socket)),
      watch_(
          loop, socket_.get(),
          [this, done = std::move(emptied)] {
            flush();
            if (order_.empty()) done();
          },
          EventLoop::Ready::kToWrite) {}

void TxQueue::push(std::span<const std::byte> message, int passed) {
  if (waiting_.size() < kLongest) {
    const auto [entry, added] = waiting_.try_emplace({message.begin(), message.end()}, passed);
    if (added) order_.push_back(entry);
  }
  // A socket counts as writable only when it is three quarters empty, which a busy one never is.
  flush();
}

void TxQueue::flush() {
  for (; !order_.empty(); order_.pop_front()) {
    const auto& [message, passed] = *order_.front();
    if (!send_message(socket_, message, passed) && errno == EAGAIN) return;
    waiting_.erase(order_.front());
  }
}

}  // namespace hv::os
