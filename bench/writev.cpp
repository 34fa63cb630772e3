// bench_writev BYTES prints the nanoseconds that one process_vm_writev of that size takes. The
// target sleeps and the buffers are page-aligned, so this is the system call at its quickest.
#include <fmt/format.h>
#include <sys/uio.h>

#include <cstring>
#include <string>

#include "tools.hpp"

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: bench_writev BYTES");
  const size_t bytes = std::stoul(argv[1]);
  const iovec from{std::memset(bench::fresh_pages(bytes).data(), 1, bytes), bytes};
  // The forked target has these pages at the same address. The first call faults them in.
  const iovec to{bench::fresh_pages(bytes).data(), bytes};
  const bench::Child target(pause);
  bench::move_to(bench::allowed_cpu(1));
  const size_t calls = std::clamp<size_t>((size_t{8} << 20) / bytes, 1, 500);
  fmt::print("{:.1f}\n", bench::nanoseconds_per_step(calls, [&](size_t, unsigned) {
               const ssize_t written = process_vm_writev(target.pid(), &from, 1, &to, 1, 0);
               bench::require(std::cmp_equal(written, bytes), "process_vm_writev");
             }));
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "bench_writev: {}\n", error.what());
  return 1;
}
