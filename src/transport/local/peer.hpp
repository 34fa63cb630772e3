// Another process on this host, or this one, at the far end of a socket.
//
// Each side sends a Hello, with which the kernel says who the sender is. A side that hears from its
// own user sends its segment, and says kReady once it has mapped the other's. A side sends requests
// only after it hears kReady, since only then do the other's grace periods read its hazard
// pointers. If either may not map the other's segment, both stay *unmapped*, and exchange only IPC
// messages.
#pragma once

#include <optional>
#include <set>

#include "mr/imports.hpp"
#include "mr/system_copy.hpp"
#include "os/tx_queue.hpp"
#include "os/unix_socket.hpp"
#include "transport/ipc.hpp"
#include "transport/local/long_sends.hpp"
#include "transport/local/ring_client.hpp"
#include "transport/local/ring_server.hpp"
#include "verbs/driver.hpp"

namespace hv::transport {

// The background thread changes it, under the control mutex. Requesters on any thread read
// `state()`, and use `side()` once the state allows.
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

  // What we have of the peer once its segment is mapped.
  struct Side {
    Side(verbs::Driver& driver, os::Fd segment_fd, const Hello& hello, pid_t process);

    const uint32_t block;
    const pid_t thread;        // 0 if it is in a pid namespace that we cannot see.
    const pid_t id_in_proc;    // The number by which /proc knows `thread`, or 0.
    const queue::Token token;  // Our token in the peer's queues.
    const os::Fd fd;
    const os::Mapping mapping;  // Empty if the peer is this process.
    const os::SegmentView segment;
    shm::SegmentHeader& shared;
    mr::Imports imports;
    const mr::MemoryFile memory_file;  // Empty if this process has restartable sequences.
    os::Relaxed<bool> refuses_calls;   // No system call reaches the peer's memory.
    // A debugger has stepped a requester through a system call's restartable sequence, which it can
    // thus never complete. The request's next try goes through the ring.
    os::Relaxed<bool> stepped;
    LongSends long_sends;
    // These two exist once the peer is ready.
    std::optional<shm::PayloadPool> cells;
    std::optional<RingClient> ring;
  };

  // `token` is the peer's token in our queues.
  Peer(verbs::Driver& driver, RingServer& server, os::Fd socket, queue::Token token);

  [[nodiscard]] int fd() const { return socket_.get(); }
  [[nodiscard]] pid_t pid() const { return pid_; }
  [[nodiscard]] uid_t user() const { return os::credentials(socket_).uid; }
  [[nodiscard]] os::Instant since() const { return since_; }
  // At least acquire: side() is complete for the state that this gives. Seq_cst, so that a grace
  // period which misses a new peer is seen by that peer. Pairs with hear_segment() and
  // hear_ready().
  [[nodiscard]] State state() const { return state_.load(std::memory_order_seq_cst); }
  // The outcome of a datagram to a peer that is not ready yet: kBusy, and after a while
  // kUnanswered.
  [[nodiscard]] Outcome await_greeting() const;
  [[nodiscard]] queue::Token token() const { return side_->token; }
  [[nodiscard]] Side& side() { return *side_; }
  // The page of a mapped peer's run, which may be ours.
  [[nodiscard]] fabric::Page& page() const { return *(page_ ? *page_ : driver_.links.page()); }
  [[nodiscard]] bool mapped() const {
    return state() == State::kMapped || state() == State::kReady;
  }
  // For the background thread: whether its Hello came from our user, and the block that it claimed.
  [[nodiscard]] bool trusted() const { return trusted_; }
  [[nodiscard]] uint32_t block() const { return hello_.block; }

  // Whether a mapped peer lives. It makes no system call.
  [[nodiscard]] bool alive() const { return !closed_ && side_->shared.alive.held(); }
  [[nodiscard]] bool closed() const { return closed_; }
  // Stronger than !alive(): none of the peer's threads will touch our memory again.
  [[nodiscard]] bool gone() const;
  // See os::is_stopped().
  [[nodiscard]] bool is_stopped() const;

  // The eventfd of one of the peer's completion channels. The first call asks the peer for it, and
  // gives null until it has come.
  std::shared_ptr<const os::Fd> channel(uint32_t number);

  // Sends a wake-up, and never waits. If the socket is full, the peer attends to everything
  // instead.
  void notify(verbs::WakeUp wake_up);
  // If the socket is full, a MAD waits for room, for which the caller holds the control mutex.
  // Other messages are lost.
  bool post(const IpcMessage& ipc, std::span<const std::byte> body);

  // For the background thread: handles what has arrived. False once the connection has ended.
  using Reader = std::function<void(uint32_t block, bool trusted, const IpcMessage&,
                                    std::span<const std::byte>)>;
  bool hear(std::span<std::byte> buffer, const Reader& reader);
  // Does whatever a lost wake-up may have asked for.
  void catch_up();
  void close();
  // After close(): frees what the peer had claimed in our queues under `token`.
  void forget(queue::Token token);
  // True, once, if the peer has the eventfd of this channel of ours. The caller holds the control
  // mutex.
  bool end_loan(uint32_t number) { return lent_channels_.erase(number) > 0; }

 private:
  // Under the control mutex. If the socket is full, the message waits for room.
  bool send_or_queue(std::span<const std::byte> message, int passed = -1);
  bool hear_hello();
  void hear_page(os::Fd file);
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
  // Empty if the peer is in our run. Like `side_`, it is constant once the peer is mapped.
  std::optional<fabric::MappedPage> page_;
  std::unique_ptr<Side> side_;
  os::SpinLock channels_lock_;
  // The eventfds that we have asked for.
  std::map<uint32_t, std::shared_ptr<const os::Fd>> channels_;
};

}  // namespace hv::transport
