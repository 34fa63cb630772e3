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
            if (waiting_.empty()) done();
          },
          EventLoop::Ready::kToWrite) {}

void TxQueue::push(std::span<const std::byte> message, int passed) {
  if (waiting_.size() < kLongest && !by_content_.contains(message)) {
    std::list<Message> added{{{message.begin(), message.end()}, passed}};
    by_content_.emplace(added.front().bytes, added.begin());
    waiting_.splice(waiting_.end(), added);
  }
  // A socket counts as writable only when it is three quarters empty, which a busy one never is.
  flush();
}

void TxQueue::withdraw(std::span<const std::byte> message) {
  if (const auto found = by_content_.extract(message)) waiting_.erase(found.mapped());
}

void TxQueue::flush() {
  while (!waiting_.empty()) {
    const auto& [bytes, passed] = waiting_.front();
    if (!send_message(socket_, bytes, passed) && errno == EAGAIN) return;
    withdraw(bytes);
  }
}

}  // namespace hv::os
