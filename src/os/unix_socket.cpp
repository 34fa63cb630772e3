#include "os/unix_socket.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstddef>
#include <cstring>

#include "os/thread.hpp"

namespace hv::os {
namespace {

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

struct Name {
  explicit Name(std::string_view name) {
    // A leading zero byte makes the name abstract. A path has its zero byte at the end.
    char* first = address.sun_path + (name.starts_with('/') ? 0 : 1);
    const size_t length = name.copy(first, sizeof address.sun_path - 1);
    size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX};
  socklen_t size;
};

template <class Attach>
Fd named_socket(int type, std::string_view text, Attach attach) {
  const NoCancel no_cancel;
  const Name name(text);
  Fd fd = Fd::uninherited(socket(AF_UNIX, type | kFlags, 0));
  if (!fd || (!text.empty() && attach(fd.get(), name.get(), name.size) != 0)) return {};
  return fd;
}

// Every user who has no id in our user namespace appears with this id.
constexpr uid_t kOverflowUid = 65534;
constexpr ucred kUnknown{0, static_cast<uid_t>(-1), static_cast<gid_t>(-1)};

template <class Value>
struct alignas(cmsghdr) Ancillary {
  std::array<char, CMSG_SPACE(sizeof(Value))> bytes{};
};

template <class Value>
bool send_with(const Fd& socket, std::span<const std::byte> message, int type, const Value& value) {
  const NoCancel no_cancel;
  iovec data{const_cast<std::byte*>(message.data()), message.size()};
  Ancillary<Value> control;
  const msghdr header{.msg_iov = &data,
                      .msg_iovlen = 1,
                      .msg_control = control.bytes.data(),
                      .msg_controllen = control.bytes.size()};
  cmsghdr* item = CMSG_FIRSTHDR(&header);
  item->cmsg_level = SOL_SOCKET;
  item->cmsg_type = type;
  item->cmsg_len = CMSG_LEN(sizeof value);
  std::memcpy(CMSG_DATA(item), &value, sizeof value);
  return sendmsg(socket.get(), &header, MSG_NOSIGNAL) >= 0;
}

// Receives a message with one control item. It leaves `value` alone if the message has no such
// item, and takes no item if `value` is null.
template <class Value>
ssize_t receive_with(const Fd& socket, std::span<std::byte> message, int type, Value* value) {
  iovec data{message.data(), message.size()};
  msghdr header{.msg_iov = &data, .msg_iovlen = 1};
  Ancillary<Value> control;
  if (value) {
    header.msg_control = control.bytes.data();
    header.msg_controllen =
        CMSG_LEN(sizeof(Value));  // The padding would admit one more descriptor.
  }
  ssize_t size = recvmsg(socket.get(), &header, MSG_CMSG_CLOEXEC);
  // A peer that left without reading our messages is reported once, ahead of what it had sent.
  if (size < 0 && errno == ECONNRESET) size = recvmsg(socket.get(), &header, MSG_CMSG_CLOEXEC);
  const cmsghdr* item = size >= 0 ? CMSG_FIRSTHDR(&header) : nullptr;
  if (value && item && item->cmsg_type == type) std::memcpy(value, CMSG_DATA(item), sizeof(Value));
  return size;
}

// Turns SO_PASSCRED on while it lives: only for one call, since credentials would take the room of
// a descriptor that is passed.
class PassCredentials {
 public:
  explicit PassCredentials(const Fd& socket) : socket_(socket), on_(set(1)) {}
  ~PassCredentials() {
    const int error = errno;
    set(0);
    errno = error;
  }
  PassCredentials(const PassCredentials&) = delete;
  PassCredentials& operator=(const PassCredentials&) = delete;

  explicit operator bool() const { return on_; }

 private:
  bool set(int on) {
    return setsockopt(socket_.get(), SOL_SOCKET, SO_PASSCRED, &on, sizeof on) == 0;
  }

