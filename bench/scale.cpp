// bench_scale measures how costs grow from a tenth of the scale that hostverbs supports to all of
// it, and bench_scale idle only the memory of an idle QP. Each line that it prints is a name from
// figures.txt, and a value.
#include <fmt/format.h>

#include <array>
#include <atomic>
#include <deque>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "node.hpp"

namespace {

using bench::Clock;
using bench::fresh_pages;
using bench::nanoseconds_since;
using bench::Node;
using namespace std::chrono_literals;

constexpr size_t kQps = 10'000;
constexpr size_t kRegions = 100'000;
constexpr size_t kProcesses = 64;
constexpr size_t kSmall = 256;

struct Cost {
  double time;     // Of setting up.
  double memory;   // In bytes.
  double latency;  // Of one send and its receive afterwards.
};

// Our share of the pages that we map, so that the sum over processes counts each page once.
double memory_in_use() {
  std::ifstream lines("/proc/self/smaps_rollup");
  double sum = 0;
  for (std::string word; lines >> word;) {
    if (double kib = 0; (word == "Pss_Anon:" || word == "Pss_Shmem:") && lines >> kib) sum += kib;
  }
  return sum * 1024;
}

std::array<ibv_qp*, 2> connected_pair(const Node& node) {
  const std::array pair{node.make_qp(), node.make_qp()};
  Node::connect(pair[0], pair[1]->qp_num);
  Node::connect(pair[1], pair[0]->qp_num);
  return pair;
}

// Both ends on one CPU, so that the cache-line floor, which varies between runs, plays no part.
double busy_latency(Node& node) {
  const auto [sender, receiver] = connected_pair(node);
  const ibv_mr* region = node.messages(fresh_pages(getpagesize()));
  return bench::nanoseconds_per_step(2000, [&, from = sender, to = receiver](size_t, unsigned) {
    Node::receive(to, region, 8, 1);
    Node::send(from, region, 8);
    for (int i = 0; i < 2; ++i) node.next();
  });
}

// Each measurement gets a new process.
template <class Work>
auto apart(Work work) {
  const auto result = bench::map_shared<decltype(work())>();
  bench::Child([&] { *result = work(); }).await_success();
  return *result;
}

Cost cost_of(auto set_up) {
  Node node;
  connected_pair(node);  // The first also introduces the process to itself.
  const double before = memory_in_use();
  const auto start = Clock::now();
  set_up(node);
  return {nanoseconds_since(start), memory_in_use() - before, busy_latency(node)};
}

Cost of_qps(size_t count) {
  return cost_of([&](const Node& node) {
    for (size_t made = 0; made < count; made += 2) connected_pair(node);
  });
}

Cost of_regions(size_t count) {
  std::vector<char> bytes(count * kSmall, 1);
  return cost_of([&](const Node& node) {
    for (size_t i = 0; i < count; ++i) (void)node.expose({&bytes[i * kSmall], kSmall});
  });
}

// One process connects to all the others, and each sends it a message.
Cost of_processes(size_t count) {
  struct Desk {
    std::atomic<uint32_t> own_qp;
    std::atomic<uint32_t> hub_qp;
    std::atomic<double> memory;
  };
  const auto board = bench::map_shared<std::array<Desk, kProcesses>>();
  const auto desks = std::span(*board).first(count - 1);
  const auto await = [](const auto& word) {
    while (word == 0) std::this_thread::sleep_for(1ms);
    return word.load();
  };
  const auto start = Clock::now();
  std::deque<bench::Child> others;
  for (Desk& desk : desks) {
    others.emplace_back([&] {
      Node node(bench::Waiting::kSleep);
      ibv_qp* qp = node.make_qp();
      desk.own_qp = qp->qp_num;
      Node::connect(qp, await(desk.hub_qp));
      Node::send(qp, node.messages(fresh_pages(getpagesize())), 8);
      node.next();
      desk.memory = memory_in_use();
      pause();
    });
  }
  Node hub(bench::Waiting::kSleep);
  const ibv_mr* region = hub.messages(fresh_pages(getpagesize()));
  for (Desk& desk : desks) {
    ibv_qp* qp = hub.make_qp();
    Node::connect(qp, await(desk.own_qp));
    Node::receive(qp, region, 8);
    desk.hub_qp = qp->qp_num;
  }
  for (size_t i = 0; i < desks.size(); ++i) hub.next();
  Cost cost{nanoseconds_since(start), memory_in_use(), 0};
  for (const Desk& desk : desks) cost.memory += await(desk.memory);
  cost.latency = busy_latency(hub);
  return cost;
}

void print_growth(const char* name, size_t count, Cost (*measure)(size_t)) {
  const size_t tenth = (count + 9) / 10;
  const Cost few = apart([&] { return measure(tenth); });
  const Cost all = apart([&] { return measure(count); });
  fmt::print("{0}_ms {1}\n{0}_time {2}\n{0}_memory {3}\n{0}_latency {4}\n", name, all.time / 1e6,
             all.time / few.time, all.memory / few.memory, all.latency / few.latency);
}

}  // namespace

int main(int argc, char** argv) try {
  setvbuf(stdout, nullptr, _IONBF, 0);  // Or a child would print it again.
  if (argc > 1) {
    if (std::string_view(argv[1]) != "idle")
      throw std::invalid_argument("usage: bench_scale [idle]");
    fmt::print("qp_bytes {}\n", apart([] { return of_qps(kQps); }).memory / kQps);
    return 0;
  }
  print_growth("qps", kQps, of_qps);
  print_growth("regions", kRegions, of_regions);
  print_growth("processes", kProcesses, of_processes);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "bench_scale: {}\n", error.what());
  return 1;
}
