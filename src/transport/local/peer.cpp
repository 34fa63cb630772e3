#include "transport/local/peer.hpp"

#include <sys/uio.h>

#include <csignal>

#include "os/unix_socket.hpp"

namespace hv::transport {
namespace {

using device::Notice;

struct Hello {
  uint32_t layout;
  uint32_t block;
  queue::Token token;  // For the receiver to use.
  pid_t pid;
  pid_t thread;
  uint64_t sample;  // An address that can be read.
};

constexpr os::Duration kGreetingTime = std::chrono::seconds(2);
constexpr int kSocketBuffer = 1 << 20;  // For packets. The kernel grants what it may.

// A sandbox, Yama, or another pid namespace may forbid it. A peer that has died does not count.
bool may_copy_from(pid_t process, uint64_t address) {
  std::byte byte{};
  const iovec ours{&byte, 1};
  const iovec theirs{reinterpret_cast<void*>(address), 1};
  return process != 0 && (process_vm_readv(process, &ours, 1, &theirs, 1, 0) == 1 ||
                          errno == ESRCH || errno == EFAULT);
}

template <class Message>
bool send(const os::Fd& socket, const Message& message, int passed = -1) {
  return os::send_message(socket, std::as_bytes(std::span(&message, 1)), passed);
}

template <class Message>
ssize_t receive(const os::Fd& socket, Message& message, os::Fd* passed = nullptr) {
  return os::receive_message(socket, std::as_writable_bytes(std::span(&message, 1)), passed);
}

}  // namespace

Peer::Side::Side(device::Device& device, os::Fd segment_fd, uint32_t its_block, pid_t its_thread,
                 queue::Token ours)
    : block(its_block),
      thread(its_thread),
      token(ours % queue::kTokens),
      fd(std::move(segment_fd)),
      mapping(block == device.link().block() ? os::Mapping() : os::map_segment(fd.get())),
      segment(mapping ? os::SegmentView(mapping) : device.segment.view()),
      shared(*segment.at<device::Shared>(0)) {}

Peer::Peer(device::Device& device, os::Fd socket, queue::Token token)
    : device_(device), socket_(std::move(socket)) {
  const ucred who = os::credentials(socket_);
  trusted_ = os::is_our_user(who);
  setsockopt(fd(), SOL_SOCKET, SO_SNDBUF, &kSocketBuffer, sizeof kSocketBuffer);
  pid_ = who.pid;
  const Hello hello{device::kLayoutVersion,
                    device.link().block(),
                    token,
                    getpid(),
                    device.loop.thread_id(),
                    trusted_ ? reinterpret_cast<uintptr_t>(&device.shared) : 0};
  // One that has left already may have sent a last message.
  if (!send(socket_, hello, trusted_ ? device.segment.fd() : -1) && errno != EPIPE &&
      errno != ECONNRESET) {
    refuse(errno, {Reason::kSystemCall, "sendmsg"});
  }
}

bool Peer::hear_hello() {
  Hello hello{};
  os::Fd segment;
  const ssize_t size = receive(socket_, hello, &segment);
  if (size < 0 && errno == EAGAIN) return true;
  if (size != sizeof hello || hello.layout != device::kLayoutVersion || hello.block == 0 ||
      hello.block > device::block_of(device::kQpnMask)) {
    return false;
  }
  block_ = hello.block;
  // Its background thread outlives its main thread, but that id holds only in one namespace.
  const pid_t process = hello.pid == pid_ ? hello.thread : pid_;
  try {
    if (trusted_ && segment && !device_.profile.packets_only &&
        may_copy_from(process, hello.sample)) {
      side_ = std::make_unique<Side>(device_, std::move(segment), block_, process, hello.token);
    }
  } catch (const std::exception&) {
    // Out of address space. Packets need none.
  }
  state_.store(side_ ? State::kMapped : State::kApart,
               std::memory_order_seq_cst);  // Pairs with state().
  // The first notice means Ready. A peer that has left may have sent more, which is still wanted.
  return send(socket_, Notice{Notice::Kind::kRetry, side_ != nullptr}) || errno == EPIPE ||
         errno == ECONNRESET;
}

bool Peer::hear(std::span<std::byte> buffer, const Reader& reader) {
  if (state() == State::kGreeting) return hear_hello();
  // A batch at a time, so that a chatty peer starves no other.
  for (int i = 0; i < 64; ++i) {
    const ssize_t size = os::receive_message(socket_, buffer);
    if (size < 0 && errno == EAGAIN) break;
    if (size <= 0) return false;
    if (size >= ssize_t{sizeof(Letter)}) {
      Letter letter;
      std::memcpy(static_cast<void*>(&letter), buffer.data(), sizeof letter);
      reader(block_, trusted_, letter, buffer.subspan(sizeof letter, size - sizeof letter));
      continue;
    }
    Notice notice{};
    std::memcpy(static_cast<void*>(&notice), buffer.data(), sizeof notice);
    if (!std::exchange(heard_ready_, true)) {
      // Pairs with state().
      state_.store(side_ && notice.name ? State::kReady : State::kApart, std::memory_order_seq_cst);
      device_.attend({Notice::Kind::kRetry});
    } else if (trusted_) {
      device_.attend(notice);
    }
  }
  // Pairs with the store in notify().
  if (device_.shared.missed_notice.exchange(0, std::memory_order_seq_cst)) {
    device_.attend({Notice::Kind::kEverything});
  }
  return true;
}

device::Outcome Peer::await_greeting() const {
  if (os::Clock::now() < since() + kGreetingTime) return device::Outcome::busy();
  return device::Outcome::unanswered({Reason::kPeerNotReady, "a process that does not answer"});
}

bool Peer::post(const Letter& letter, std::span<const std::byte> body) {
  return os::send_message(socket_, std::as_bytes(std::span(&letter, 1)), body);
}

void Peer::close() {
  closed_ = true;
  shutdown(socket_.get(), SHUT_RDWR);
}

bool Peer::gone() const {
  // A child that bypassed fork() may keep its socket open.
  return closed_ || os::hung_up(socket_) || (!alive() && kill(pid_, 0) != 0 && errno == ESRCH);
}

[[gnu::noinline]] void Peer::notify(Notice notice) {
  if (send(socket_, notice)) return;
  // Pairs with the exchange in hear(). If the second try fails too, the peer has yet to read on.
  side_->shared.missed_notice.store(1, std::memory_order_seq_cst);
  send(socket_, notice);
}

}  // namespace hv::transport
