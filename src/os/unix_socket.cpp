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
    // The leading zero byte makes the name abstract.
    const size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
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

struct alignas(cmsghdr) OneDescriptor {
  std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

bool every_user_has_an_id() {
  const NoCancel no_cancel;
  const Fd map(open("/proc/self/uid_map", O_RDONLY | O_CLOEXEC));
  if (!map) return errno == ENOENT;  // A kernel without user namespaces.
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

Fd datagram_socket(std::string_view name) { return named_socket(SOCK_DGRAM, name, bind); }

Fd datagram_socket_to(std::string_view name) { return named_socket(SOCK_DGRAM, name, connect); }

bool is_bound(std::string_view name) { return static_cast<bool>(datagram_socket_to(name)); }

bool send_datagram(const Fd& socket, std::string_view name, std::span<const std::byte> message) {
  const NoCancel no_cancel;
  const Name to(name);
  return sendto(socket.get(), message.data(), message.size(), MSG_NOSIGNAL, to.get(), to.size) >= 0;
}

Fd accept_from(const Fd& listener) {
  return Fd::uninherited(accept4(listener.get(), nullptr, nullptr, kFlags));
}

ucred credentials(const Fd& socket) {
  ucred who{0, static_cast<uid_t>(-1), static_cast<gid_t>(-1)};
  socklen_t size = sizeof who;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &who, &size);
  return who;
}

bool is_our_user(const ucred& who) {
  // All who have no id in our user namespace appear with this one. A signal tells them apart.
  constexpr uid_t kOverflowUid = 65534;
  return who.uid == geteuid() && (who.uid != kOverflowUid || every_user_has_an_id() ||
                                  (who.pid > 0 && kill(who.pid, 0) == 0));
}

bool hung_up(const Fd& socket) {
  const NoCancel no_cancel;
  pollfd watched{.fd = socket.get()};
  return poll(&watched, 1, 0) > 0;
}

bool send_message(const Fd& socket, std::span<const std::byte> message, int passed) {
  const NoCancel no_cancel;
  iovec data{const_cast<std::byte*>(message.data()), message.size()};
  msghdr header{.msg_iov = &data, .msg_iovlen = 1};
  OneDescriptor control;
  if (passed >= 0) {
    header.msg_control = control.bytes.data();
    header.msg_controllen = control.bytes.size();
    cmsghdr* rights = CMSG_FIRSTHDR(&header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof passed);
    std::memcpy(CMSG_DATA(rights), &passed, sizeof passed);
  }
  return sendmsg(socket.get(), &header, MSG_NOSIGNAL) >= 0;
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
  iovec data{message.data(), message.size()};
  msghdr header{.msg_iov = &data, .msg_iovlen = 1};
  OneDescriptor control;
  if (passed) {
    header.msg_control = control.bytes.data();
    header.msg_controllen = CMSG_LEN(sizeof(int));  // The padding would admit a second one.
  }
  ssize_t size = recvmsg(socket.get(), &header, MSG_CMSG_CLOEXEC);
  // A peer that left without reading our messages is reported once, ahead of what it had sent.
  if (size < 0 && errno == ECONNRESET) size = recvmsg(socket.get(), &header, MSG_CMSG_CLOEXEC);
  const cmsghdr* rights = size >= 0 ? CMSG_FIRSTHDR(&header) : nullptr;
  if (passed && rights && rights->cmsg_type == SCM_RIGHTS) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    *passed = Fd::uninherited(fd);
  }
  return size;
}

}  // namespace hv::os
