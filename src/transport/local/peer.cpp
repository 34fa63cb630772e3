#include "transport/local/peer.hpp"

#include <fcntl.h>
#include <sys/resource.h>

#include <csignal>

#include "os/process.hpp"
#include "os/rseq.hpp"
#include "os/unix_socket.hpp"
#include "verbs/channel.hpp"

namespace hv::transport {
namespace {

using verbs::WakeUp;

constexpr os::Duration kGreetingTime = std::chrono::seconds(2);
constexpr int kSocketBuffer = 1 << 20;  // For packets. The kernel may give less.

// A peer's eventfd takes a descriptor that the program cannot have, so we borrow only so many.
std::shared_ptr<const os::Fd> borrow(os::Fd eventfd) {
  static std::atomic<rlim_t> borrowed;  // Relaxed: only a count.
  rlimit limit{};
  if (!eventfd || getrlimit(RLIMIT_NOFILE, &limit) != 0 ||
      borrowed.load(std::memory_order_relaxed) >= limit.rlim_cur / 8 ||
      static_cast<rlim_t>(eventfd.get()) >= limit.rlim_cur - limit.rlim_cur / 8)
    return nullptr;
  borrowed.fetch_add(1, std::memory_order_relaxed);
  return {new os::Fd(std::move(eventfd)), [](const os::Fd* returned) {
            borrowed.fetch_sub(1, std::memory_order_relaxed);
            delete returned;
          }};
}

template <class Pod>
std::span<const std::byte> bytes_of(const Pod& message) {
  return std::as_bytes(std::span(&message, 1));
}

template <class Pod>
bool send(const os::Fd& socket, const Pod& message, int passed = -1) {
  return os::send_message(socket, bytes_of(message), passed);
}

bool has_left() { return errno == EPIPE || errno == ECONNRESET; }

}  // namespace

// `thread` is the peer's background thread, which outlives its main thread. That id holds only in
// the peer's pid namespace, so across namespaces the process id stands in.
Peer::Side::Side(verbs::Driver& driver, os::Fd segment_fd, const Hello& hello, pid_t process)
    : block(hello.block),
      thread(hello.pid == process ? hello.thread : process),
      id_in_proc(os::id_in_proc(process, thread)),
      token(hello.token % queue::kTokens),
      fd(std::move(segment_fd)),
      mapping(block == driver.block() ? os::Mapping() : os::map_segment(fd.get())),
      segment(mapping ? os::SegmentView(mapping) : driver.segment.view()),
      shared(*segment.at<shm::SegmentHeader>(0)),
      imports(id_in_proc, shared.exports),
      memory_file(os::has_rseq() || !mapping ? mr::MemoryFile()
                                             : mr::MemoryFile(id_in_proc, shared.alive)),
      refuses_calls(thread == 0 || (!os::has_rseq() && !memory_file)) {}

Peer::Peer(verbs::Driver& driver, RingServer& server, os::Fd socket, queue::Token token)
    : driver_(driver),
      server_(server),
      socket_(std::move(socket)),
      pid_(os::credentials(socket_).pid) {
  setsockopt(fd(), SOL_SOCKET, SO_SNDBUF, &kSocketBuffer, sizeof kSocketBuffer);
  const Hello hello{shm::kLayoutVersion, driver.block(), token, getpid(), driver.loop.thread_id()};
  // A peer that has left already may have sent a last message, which is still wanted.
  if (!os::send_with_credentials(socket_, bytes_of(hello)) && !has_left())
    refuse(errno, {Reason::kSystemCall, "sendmsg"});
}

// A peer that has left may have sent more, which is still wanted.
bool Peer::tell(WakeUp wake_up, int passed) {
  return send_or_queue(bytes_of(wake_up), passed) || has_left();
}

bool Peer::hear_hello() {
  Hello hello{};
  // Not SO_PEERCRED: that tells who a listener was when it began to listen.
  ucred sender{};
  const ssize_t size =
      os::receive_with_credentials(socket_, std::as_writable_bytes(std::span(&hello, 1)), sender);
  if (size < 0 && errno == EAGAIN) return true;
  if (size != sizeof hello || hello.layout != shm::kLayoutVersion || hello.block == 0 ||
      hello.block > block_of(kQpnMask)) {
    return false;
  }
  hello_ = hello;
  trusted_ = os::is_our_user(sender);
  if (!trusted_ || driver_.profile.packets_only) return hear_segment({});
  return tell({WakeUp::Kind::kPage}, driver_.links.page().fd()) &&
         tell({WakeUp::Kind::kSegment}, driver_.segment.fd());
}

void Peer::hear_page(os::Fd file) {
  if (state() != State::kGreeting || driver_.links.page().is_in(file)) return;
  page_ = fabric::MappedPage::adopt(std::move(file));
  if (page_) page_->close_descriptor();
}

// With an empty `segment`, the peer stays unmapped.
bool Peer::hear_segment(os::Fd segment) {
  if (state() != State::kGreeting) return true;
  try {
    if (segment) {
      auto side = std::make_unique<Side>(driver_, std::move(segment), hello_, pid_);
      area_ = server_.open_area();
      side_ = std::move(side);
    }
  } catch (const std::exception&) {
    // Out of address space, so the peer stays unmapped, and gets packets.
  }
  state_.store(side_ ? State::kMapped : State::kUnmapped,
               std::memory_order_seq_cst);  // Pairs with state().
  return tell({WakeUp::Kind::kReady, area_});
}

bool Peer::hear(std::span<std::byte> buffer, const Reader& reader) {
  if (block() == 0) return hear_hello();
  // A batch at a time, so that a chatty peer starves no other.
  for (int i = 0; i < 64; ++i) {
    os::Fd passed;
    const ssize_t size = os::receive_message(socket_, buffer, trusted_ ? &passed : nullptr);
    if (size < 0 && errno == EAGAIN) break;
    if (size <= 0) return false;
    if (size >= ssize_t{sizeof(IpcMessage)}) {
      IpcMessage ipc;
      std::memcpy(static_cast<void*>(&ipc), buffer.data(), sizeof ipc);
      reader(block(), trusted_, ipc, buffer.subspan(sizeof ipc, size - sizeof ipc));
      continue;
    }
    WakeUp wake_up{};
    std::memcpy(static_cast<void*>(&wake_up), buffer.data(), sizeof wake_up);
    if (wake_up.kind == WakeUp::Kind::kPage) {
      hear_page(std::move(passed));
    } else if (wake_up.kind == WakeUp::Kind::kSegment) {
      if (!hear_segment(std::move(passed))) return false;
    } else if (wake_up.kind == WakeUp::Kind::kReady) {
      hear_ready(wake_up.name);
    } else if (side_) {
      hear_wake_up(wake_up, std::move(passed));
    }
  }
  return true;
}

void Peer::hear_ready(uint32_t area) {
  if (std::exchange(heard_ready_, true)) return;
  const bool ready = side_ && area != 0;
  if (ready) {
    auto& ours = *side_->segment.at<shm::PeerArea>(area);
    side_->cells.emplace(side_->segment, ours);
    side_->ring.emplace(*this, side_->segment, ours.ring);
  }
  state_.store(ready ? State::kReady : State::kUnmapped,
               std::memory_order_seq_cst);  // Pairs with state().
  driver_.background.attend({WakeUp::Kind::kRetry});
}

void Peer::hear_wake_up(WakeUp wake_up, os::Fd passed) {
  switch (wake_up.kind) {
    case WakeUp::Kind::kRequests:
      return server_.attend(area_);
    case WakeUp::Kind::kWithdrawn:
      return sweep_imports();
    case WakeUp::Kind::kChannelWanted:
      if (const auto found = driver_.objects.channels.find(wake_up.name);
          found == driver_.objects.channels.end()) {
        send(socket_, WakeUp{WakeUp::Kind::kChannelGone, wake_up.name});
      } else {
        lent_channels_.insert(wake_up.name);
        send(socket_, WakeUp{WakeUp::Kind::kChannelLent, wake_up.name}, found->second->eventfd());
      }
      return;
    case WakeUp::Kind::kChannelLent:
    case WakeUp::Kind::kChannelGone: {
      std::shared_ptr<const os::Fd> eventfd = borrow(std::move(passed));
      const std::lock_guard lock(channels_lock_);
      const auto asked = channels_.find(wake_up.name);
      if (asked == channels_.end()) return;
      asked->second.swap(eventfd);
      if (wake_up.kind == WakeUp::Kind::kChannelGone) channels_.erase(asked);
      return;
    }
    default:
      driver_.background.attend(wake_up);
  }
}

void Peer::sweep_imports() {
  side_->imports.sweep([this] { driver_.shared.hazards.follow_holders(); });
}

void Peer::catch_up() {
  sweep_imports();
  server_.attend(area_);
}

Outcome Peer::await_greeting() const {
  if (os::Clock::now() < since() + kGreetingTime) return Outcome::busy();
  return Outcome::unanswered({Reason::kPeerNotReady, "a process that does not answer"});
}

bool Peer::post(const IpcMessage& ipc, std::span<const std::byte> body) {
  if (ipc.kind != IpcMessage::Kind::kMad) return os::send_message(socket_, bytes_of(ipc), body);
  std::array<std::byte, sizeof ipc + sizeof(verbs::Mad)> message{};
  std::ranges::copy(body.first(sizeof(verbs::Mad)),
                    std::ranges::copy(bytes_of(ipc), message.begin()).out);
  return send_or_queue(message);
}

bool Peer::send_or_queue(std::span<const std::byte> message, int passed) try {
  if (!queued_) {
    if (os::send_message(socket_, message, passed)) return true;
    if (errno != EAGAIN) return false;
    // A second descriptor, since epoll takes each only once.
    queued_.emplace(driver_.loop, os::Fd::uninherited(fcntl(fd(), F_DUPFD_CLOEXEC, 0)),
                    [this] { queued_.reset(); });
  }
  queued_->push(message, passed);
  return true;
} catch (const std::exception&) {
  return errno = ENOMEM, false;
}

void Peer::close() {
  closed_ = true;
  queued_.reset();
  shutdown(socket_.get(), SHUT_RDWR);
  const std::lock_guard lock(channels_lock_);
  channels_.clear();
}

void Peer::forget(queue::Token token) {
  if (!side_) return;
  // Close the peer's ring first, so that its requests cannot write to the receives that are about
  // to be posted again. Keep the area's memory meanwhile, since its cells may hold payloads.
  os::Segment::Block area = server_.close_area(area_);
  driver_.background.forget_peer(token);
  if (side_->shared.alive.held()) server_.keep(std::move(area));
}

bool Peer::is_stopped() const { return pid_ != 0 && os::is_stopped(pid_); }

std::shared_ptr<const os::Fd> Peer::channel(uint32_t number) {
  constexpr size_t kMostAsked = 1 << 16;
  std::unique_lock lock(channels_lock_);
  if (const auto found = channels_.find(number); found != channels_.end()) return found->second;
  try {
    if (channels_.size() == kMostAsked || closed_) return nullptr;
    channels_.emplace(number, nullptr);
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
  lock.unlock();
  send(socket_, WakeUp{WakeUp::Kind::kChannelWanted, number});
  return nullptr;
}

bool Peer::gone() const {
  // A child that bypassed fork() may keep its socket open.
  return closed_ || os::hung_up(socket_) || (!alive() && kill(pid_, 0) != 0 && errno == ESRCH);
}

[[gnu::noinline]] void Peer::notify(WakeUp wake_up) {
  if (send(socket_, wake_up)) return;
  // Seq_cst: pairs with the exchange in LocalLink::hear(), which follows each read of a socket. If
  // the second send fails too, the socket is still full, so that exchange is yet to come.
  side_->shared.missed_wake_up.store(1, std::memory_order_seq_cst);
  send(socket_, wake_up);
}

}  // namespace hv::transport
