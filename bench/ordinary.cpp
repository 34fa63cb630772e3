// bench_ordinary MODE BYTES COUNT measures what programs do and perftest does not, with buffers
// from malloc. It prints the nanoseconds per message, over all processes.
//   spin   COUNT pairs play ping-pong, and poll their CQs
//   sleep  the same, asleep on completion channels
//   pipe   the same with one byte through pipes, whatever BYTES is
//   srq    COUNT senders stream into one SRQ
#include <fmt/format.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <deque>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "node.hpp"

namespace {

using bench::await;
using bench::Node;
using bench::require;
using bench::Waiting;
using namespace std::chrono_literals;

constexpr size_t kMany = 8;
constexpr size_t kMostProcesses = 2 * kMany;

// What a process tells the others. Each word stands alone, so no order between them matters.
struct alignas(128) Desk {
  std::array<std::atomic<uint32_t>, kMany> qps;
  std::atomic<bool> ready;
  std::atomic<uint64_t> received;

  void count() {
    received.store(received.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }
};
using Board = std::array<Desk, kMostProcesses>;

// Runs `work(board, index)`, which never returns, in that many processes. Two get a CPU each.
void measure(size_t processes, auto work) {
  const auto board = bench::map_shared<Board>();
  std::deque<bench::Child> children;
  for (size_t index = 0; index < processes; ++index) {
    children.emplace_back([&] {
      if (processes == 2) bench::move_to(bench::allowed_cpu(index));
      work(*board, index);
    });
  }
  const auto received = [&] {
    uint64_t sum = 0;
    for (const Desk& desk : *board) sum += desk.received;
    return sum;
  };
  for (size_t index = 0; index < processes; ++index) await((*board)[index].ready);
  std::this_thread::sleep_for(20ms);
  const auto start = bench::Clock::now();
  const uint64_t before = received();
  std::this_thread::sleep_for(processes == 2 ? 100ms : 400ms);
  const uint64_t messages = received() - before;
  const double time = bench::nanoseconds_since(start);
  for (const bench::Child& child : children) child.stop();  // Or it would report its peer's death.
  if (messages == 0) throw std::runtime_error("no message arrived");
  fmt::print("{:.1f}\n", time / static_cast<double>(messages));
}

std::span<char> allocate(size_t size) {
  void* bytes = malloc(size);
  require(bytes != nullptr, "malloc");
  return {static_cast<char*>(std::memset(bytes, 1, size)), size};
}

// Each process has a second thread, and plays with its neighbour.
void ping_pong(uint32_t bytes, size_t pairs, Waiting waiting) {
  measure(2 * pairs, [&](Board& board, size_t index) {
    std::thread(pause).detach();
    Node node(waiting);
    const ibv_mr* out = node.messages(allocate(bytes));
    const ibv_mr* in = node.messages(allocate(bytes));
    ibv_qp* qp = node.make_qp();
    board[index].qps[0] = qp->qp_num;
    Node::connect(qp, await(board[index ^ 1].qps[0]));
    for (int i = 0; i < 2; ++i) Node::receive(qp, in, bytes);
    board[index].ready = true;
    await(board[index ^ 1].ready);
    if (index % 2 == 0) Node::send(qp, out, bytes);
    for (;; board[index].count()) {
      node.next_receive();
      Node::send(qp, out, bytes);
      Node::receive(qp, in, bytes);
    }
  });
}

// The floor of a ping-pong that sleeps: one wake-up a message.
void ping_pong_by_pipes(size_t pairs) {
  std::vector<std::array<int, 2>> pipes(2 * pairs);
  for (auto& ends : pipes) require(pipe(ends.data()) == 0, "pipe");
  measure(2 * pairs, [&](Board& board, size_t index) {
    board[index].ready = true;
    char byte = 0;
    for (bool serves = index % 2 == 0;; serves = true, board[index].count()) {
      require(!serves || write(pipes[index ^ 1][1], &byte, 1) == 1, "write");
      require(read(pipes[index][0], &byte, 1) == 1, "read");
    }
  });
}

// Each sender keeps its queue full. All sleep when they have nothing to do.
void into_one_srq(uint32_t bytes, size_t senders) {
  constexpr uint32_t kReceives = 512;
  measure(senders + 1, [&](Board& board, size_t index) {
    Node node(Waiting::kSleep, kReceives);
    const ibv_mr* region = node.messages(allocate(size_t{bytes} * kReceives));
    ibv_qp* qp = nullptr;
    if (index < senders) {
      qp = node.make_qp();
      board[index].qps[0] = qp->qp_num;
      Node::connect(qp, await(board[senders].qps[index]));
      board[index].ready = true;
      await(board[senders].ready);
      for (uint64_t posted = 1;; ++posted) {
        Node::send(qp, region, bytes);
        if (posted >= Node::kDepth) node.next();
      }
    }
    ibv_srq* srq = node.make_srq(kReceives);
    for (size_t sender = 0; sender < senders; ++sender) {
      qp = node.make_qp(srq);
      board[index].qps[sender] = qp->qp_num;
      Node::connect(qp, await(board[sender].qps[0]));
    }
    for (uint32_t part = 0; part < kReceives; ++part) Node::receive(qp, region, bytes, part);
    board[index].ready = true;
    for (;; board[index].count()) Node::receive(qp, region, bytes, node.next().wr_id);
  });
}

}  // namespace

int main(int argc, char** argv) try {
  constexpr const char* kUsage = "usage: bench_ordinary spin|sleep|pipe|srq BYTES 1..8";
  if (argc != 4) throw std::invalid_argument(kUsage);
  const std::string_view mode = argv[1];
  const auto bytes = static_cast<uint32_t>(std::stoul(argv[2]));
  const size_t count = std::stoul(argv[3]);
  if (count == 0 || count > kMany) throw std::invalid_argument(kUsage);
  if (mode == "spin" || mode == "sleep") {
    ping_pong(bytes, count, mode == "spin" ? Waiting::kSpin : Waiting::kSleep);
  } else if (mode == "pipe") {
    ping_pong_by_pipes(count);
  } else if (mode == "srq") {
    into_one_srq(bytes, count);
  } else {
    throw std::invalid_argument(kUsage);
  }
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "bench_ordinary: {}\n", error.what());
  return 1;
}