  const Fd& socket_;
  bool on_;
};

bool every_user_has_an_id() {
  const NoCancel no_cancel;
  const Fd map(open("/proc/self/uid_map", O_RDONLY | O_CLOEXEC));
  // A kernel without user namespaces lacks the file, but so does a chroot without /proc.
  if (!map) return errno == ENOENT && access("/proc/self", F_OK) == 0;
  std::array<char, 64> text{};
  return read(map.get(), text.data(), text.size() - 1) > 0 &&
         std::strstr(text.data(), " 4294967295\n");
}

}  // namespace

Fd listen_on(std::string_view name) {
  Fd fd = named_socket(SOCK_SEQPACKET, name, bind);
  if (!fd || listen(fd.get(), INT_MAX) != 0) return {};
  return fd;
}

Fd connect_to(std::string_view name) { return named_socket(SOCK_SEQPACKET, name, connect); }

bool has_path(const Fd& socket) {
  sockaddr_un address{};
  socklen_t size = sizeof address;
  return getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
         address.sun_path[0] == '/';
}

Fd datagram_socket(std::string_view name) { return named_socket(SOCK_DGRAM, name, bind); }

Fd datagram_socket_to(std::string_view name) { return named_socket(SOCK_DGRAM, name, connect); }

bool is_bound(std::string_view name) { return static_cast<bool>(datagram_socket_to(name)); }

bool is_bound(std::string_view name, const Fd& asker) {
  const NoCancel no_cancel;
  const Name to(name);
  return connect(asker.get(), to.get(), to.size) == 0;
}

bool send_datagram(const Fd& socket, std::string_view name, std::span<const std::byte> message) {
  const NoCancel no_cancel;
  const Name to(name);
  return sendto(socket.get(), message.data(), message.size(), MSG_NOSIGNAL, to.get(), to.size) >= 0;
}

Fd accept_from(const Fd& listener) {
  return Fd::uninherited(accept4(listener.get(), nullptr, nullptr, kFlags));
}

ucred credentials(const Fd& socket) {
  ucred who = kUnknown;
  socklen_t size = sizeof who;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &who, &size);
  return who;
}

bool is_our_user(const ucred& who) {
  // The overflow id may be any unmapped user's, but only our own user may send the process a
  // signal.
  return who.uid == geteuid() && (who.uid != kOverflowUid || every_user_has_an_id() ||
                                  (who.pid > 0 && kill(who.pid, 0) == 0));
}

bool send_with_credentials(const Fd& socket, std::span<const std::byte> message) {
  if (send_with(socket, message, SCM_CREDENTIALS, ucred{getpid(), geteuid(), getegid()}))
    return true;
  if (errno != EINVAL && errno != EPERM) return false;
  // We cannot name ids that our user namespace does not map, but the kernel can add the real ones.
  const PassCredentials by_the_kernel(socket);
  return send_message(socket, message);
}

ssize_t receive_with_credentials(const Fd& socket, std::span<std::byte> message, ucred& sender) {
  sender = kUnknown;
  ssize_t size = 0;
  {
    const PassCredentials asked(socket);
    size = receive_with(socket, message, SCM_CREDENTIALS, asked ? &sender : nullptr);
  }
  // These ids mean either a message without credentials, or one from the overflow user in a pid
  // namespace that we cannot see. Only in the second case does the socket have that id too.
  if (sender.pid == 0 && sender.uid == kOverflowUid && credentials(socket).uid != kOverflowUid)
    sender = kUnknown;
  return size;
}

bool hung_up(const Fd& socket) {
  const NoCancel no_cancel;
  pollfd watched{.fd = socket.get()};
  return poll(&watched, 1, 0) > 0;
}

bool send_message(const Fd& socket, std::span<const std::byte> message, int passed) {
  return passed >= 0 ? send_with(socket, message, SCM_RIGHTS, passed)
                     : send_message(socket, message, std::span<const std::byte>());
}

bool send_message(const Fd& socket, std::span<const std::byte> head,
                  std::span<const std::byte> body) {
  const NoCancel no_cancel;
  std::array<iovec, 2> parts{{{const_cast<std::byte*>(head.data()), head.size()},
                              {const_cast<std::byte*>(body.data()), body.size()}}};
  const msghdr header{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  return sendmsg(socket.get(), &header, MSG_NOSIGNAL) >= 0;
}

ssize_t receive_message(const Fd& socket, std::span<std::byte> message, Fd* passed) {
  int fd = -1;
  const ssize_t size = receive_with(socket, message, SCM_RIGHTS, passed ? &fd : nullptr);
  if (passed && fd >= 0) *passed = Fd::uninherited(fd);
  return size;
}

}  // namespace hv::os
