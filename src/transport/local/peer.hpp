// Another process on this host, or this one, at the far end of a socket.
//
// Each side sends a Hello, with which the kernel says who it is. A side that hears its own user
// sends its segment, and says Ready once it has mapped the other's. A side sends requests only
// after it hears Ready, since from then on its hazard pointers are heeded. If either may not map
// the other's segment, they stay apart, and exchange only letters.
#pragma once

#include <optional>
#include <set>

#include "mr/imports.hpp"
#include "os/tx_queue.hpp"
#include "os/unix_socket.hpp"
#include "transport/ipc.hpp"
#include "transport/local/long_sends.hpp"
#include "transport/local/ring_client.hpp"
#include "transport/local/ring_server.hpp"
#include "verbs/driver.hpp"

namespace hv::transport {

class Peer : public std::enable_shared_from_this<Peer> {
 public:
  enum class State { kGreeting, kMapped, kReady, kUnmapped };

  struct Hello {
    uint32_t layout;
    uint32_t block;
    queue::Token token;  // For the receiver to use.
    pid_t pid;
    pid_t thread;
  };

  // The peer's side of things, known from its Hello.
  struct Side {
    Side(verbs::Driver& driver, os::Fd segment_fd, const Hello& hello, pid_t process);

    const uint32_t block;
    const pid_t thread;        // 0 if it is in a pid namespace that we cannot see.
    const queue::Token token;  // Our name in its queues.
    const os::Fd fd;
    const os::Mapping mapping;  // Empty if the peer is this process.
    const os::SegmentView segment;
    shm::SegmentHeader& shared;
    mr::Imports imports;
    os::Relaxed<bool> refuses_calls;  // process_vm_writev does not reach it.
    LongSends long_sends;
    // These two are there once it is ready.
    std::optional<shm::PayloadPool> cells;
    std::optional<RingClient> ring;
  };

  // `token` is the peer's name in our queues.
  Peer(verbs::Driver& driver, RingServer& server, os::Fd socket, queue::Token token);

  [[nodiscard]] int fd() const { return socket_.get(); }
  [[nodiscard]] pid_t pid() const { return pid_; }
  [[nodiscard]] uid_t user() const { return os::credentials(socket_).uid; }
  [[nodiscard]] os::Instant since() const { return since_; }
  // Pairs with the stores in hear_segment() and hear_ready(), which follow the making of side().
  [[nodiscard]] State state() const { return state_.load(std::memory_order_seq_cst); }
  // What a datagram gets before it is ready: after a while, the same as if it did not answer.
  [[nodiscard]] Outcome await_greeting() const;
  [[nodiscard]] queue::Token token() const { return side_->token; }
  [[nodiscard]] Side& side() { return *side_; }
  [[nodiscard]] bool mapped() const {
    return state() == State::kMapped || state() == State::kReady;
  }
  // For the background thread: whether its Hello came from our user, and the block that it claimed.
  [[nodiscard]] bool trusted() const { return trusted_; }
  [[nodiscard]] uint32_t block() const { return hello_.block; }

  // For a peer that is mapped. It makes no system call.
  [[nodiscard]] bool alive() const { return !closed_ && side_->shared.alive.held(); }
  [[nodiscard]] bool closed() const { return closed_; }
  // Stronger than not alive: none of its threads will touch our memory again.
  [[nodiscard]] bool gone() const;
  // See os::is_stopped().
  [[nodiscard]] bool is_stopped() const;

  // The eventfd of one of its completion channels. Null until it has lent it, which this asks for.
  std::shared_ptr<const os::Fd> channel(uint32_t number);

  // Never waits. If the socket is full, the peer looks at everything instead.
  void notify(verbs::WakeUp wake_up);
  // A MAD, for which the caller holds the control mutex, waits for room. Other letters are lost.
  bool post(const IpcMessage& ipc, std::span<const std::byte> body);

  // For the background thread: handles what has arrived. False at the end.
  using Reader = std::function<void(uint32_t block, bool trusted, const IpcMessage&,
                                    std::span<const std::byte>)>;
  bool hear(std::span<std::byte> buffer, const Reader& reader);
  // Does what a notice that was lost may have asked for.
  void catch_up();
  void close();
  // After close(): clears up what it has left in our queues, under `token`.
  void forget(queue::Token token);
  // Under the control mutex: true, once, if it has our channel.
  bool end_loan(uint32_t number) { return lent_channels_.erase(number) > 0; }

 private:
  // Under the control mutex. If the socket is full, the message waits for room.
  bool send_or_queue(std::span<const std::byte> message, int passed = -1);
  bool hear_hello();
  bool hear_segment(os::Fd segment);
  bool tell(verbs::WakeUp wake_up, int passed = -1);
  void sweep_imports();
  void hear_ready(uint32_t area);
  void hear_wake_up(verbs::WakeUp wake_up, os::Fd passed);

  verbs::Driver& driver_;
  RingServer& server_;
  os::Fd socket_;
  std::optional<os::TxQueue> queued_;
  const pid_t pid_;
  Hello hello_{};
  bool trusted_ = false;
  bool heard_ready_ = false;
  uint32_t area_ = 0;  // The offset of its shm::PeerArea in our segment.
  std::set<uint32_t> lent_channels_;
  const os::Instant since_ = os::Clock::now();
  std::atomic<State> state_{State::kGreeting};
  os::Relaxed<bool> closed_;
  std::unique_ptr<Side> side_;
  os::SpinLock channels_lock_;
  std::map<uint32_t, std::shared_ptr<const os::Fd>> channels_;  // Those that we have asked for.
};

}  // namespace hv::transport
