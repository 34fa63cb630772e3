// The client writes into the server's memory, and reads what the server had left there.
//
//   hello server 127.0.0.1 7204
//   hello client 127.0.0.1 7204
#include <cstdio>
#include <hostverbs/rpma.hpp>

using namespace hostverbs::rpma;

// A line from the server, and a line from the client.
std::array<std::array<char, 64>, 2> lines;

void server(const char* address, const char* port) {
  const Peer peer(address, Side::kLocal);
  const LocalRegion region(peer, as_writable_bytes(std::span(lines)),
                           Usage::kReadSource | Usage::kWriteDestination);
  lines[0] = {"Hello from the server"};
  Listener listener(peer, address, port);
  std::printf("Listening on port %d\n", listener.port());
  std::fflush(stdout);

  Connection connection = *listener.next();
  connection.establish(connection.offer(region));
  connection.next_event();  // The client does all the work, and then disconnects.
  std::printf("%.64s\n", lines[1].data());
}

void client(const char* address, const char* port) {
  const Peer peer(address, Side::kRemote);
  const LocalRegion region(peer, as_writable_bytes(std::span(lines)),
                           Usage::kReadDestination | Usage::kWriteSource);
  lines[1] = {"Hello from the client"};
  Connection connection(peer, address, port);
  connection.establish();
  const auto remote = RemoteRegion::from_offer(connection.private_data());

  connection.write(remote.span(64, 64), region.span(64, 64), kQuiet).or_throw();
  connection.read(region.span(0, 64), remote.span(0, 64)).or_throw();
  const Completion done = *connection.cq().next();
  if (!done.ok()) throw std::runtime_error(ibv_wc_status_str(done.status));
  std::printf("%.64s\n", lines[0].data());
  connection.disconnect();
}

int main(int argc, char** argv) try {
  const std::string role = argc == 4 ? argv[1] : "";
  if (role != "server" && role != "client") {
    throw std::runtime_error("usage: hello server|client ADDRESS PORT");
  }
  (role == "server" ? server : client)(argv[2], argv[3]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
