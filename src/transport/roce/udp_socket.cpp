#include "transport/roce/udp_socket.hpp"

#include <linux/errqueue.h>
#include <netinet/in.h>
#include <netinet/udp.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include "base/limits.hpp"

namespace hv::roce {
namespace {

constexpr int kBufferSize = 4 << 20;  // The kernel may give less.
constexpr int kLongestWaitMs = 5;

struct alignas(cmsghdr) Control {
  std::array<char, 128> bytes{};
};

// A raw system call, since libc's sendmsg and recvmsg are cancellation points, which also costs two
// atomic instructions.
ssize_t transfer(long call, int fd, msghdr& message, int flags) {
  return syscall(call, fd, &message, flags);
}

template <class Value>
void append(msghdr& message, int level, int type, Value value) {
  auto* header =
      reinterpret_cast<cmsghdr*>(static_cast<char*>(message.msg_control) + message.msg_controllen);
  *header = {CMSG_LEN(sizeof value), level, type};
  std::memcpy(CMSG_DATA(header), &value, sizeof value);
  message.msg_controllen += CMSG_SPACE(sizeof value);
}

template <class Value>
std::optional<Value> find_control(msghdr& message, int level, int type) {
  for (cmsghdr* header = CMSG_FIRSTHDR(&message); header; header = CMSG_NXTHDR(&message, header)) {
    if (header->cmsg_level != level || header->cmsg_type != type) continue;
    Value value;
    std::memcpy(&value, CMSG_DATA(header), sizeof value);
    return value;
  }
  return std::nullopt;
}

// Makes one recvmsg call, and holds its results.
struct RecvmsgBuffer {
  RecvmsgBuffer(int fd, std::span<std::byte> buffer, int flags)
      : data{buffer.data(), buffer.size()} {
    message = {&name, sizeof name, &data, 1, control.bytes.data(), control.bytes.size()};
    size = transfer(SYS_recvmsg, fd, message, flags);
  }
  [[nodiscard]] const sockaddr* other_end() const {
    return reinterpret_cast<const sockaddr*>(&name);
  }

  sockaddr_in6 name{};
  Control control;
  iovec data;
  msghdr message{};
  ssize_t size;
};

}  // namespace

UdpSocket::UdpSocket(const os::InterfaceAddress& address) : address_(address) {
  // A socket that has a BPF program attached can bind only if it is the first on the port.
  if (open(true)) return;
  if (errno != EADDRINUSE || !open(false))
    refuse(errno, {Reason::kSystemCall, "binding UDP port 4791"});
  steering.note_others();
}

bool UdpSocket::open(bool first) {
  const bool v4 = address().is_v4();
  socket_ = os::Fd::uninherited(os::checked(
      socket(v4 ? AF_INET : AF_INET6, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "socket"));
  const auto set = [&](int level, int name, int value) {
    setsockopt(fd(), level, name, &value, sizeof value);
  };
  set(SOL_SOCKET, SO_REUSEPORT, 1);
  set(SOL_SOCKET, SO_RCVBUF, kBufferSize);
  set(SOL_SOCKET, SO_SNDBUF, kBufferSize);
  set(IPPROTO_UDP, UDP_GRO, 1);
  if (v4) {
    set(IPPROTO_IP, IP_MTU_DISCOVER,
        IP_PMTUDISC_DO);  // Fixes the id and flags that the ICRC covers.
    set(IPPROTO_IP, IP_RECVERR, 1);
    set(IPPROTO_IP, IP_RECVTOS, 1);
  } else {
    set(IPPROTO_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO);
    set(IPPROTO_IPV6, IPV6_RECVERR, 1);
    set(IPPROTO_IPV6, IPV6_RECVTCLASS, 1);
    set(IPPROTO_UDP, UDP_NO_CHECK6_RX, 1);  // Adapters send no UDP checksum.
  }
  if (first) steering.attach(fd());
  const sockaddr_storage name = address_.name_of(address(), kRocePort);
  return bind(fd(), reinterpret_cast<const sockaddr*>(&name), sizeof name) == 0;
}

bool UdpSocket::send(const os::Address& destination, uint8_t traffic_class, Bytes bytes,
                     size_t segment) {
  sockaddr_storage name = address_.name_of(destination, kRocePort);
  iovec data{const_cast<std::byte*>(bytes.data()), bytes.size()};
  Control control;
  msghdr message{&name, sizeof(sockaddr_in6), &data, 1, control.bytes.data()};
  const bool several = bytes.size() > segment;
  if (several) append(message, IPPROTO_UDP, UDP_SEGMENT, static_cast<uint16_t>(segment));
  if (traffic_class != 0) {
    append(message, address().is_v4() ? IPPROTO_IP : IPPROTO_IPV6,
           address().is_v4() ? IP_TOS : IPV6_TCLASS, int{traffic_class});
  }
  for (int tries = 0; tries < 3; ++tries) {
    if (transfer(SYS_sendmsg, fd(), message, 0) >= 0) return true;
    if (errno == EAGAIN) {
      const os::NoCancel no_cancel;
      pollfd room{fd(), POLLOUT};
      if (poll(&room, 1, kLongestWaitMs) <= 0) break;
    } else if (errno == EIO && several) {
      segments_ = false;  // The interface cannot compute checksums, which GSO needs.
      break;
    } else {
      // This may be the ICMP error of an earlier packet, which fails one call.
      errors_wait_ = true;
    }
  }
  return false;
}

UdpSocket::Received UdpSocket::receive(std::span<std::byte> buffer, RxBatch& batch) {
  if (errors_wait_) return Received::kErrors;
  RecvmsgBuffer got(fd(), buffer, 0);
  if (got.size < 0) return errno == EAGAIN ? Received::kNothing : Received::kErrors;
  const auto size = static_cast<size_t>(got.size);
  // ip(7) gives this as a byte, and RFC 3542 as an int.
  const auto traffic_class = static_cast<uint8_t>(
      address().is_v4() ? find_control<uint8_t>(got.message, IPPROTO_IP, IP_TOS).value_or(0)
                        : find_control<int>(got.message, IPPROTO_IPV6, IPV6_TCLASS).value_or(0));
  batch = {
      {os::Address::from(got.other_end()).value_or(os::Address()), address(),
       os::port_of(got.other_end()), traffic_class},
      buffer.first(size),
      static_cast<size_t>(find_control<int>(got.message, IPPROTO_UDP, UDP_GRO).value_or(size))};
  return Received::kBatch;
}

bool UdpSocket::receive_bounce(std::span<std::byte> buffer, RxBatch& batch) {
  errors_wait_ = false;
  RecvmsgBuffer got(fd(), buffer, MSG_ERRQUEUE);
  if (got.size < 0) return false;
  const auto error = address().is_v4()
                         ? find_control<sock_extended_err>(got.message, IPPROTO_IP, IP_RECVERR)
                         : find_control<sock_extended_err>(got.message, IPPROTO_IPV6, IPV6_RECVERR);
  const bool closed = error && error->ee_errno == ECONNREFUSED;
  batch = {{address(), os::Address::from(got.other_end()).value_or(os::Address())},
           buffer.first(closed ? got.size : 0)};
  return true;
}

}  // namespace hv::roce
