// Message sockets with abstract names, by which the processes of one host find each other. A name
// is free again the moment that its owner dies. No call blocks, and a forked child keeps none.
// A name that begins with '/' is a path instead, which other network namespaces can reach too.
#pragma once

#include <sys/socket.h>

#include <span>
#include <string_view>

#include "os/fd.hpp"

namespace hv::os {

// These three return an empty Fd, with errno set, on failure.
Fd listen_on(std::string_view name);
Fd connect_to(std::string_view name);
Fd accept_from(const Fd& listener);
// True if the socket is bound to a path, whose permissions decide who may connect.
bool has_path(const Fd& socket);

// A socket for datagrams, bound if there is a name. Empty, with errno set, on failure.
Fd datagram_socket(std::string_view name = {});
// A datagram socket that is connected to the socket with that name. Empty, with errno set, on
// failure.
Fd datagram_socket_to(std::string_view name);
// True if a datagram socket is bound to the name. That socket receives nothing.
bool is_bound(std::string_view name);
// The same in one system call, for many names. It connects `asker`, a datagram socket.
bool is_bound(std::string_view name, const Fd& asker);
// False, with errno set, on failure: ECONNREFUSED if nobody has the name.
bool send_datagram(const Fd& socket, std::string_view name, std::span<const std::byte> message);

// Who made the other end, as it was at its connect() or listen(). A failure gives ids that nobody
// has.
ucred credentials(const Fd& socket);

// Whether those credentials are certainly our own user's.
bool is_our_user(const ucred& who);

// These two send and receive a message with its sender's present credentials, which the kernel
// vouches for. A sender that gives none gets ids that nobody has.
bool send_with_credentials(const Fd& socket, std::span<const std::byte> message);
ssize_t receive_with_credentials(const Fd& socket, std::span<std::byte> message, ucred& sender);

// True once the other end is closed.
bool hung_up(const Fd& socket);

// False, with errno set, if the message was not sent. `passed` is a descriptor to go with it.
bool send_message(const Fd& socket, std::span<const std::byte> message, int passed = -1);

// One message in two parts.
bool send_message(const Fd& socket, std::span<const std::byte> head,
                  std::span<const std::byte> body);

// The size of the message, 0 once the other end is closed, or -1 with errno set.
ssize_t receive_message(const Fd& socket, std::span<std::byte> message, Fd* passed = nullptr);

}  // namespace hv::os
