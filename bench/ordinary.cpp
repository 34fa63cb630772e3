// bench_ordinary heap|sleep|srq|crowd measures what programs do and perftest does not. Each line
// that it prints is a name from figures.txt, and the nanoseconds per message over all processes.
#include <fmt/format.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <deque>
#include <string_view>
#include <thread>
#include <vector>

#include "node.hpp"

namespace {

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

template <class T>
T await(const std::atomic<T>& word) {
  while (!word) std::this_thread::sleep_for(100us);
  return word;
}

// Runs `work(board, index)`, which never returns, in that many processes. Two get a CPU each.
void measure(std::string_view name, size_t processes, auto work) {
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
  if (messages == 0) throw std::runtime_error(fmt::format("{}: no message arrived", name));
  fmt::print("{} {:.0f}\n", name, time / static_cast<double>(messages));
  fflush(stdout);
}

struct Game {
  uint32_t bytes = 8;
  bool from_malloc = false;
  Waiting waiting = Waiting::kSpin;
};

std::span<char> allocate(const Game& game) {
  const size_t page = getpagesize();
  const size_t size = game.from_malloc ? game.bytes : (game.bytes + page - 1) / page * page;
  void* bytes = game.from_malloc ? malloc(size) : aligned_alloc(page, size);
  require(bytes != nullptr, "malloc");
  return {static_cast<char*>(std::memset(bytes, 1, size)), size};
}

// Each process has a second thread, and plays with its neighbour.
void ping_pong(std::string_view name, size_t pairs, Game game) {
  measure(name, 2 * pairs, [&](Board& board, size_t index) {
    std::thread(pause).detach();
    Node node(game.waiting);
    const ibv_mr* out = node.messages(allocate(game));
    const ibv_mr* in = node.messages(allocate(game));
    ibv_qp* qp = node.make_qp();
    board[index].qps[0] = qp->qp_num;
    Node::connect(qp, await(board[index ^ 1].qps[0]));
    for (int i = 0; i < 2; ++i) Node::receive(qp, in, game.bytes);
    board[index].ready = true;
    await(board[index ^ 1].ready);
    if (index % 2 == 0) Node::send(qp, out, game.bytes);
    for (;; board[index].count()) {
      node.next_receive();
      Node::send(qp, out, game.bytes);
      Node::receive(qp, in, game.bytes);
    }
  });
}

// The floor of a ping-pong that sleeps: one wake-up a message.
void ping_pong_by_pipes(std::string_view name, size_t pairs) {
  std::vector<std::array<int, 2>> pipes(2 * pairs);
  for (auto& ends : pipes) require(pipe(ends.data()) == 0, "pipe");
  measure(name, 2 * pairs, [&](Board& board, size_t index) {
    board[index].ready = true;
    char byte = 0;
    for (bool serves = index % 2 == 0;; serves = true, board[index].count()) {
      require(!serves || write(pipes[index ^ 1][1], &byte, 1) == 1, "write");
      require(read(pipes[index][0], &byte, 1) == 1, "read");
    }
  });
}

// Each sender keeps its queue full. All sleep when they have nothing to do.
void into_one_srq(std::string_view name, size_t senders) {
  constexpr uint32_t kBytes = 64;
  constexpr uint32_t kReceives = 512;
  measure(name, senders + 1, [&](Board& board, size_t index) {
    Node node(Waiting::kSleep, kReceives);
    const ibv_mr* region = node.messages(allocate({kBytes * kReceives}));
    ibv_qp* qp = nullptr;
    if (index < senders) {
      qp = node.make_qp();
      board[index].qps[0] = qp->qp_num;
      Node::connect(qp, await(board[senders].qps[index]));
      board[index].ready = true;
      await(board[senders].ready);
      for (uint64_t posted = 1;; ++posted) {
        Node::send(qp, region, kBytes);
        if (posted >= Node::kDepth) node.next();
      }
    }
    ibv_srq* srq = node.make_srq(kReceives);
    for (size_t sender = 0; sender < senders; ++sender) {
      qp = node.make_qp(srq);
      board[index].qps[sender] = qp->qp_num;
      Node::connect(qp, await(board[sender].qps[0]));
    }
    for (uint32_t part = 0; part < kReceives; ++part) Node::receive(qp, region, kBytes, part);
    board[index].ready = true;
    for (;; board[index].count()) Node::receive(qp, region, kBytes, node.next().wr_id);
  });
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string_view row = argc == 2 ? argv[1] : "";
  if (row == "heap") {
    for (const uint32_t bytes : {8, 256, 65536}) {
      ping_pong(fmt::format("pages_{}", bytes), 1, {bytes});
      ping_pong(fmt::format("heap_{}", bytes), 1, {.bytes = bytes, .from_malloc = true});
    }
  } else if (row == "sleep") {
    ping_pong("sleep", 1, {.waiting = Waiting::kSleep});
    ping_pong_by_pipes("sleep_floor", 1);
  } else if (row == "srq") {
    into_one_srq("srq_one", 1);
    into_one_srq("srq_many", kMany);
  } else if (row == "crowd") {
    ping_pong("crowd_spin", kMany, {});
    ping_pong("crowd_sleep", kMany, {.waiting = Waiting::kSleep});
    ping_pong_by_pipes("crowd_floor", kMany);
  } else {
    throw std::invalid_argument("usage: bench_ordinary heap|sleep|srq|crowd");
  }
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "bench_ordinary: {}\n", error.what());
  return 1;
}
