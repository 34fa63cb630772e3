// bench_incast SENDERS prints how many megabytes a second that many processes together write into
// one, on the wire. Each keeps 16 writes of 64 KiB in flight, and sleeps until one completes.
#include <fmt/format.h>
#include <rdma/rdma_verbs.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <deque>
#include <string>
#include <thread>

#include "tools.hpp"

namespace {

using bench::require;
using namespace std::chrono_literals;

constexpr uint32_t kDepth = 16;
alignas(4096) std::array<char, 64 << 10> buffer;

// Shared by all the processes.
struct Board {
  std::atomic<uint16_t> port;  // Publishes the key.
  uint32_t rkey;
  std::atomic<uint64_t> bytes;
};

rdma_cm_id* endpoint(int flags, uint16_t port) {
  const rdma_addrinfo hints{.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
  rdma_addrinfo* address = nullptr;
  require(rdma_getaddrinfo("127.0.0.1", std::to_string(port).c_str(), &hints, &address) == 0,
          "rdma_getaddrinfo");
  ibv_qp_init_attr attributes{.cap = {kDepth, 1, 1, 1}, .sq_sig_all = 1};
  rdma_cm_id* id = nullptr;
  require(rdma_create_ep(&id, address, nullptr, &attributes) == 0, "rdma_create_ep");
  rdma_freeaddrinfo(address);
  return id;
}

[[noreturn]] void send(Board& board) {
  while (board.port == 0) std::this_thread::sleep_for(1ms);
  rdma_cm_id* id = endpoint(0, board.port);
  buffer.fill(1);
  ibv_mr* region = rdma_reg_msgs(id, buffer.data(), buffer.size());
  require(region != nullptr && rdma_connect(id, nullptr) == 0, "rdma_connect");
  for (uint64_t posted = 1;; ++posted) {
    // A forked process has the buffer at the same address.
    require(rdma_post_write(id, nullptr, buffer.data(), buffer.size(), region, 0,
                            reinterpret_cast<uintptr_t>(buffer.data()), board.rkey) == 0,
            "rdma_post_write");
    if (posted < kDepth) continue;
    ibv_wc wc{};
    require(rdma_get_send_comp(id, &wc) == 1, "rdma_get_send_comp");
    if (wc.status != IBV_WC_SUCCESS) throw std::runtime_error(ibv_wc_status_str(wc.status));
    board.bytes += buffer.size();
  }
}

void accept_all(Board& board, int senders) {
  rdma_cm_id* listener = endpoint(RAI_PASSIVE, 0);
  const ibv_mr* region = rdma_reg_write(listener, buffer.data(), buffer.size());
  require(region != nullptr && rdma_listen(listener, senders) == 0, "rdma_listen");
  board.rkey = region->rkey;
  board.port = ntohs(rdma_get_src_port(listener));
  for (int i = 0; i < senders; ++i) {
    rdma_cm_id* id = nullptr;
    require(rdma_get_request(listener, &id) == 0 && rdma_accept(id, nullptr) == 0, "rdma_accept");
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const int count = argc == 2 ? std::stoi(argv[1]) : 0;
  if (count <= 0) throw std::invalid_argument("usage: bench_incast SENDERS");
  setenv("HOSTVERBS_ADDRESS", "127.0.0.1", 1);
  setenv("HOSTVERBS_WIRE", "1", 1);
  const auto shared = bench::map_shared<Board>();
  Board& board = *shared;

  std::deque<bench::Child> senders;
  for (int i = 0; i < count; ++i) senders.emplace_back([&] { send(board); });
  accept_all(board, count);

  std::this_thread::sleep_for(100ms);  // For the windows to find their size.
  const auto start = bench::Clock::now();
  board.bytes = 0;
  std::this_thread::sleep_for(400ms);
  const auto bytes = static_cast<double>(board.bytes);
  fmt::print("{:.0f}\n", 1e3 * bytes / bench::nanoseconds_since(start));
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "bench_incast: {}\n", error.what());
  return 1;
}
