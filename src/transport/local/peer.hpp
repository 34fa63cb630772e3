// Another process on this host, or this one, at the far end of a socket.
//
// Each side sends a Hello with its segment, and says Ready once it has mapped the other's. A side
// sends requests only after it hears Ready, since from then on its visits are heeded. If either
// may not touch the other's memory, they stay apart, and exchange only letters.
#pragma once

#include <optional>

#include "device/device.hpp"
#include "transport/letter.hpp"

namespace hv::transport {

class Peer {
 public:
  enum class State { kGreeting, kMapped, kReady, kApart };

  // The peer's side of things, known from its Hello.
  struct Side {
    Side(device::Device& device, os::Fd segment_fd, uint32_t its_block, pid_t its_thread,
         queue::Token ours);

    const uint32_t block;
    const pid_t thread;
    const queue::Token token;  // Our name in its queues.
    const os::Fd fd;
    const os::Mapping mapping;  // Empty if the peer is this process.
    const os::SegmentView segment;
    device::Shared& shared;
  };

  // `token` is the peer's name in our queues.
  Peer(device::Device& device, os::Fd socket, queue::Token token);

  [[nodiscard]] int fd() const { return socket_.get(); }
  [[nodiscard]] pid_t pid() const { return pid_; }
  [[nodiscard]] os::Instant since() const { return since_; }
  // Pairs with the stores in hear(), which follow the making of side().
  [[nodiscard]] State state() const { return state_.load(std::memory_order_seq_cst); }
  // What a request gets before it is ready: after a while, the same as if it did not answer.
  [[nodiscard]] device::Outcome await_greeting() const;
  [[nodiscard]] queue::Token token() const { return side_->token; }
  [[nodiscard]] Side& side() { return *side_; }
  [[nodiscard]] bool mapped() const {
    return state() == State::kMapped || state() == State::kReady;
  }
  // It is of our user.
  [[nodiscard]] bool trusted() const { return trusted_; }
  // What its Hello claims.
  [[nodiscard]] uint32_t block() const { return block_; }

  // For a peer that is mapped. It makes no system call.
  [[nodiscard]] bool alive() const { return !closed_ && side_->shared.locks.alive.held(); }
  [[nodiscard]] bool closed() const { return closed_; }
  // Stronger than not alive: none of its threads will touch our memory again.
  [[nodiscard]] bool gone() const;

  // Never waits. If the socket is full, the peer looks at everything instead.
  void notify(device::Notice notice);
  bool post(const Letter& letter, std::span<const std::byte> body);

  // For the background thread: handles what has arrived. False at the end.
  using Reader =
      std::function<void(uint32_t block, bool trusted, const Letter&, std::span<const std::byte>)>;
  bool hear(std::span<std::byte> buffer, const Reader& reader);
  void close();

 private:
  bool hear_hello();

  device::Device& device_;
  os::Fd socket_;
  pid_t pid_;
  bool trusted_;
  bool heard_ready_ = false;
  uint32_t block_ = 0;
  const os::Instant since_ = os::Clock::now();
  std::atomic<State> state_{State::kGreeting};
  os::Relaxed<bool> closed_;
  std::unique_ptr<Side> side_;
};

}  // namespace hv::transport
