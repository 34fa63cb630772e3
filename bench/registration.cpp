// bench_registration times ibv_reg_mr and ibv_dereg_mr of private memory, in a process that has a
// connected peer. Each line that it prints is a name from figures.txt, and the median nanoseconds.
#include <fmt/format.h>

#include <atomic>
#include <cstring>
#include <vector>

#include "node.hpp"

namespace {

using bench::Node;

struct Size {
  const char* name;
  size_t bytes;
  size_t buffers;
  bool resident;
};
constexpr std::array<Size, 5> kSizes{{{"256", 256, 101, true},
                                      {"4k", 4 << 10, 101, true},
                                      {"1m", 1 << 20, 31, true},
                                      {"64m", 64 << 20, 5, true},
                                      {"8g", size_t{8} << 30, 5, false}}};

double median_time(size_t calls, auto call) {
  std::vector<double> times(calls);
  for (size_t i = 0; i < calls; ++i) {
    const auto start = bench::Clock::now();
    call(i);
    times[i] = bench::nanoseconds_since(start);
  }
  std::ranges::sort(times);
  return times[calls / 2];
}

// Each call gets a buffer that was never registered, so that nothing remembered can answer it.
void measure(const Node& node, const Size& size) {
  std::vector<std::span<char>> buffers(size.buffers);
  for (std::span<char>& buffer : buffers) {
    buffer = bench::fresh_pages(size.bytes);
    if (size.resident) std::memset(buffer.data(), 1, buffer.size());
  }
  std::vector<ibv_mr*> regions(size.buffers);
  fmt::print("register_{} {}\n", size.name,
             median_time(size.buffers, [&](size_t i) { regions[i] = node.expose(buffers[i]); }));
  fmt::print("deregister_{} {}\n", size.name, median_time(size.buffers, [&](size_t i) {
               bench::succeeded(ibv_dereg_mr(regions[i]), "ibv_dereg_mr");
             }));
  for (const std::span<char> buffer : buffers) munmap(buffer.data(), buffer.size());
}

// Connects to the process that passes the two words the other way round, and swaps a message.
void greet(Node& node, std::atomic<uint32_t>& own_qp, const std::atomic<uint32_t>& other_qp) {
  const ibv_mr* region = node.messages(bench::fresh_pages(16));
  ibv_qp* qp = node.make_qp();
  own_qp = qp->qp_num;
  Node::connect(qp, bench::await(other_qp));
  Node::receive(qp, region, 8, 1);
  Node::send(qp, region, 8);
  for (int i = 0; i < 2; ++i) node.next();
}

}  // namespace

int main() try {
  const auto qps = bench::map_shared<std::array<std::atomic<uint32_t>, 2>>();
  const bench::Child peer([&] {
    Node node(bench::Waiting::kSleep);
    greet(node, (*qps)[1], (*qps)[0]);
    pause();
  });
  Node node(bench::Waiting::kSleep);
  greet(node, (*qps)[0], (*qps)[1]);
  for (const Size& size : kSizes) measure(node, size);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "bench_registration: {}\n", error.what());
  return 1;
}
