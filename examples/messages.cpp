// The server squares the numbers that the client sends. Receives have a CQ of their own, so each
// side waits for a message without meeting the completions of its sends.
//
//   messages server 127.0.0.1 7204
//   messages client 127.0.0.1 7204
#include <cinttypes>
#include <cstdio>
#include <hostverbs/rpma.hpp>

using namespace hostverbs::rpma;

constexpr ConnectionConfig kConfig{.rcq_size = 10};

class Mailbox {
 public:
  // A receive is posted before the other side can send.
  Mailbox(const Peer& peer, Connection connection)
      : region_(peer, as_writable_bytes(std::span(numbers_)), Usage::kSend | Usage::kReceive),
        connection_(std::move(connection)) {
    connection_.receive(region_.span(0, 8)).or_throw();
    connection_.establish();
  }

  void send(uint64_t number) {
    numbers_[1] = number;
    connection_.send(region_.span(8, 8)).or_throw();
    await(connection_.cq());
  }

  uint64_t receive() {
    await(connection_.receive_cq());
    const uint64_t number = numbers_[0];
    connection_.receive(region_.span(0, 8)).or_throw();
    return number;
  }

  void await_goodbye() { connection_.next_event(); }

 private:
  static void await(CompletionQueue cq) {
    const Completion done = *cq.next();
    if (!done.ok()) throw std::runtime_error(ibv_wc_status_str(done.status));
  }

  std::array<uint64_t, 2> numbers_{};
  LocalRegion region_;
  Connection connection_;
};

void server(const char* address, const char* port) {
  const Peer peer(address, Side::kLocal);
  Listener listener(peer, address, port);
  std::printf("Listening on port %d\n", listener.port());
  std::fflush(stdout);
  Mailbox mailbox(peer, *listener.next(kConfig));
  while (const uint64_t number = mailbox.receive()) mailbox.send(number * number);
  mailbox.await_goodbye();
}

void client(const char* address, const char* port) {
  const Peer peer(address, Side::kRemote);
  Mailbox mailbox(peer, Connection(peer, address, port, kConfig));
  for (uint64_t number = 1; number <= 12; ++number) {
    mailbox.send(number);
    std::printf("%" PRIu64 " squared is %" PRIu64 "\n", number, mailbox.receive());
  }
  mailbox.send(0);
}

int main(int argc, char** argv) try {
  const std::string role = argc == 4 ? argv[1] : "";
  if (role != "server" && role != "client") {
    throw std::runtime_error("usage: messages server|client ADDRESS PORT");
  }
  (role == "server" ? server : client)(argv[2], argv[3]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
