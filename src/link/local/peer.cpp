#include "link/local/peer.hpp"

#include <csignal>

#include "os/unix_socket.hpp"

namespace hv::link {
namespace {

using device::Notice;

struct Hello {
  uint32_t layout;
  uint32_t block;
  queue::Token token;  // For the receiver to use.
  pid_t pid;
  pid_t thread;
};

template <class Message>
bool send(const os::Fd& socket, const Message& message, int passed = -1) {
  return os::send_message(socket, std::as_bytes(std::span(&message, 1)), passed);
}

template <class Message>
ssize_t receive(const os::Fd& socket, Message& message, os::Fd* passed = nullptr) {
  return os::receive_message(socket, std::as_writable_bytes(std::span(&message, 1)), passed);
}

}  // namespace

Peer::Side::Side(device::Device& device, os::Fd segment_fd, uint32_t its_block, pid_t thread,
                 queue::Token ours)
    : block(its_block),
      token(ours % queue::kTokens),
      fd(std::move(segment_fd)),
      mapping(block == device.link().block() ? os::Mapping() : os::map_segment(fd.get())),
      segment(mapping ? os::SegmentView(mapping) : device.segment.view()),
      shared(*segment.at<device::Shared>(0)),
      memory(thread, fd.get(), shared.spans) {}

Peer::Peer(device::Device& device, os::Fd socket, queue::Token token)
    : device_(device), socket_(std::move(socket)) {
  const ucred who = os::credentials(socket_);
  if (who.uid != geteuid()) refuse(EACCES, {Reason::kMemoryDenied, "uid", who.uid, geteuid()});
  pid_ = who.pid;
  const Hello hello{device::kLayoutVersion, device.link().block(), token, getpid(),
                    device.loop.thread_id()};
  // One that has left already may have sent a last message.
  if (!send(socket_, hello, device.segment.fd()) && errno != EPIPE && errno != ECONNRESET) {
    refuse(errno, {Reason::kSystemCall, "sendmsg"});
  }
}

bool Peer::hear_hello() {
  Hello hello{};
  os::Fd segment;
  const ssize_t size = receive(socket_, hello, &segment);
  if (size < 0 && errno == EAGAIN) return true;
  if (size != sizeof hello || hello.layout != device::kLayoutVersion || !segment) return false;
  try {
    // Its background thread outlives its main thread, but that id holds only in one namespace.
    side_ = std::make_unique<Side>(device_, std::move(segment), hello.block,
                                   hello.pid == pid_ ? hello.thread : pid_, hello.token);
  } catch (const std::exception&) {
    return false;
  }
  state_.store(State::kMapped, std::memory_order_seq_cst);  // Pairs with state().
  // The first notice means Ready. A peer that has left may have sent more, which is still wanted.
  return send(socket_, Notice{Notice::Kind::kRetry}) || errno == EPIPE || errno == ECONNRESET;
}

bool Peer::hear() {
  if (state() == State::kGreeting) return hear_hello();
  // A batch at a time, so that a chatty peer starves no other.
  for (int i = 0; i < 64; ++i) {
    device::Mad message;
    const ssize_t size = receive(socket_, message);
    if (size < 0 && errno == EAGAIN) break;
    if (size <= 0) return false;
    if (size == sizeof(Notice)) {
      Notice notice{};
      std::memcpy(static_cast<void*>(&notice), message.data(), sizeof notice);
      state_.store(State::kReady, std::memory_order_seq_cst);  // Pairs with state().
      device_.attend(notice);
    } else if (size == sizeof message && device_.management) {
      device_.management->receive({side_->block}, message);
    }
  }
  // Pairs with the store in notify().
  if (device_.shared.missed_notice.exchange(0, std::memory_order_seq_cst)) {
    device_.attend({Notice::Kind::kEverything});
  }
  return true;
}

void Peer::send_mad(const device::Mad& mad) { send(socket_, mad); }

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
  // If the second try fails too, the peer has yet to read on, and then finds the flag.
  side_->shared.missed_notice.store(1, std::memory_order_seq_cst);
  send(socket_, notice);
}

}  // namespace hv::link
