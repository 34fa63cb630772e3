// bench_floor CPU CPU BYTES local|wire prints two times, in nanoseconds. The first is for a store
// by a process on one CPU to be seen by a process on the other. The second is for the least that
// moves BYTES: a memcpy; or on the wire, half a round trip of UDP, and for more than a packet, a
// TCP stream.
#include <fmt/format.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <string>
#include <vector>

#include "tools.hpp"

namespace {

using bench::kBatches;
using bench::map_shared;
using bench::move_to;
using bench::nanoseconds_per_step;
using bench::require;

constexpr unsigned kTripsPerBatch = 1000;
constexpr size_t kCopiedPerBatch = size_t{8} << 20;
constexpr size_t kPacket = 4096;

// A pair of lines apart, since adjacent lines are prefetched together.
struct alignas(128) Line {
  std::atomic<unsigned> count;
};

// Each batch has lines of its own, because a line's address decides which cache slice serves it.
struct Court {
  std::array<Line, kBatches> ping;
  std::array<Line, kBatches> pong;
};

void await(const Line& line, unsigned count) {
  while (line.count.load(std::memory_order_acquire) != count) {
  }
}

// Half a round trip with one line for each direction, which is what ib_write_lat does.
double line_transfer(int far_cpu, int near_cpu) {
  const auto court = map_shared<Court>();
  move_to(far_cpu);
  const bench::Child child([&] {
    nanoseconds_per_step(kTripsPerBatch, [&](size_t batch, unsigned count) {
      await(court->ping[batch], count);
      court->pong[batch].count.store(count, std::memory_order_release);
    });
  });

  move_to(near_cpu);
  const double round_trip = nanoseconds_per_step(kTripsPerBatch, [&](size_t batch, unsigned count) {
    court->ping[batch].count.store(count, std::memory_order_release);
    await(court->pong[batch], count);
  });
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

// On loopback. It lasts as long as the process.
int bound_socket(int type, sockaddr& name) {
  const int fd = socket(AF_INET, type, 0);
  const sockaddr_in any{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof name;
  require(bind(fd, reinterpret_cast<const sockaddr*>(&any), sizeof any) == 0 &&
              getsockname(fd, &name, &size) == 0,
          "bind");
  return fd;
}

// Spins, as the programs that it is compared with do.
void receive(int fd, std::vector<char>& buffer) {
  for (size_t got = 0; got < buffer.size();) {
    const ssize_t size = recv(fd, &buffer[got], buffer.size() - got, MSG_DONTWAIT);
    require(size > 0 || errno == EAGAIN, "recv");
    got += std::max<ssize_t>(size, 0);
  }
}

double udp_transfer(int far_cpu, int near_cpu, std::vector<char> buffer) {
  std::array<sockaddr, 2> names{};
  const std::array ends{bound_socket(SOCK_DGRAM, names[0]), bound_socket(SOCK_DGRAM, names[1])};
  const auto send_from = [&](size_t end) {
    require(
        sendto(ends[end], buffer.data(), buffer.size(), 0, &names[1 - end], sizeof(sockaddr)) > 0,
        "sendto");
  };
  move_to(far_cpu);
  const bench::Child child([&] {
    for (;; send_from(1)) receive(ends[1], buffer);
  });
  move_to(near_cpu);
  return nanoseconds_per_step(100,
                              [&](size_t /*batch*/, unsigned /*count*/) {
                                send_from(0);
                                receive(ends[0], buffer);
                              }) /
         2;
}

double tcp_stream(int far_cpu, int near_cpu, std::vector<char> buffer) {
  sockaddr name{};
  const int listener = bound_socket(SOCK_STREAM, name);
  require(listen(listener, 1) == 0, "listen");
  move_to(far_cpu);
  const bench::Child child([&] {
    const int fd = socket(AF_INET, SOCK_STREAM, 0);
    require(connect(fd, &name, sizeof name) == 0, "connect");
    while (send(fd, buffer.data(), buffer.size(), 0) > 0) {
    }
  });
  move_to(near_cpu);
  const int fd = accept(listener, nullptr, nullptr);
  return nanoseconds_per_step(kCopiedPerBatch / buffer.size() + 1,
                              [&](size_t /*batch*/, unsigned /*count*/) { receive(fd, buffer); });
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 5) throw std::invalid_argument("usage: bench_floor CPU CPU BYTES local|wire");
  const int far_cpu = std::stoi(argv[1]);
  const int near_cpu = std::stoi(argv[2]);
  const size_t bytes = std::stoul(argv[3]);
  const double line = line_transfer(far_cpu, near_cpu);
  const auto by_socket = bytes <= kPacket ? udp_transfer : tcp_stream;
  const bool local = std::string(argv[4]) == "local";
  fmt::print("{:.1f} {:.1f}\n", line,
             local ? copy(bytes) : by_socket(far_cpu, near_cpu, std::vector<char>(bytes)));
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "bench_floor: {}\n", error.what());
  return 1;
}
