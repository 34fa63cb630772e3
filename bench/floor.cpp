// bench_floor CPU CPU BYTES prints two times that no software can beat, in nanoseconds: for a store
// by a process on one CPU to be seen by a process on the other, and for a memcpy of BYTES.
#include <fmt/format.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstring>
#include <memory>
#include <string>
#include <system_error>

namespace {

constexpr size_t kBatches = 31;
constexpr unsigned kTripsPerBatch = 1000;
constexpr size_t kCopiedPerBatch = size_t{8} << 20;
constexpr unsigned kTimeLimitSeconds = 60;

// A pair of lines apart, since adjacent lines are prefetched together.
struct alignas(128) Line {
  std::atomic<unsigned> count;
};

// Each batch has lines of its own, because a line's address decides which cache slice serves it.
struct Court {
  std::array<Line, kBatches> ping;
  std::array<Line, kBatches> pong;
};

void require(bool passed, const char* step) {
  if (!passed) throw std::system_error(errno, std::generic_category(), step);
}

// Zeroed pages, which a forked child shares.
template <typename T>
auto map_shared(size_t size = sizeof(T)) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  require(pages != MAP_FAILED, "mmap");
  const auto unmap = [size](T* address) { munmap(address, size); };
  return std::unique_ptr<T, decltype(unmap)>(static_cast<T*>(pages), unmap);
}

void move_to(int cpu) {
  cpu_set_t set{};
  CPU_SET(cpu, &set);
  require(sched_setaffinity(0, sizeof set, &set) == 0, "sched_setaffinity");
}

// The median over the batches, which leaves out those that the scheduler interrupted.
double nanoseconds_per_step(size_t steps, auto step) {
  using Clock = std::chrono::steady_clock;
  std::array<std::chrono::duration<double, std::nano>, kBatches> times{};
  for (size_t batch = 0; batch < kBatches; ++batch) {
    const auto start = Clock::now();
    for (unsigned count = 1; count <= steps; ++count) step(batch, count);
    times[batch] = Clock::now() - start;
  }
  std::ranges::sort(times);
  return times[kBatches / 2].count() / static_cast<double>(steps);
}

// The alarm in main bounds this.
void await(const Line& line, unsigned count) {
  while (line.count.load(std::memory_order_acquire) != count) {
  }
}

// Half a round trip with one line for each direction, which is what ib_write_lat does.
double line_transfer(int far_cpu, int near_cpu) {
  const auto court = map_shared<Court>();
  move_to(far_cpu);
  const pid_t child = fork();
  require(child >= 0, "fork");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(kTimeLimitSeconds);
    nanoseconds_per_step(kTripsPerBatch, [&](size_t batch, unsigned count) {
      await(court->ping[batch], count);
      court->pong[batch].count.store(count, std::memory_order_release);
    });
    _exit(0);
  }

  move_to(near_cpu);
  const double round_trip = nanoseconds_per_step(kTripsPerBatch, [&](size_t batch, unsigned count) {
    court->ping[batch].count.store(count, std::memory_order_release);
    await(court->pong[batch], count);
  });
  waitpid(child, nullptr, 0);
  return round_trip / 2;
}

// The same two buffers each time, as the bandwidth tests have.
double copy(size_t bytes) {
  const auto source = map_shared<char>(bytes);
  const auto target = map_shared<char>(bytes);
  std::memset(source.get(), 1, bytes);
  const size_t copies = std::clamp<size_t>(kCopiedPerBatch / bytes, 1, kTripsPerBatch);
  return nanoseconds_per_step(copies, [&](size_t /*batch*/, unsigned /*count*/) {
    std::memcpy(target.get(), source.get(), bytes);
    std::atomic_signal_fence(std::memory_order_seq_cst);  // Keeps the compiler from merging copies.
  });
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw std::invalid_argument("usage: bench_floor CPU CPU BYTES");
  alarm(kTimeLimitSeconds);
  const double line = line_transfer(std::stoi(argv[1]), std::stoi(argv[2]));
  fmt::print("{:.1f} {:.1f}\n", line, copy(std::stoul(argv[3])));
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "bench_floor: {}\n", error.what());
  return 1;
}
