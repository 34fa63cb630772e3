// bench_connect COUNT prints how many connections a second one process makes to another, one after
// the other. Each has an id and a QP made on both sides, and is disconnected and destroyed.
// bench_connect COUNT burst starts them all at once, and prints the milliseconds until the last is
// established.
#include <fmt/format.h>
#include <rdma/rdma_cma.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <string>

#include "tools.hpp"

namespace {

using bench::require;

// The first connection also introduces the two processes to each other.
constexpr int kWarmUp = 20;

class Side {
 public:
  Side() : channel_(rdma_create_event_channel()) {
    require(channel_ != nullptr, "rdma_create_event_channel");
  }

  rdma_cm_id* make_id() {
    rdma_cm_id* id = nullptr;
    require(rdma_create_id(channel_, &id, nullptr, RDMA_PS_TCP) == 0, "rdma_create_id");
    return id;
  }

  void add_qp(rdma_cm_id* id) {
    if (cq_ == nullptr) cq_ = ibv_create_cq(id->verbs, 64, nullptr, nullptr, 0);
    ibv_qp_init_attr attributes{
        .send_cq = cq_, .recv_cq = cq_, .cap = {16, 16, 1, 1}, .qp_type = IBV_QPT_RC};
    require(cq_ != nullptr && rdma_create_qp(id, nullptr, &attributes) == 0, "rdma_create_qp");
  }

  rdma_cm_event next() {
    rdma_cm_event* event = nullptr;
    require(rdma_get_cm_event(channel_, &event) == 0, "rdma_get_cm_event");
    const rdma_cm_event copy = *event;
    rdma_ack_cm_event(event);
    if (copy.status != 0) throw std::runtime_error(rdma_event_str(copy.event));
    return copy;
  }

  void await(rdma_cm_event_type type) {
    while (next().event != type) {
    }
  }

 private:
  rdma_event_channel* channel_;
  ibv_cq* cq_ = nullptr;
};

// Writes its address to `announcement` once it listens.
void serve(int announcement, int count) {
  Side side;
  rdma_cm_id* listener = side.make_id();
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  require(rdma_bind_addr(listener, reinterpret_cast<sockaddr*>(&address)) == 0, "rdma_bind_addr");
  require(rdma_listen(listener, 0) == 0, "rdma_listen");
  require(write(announcement, rdma_get_local_addr(listener), sizeof address) > 0, "write");
  while (count > 0) {
    const rdma_cm_event event = side.next();
    if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
      side.add_qp(event.id);
      require(rdma_accept(event.id, nullptr) == 0, "rdma_accept");
    } else if (event.event == RDMA_CM_EVENT_DISCONNECTED) {
      rdma_destroy_ep(event.id);
      --count;
    }
  }
}

void connect_at_once(Side& side, sockaddr* server, int count) {
  for (int i = 0; i < count; ++i)
    require(rdma_resolve_addr(side.make_id(), nullptr, server, 2000) == 0, "rdma_resolve_addr");
  while (count > 0) {
    const rdma_cm_event event = side.next();
    if (event.event == RDMA_CM_EVENT_ADDR_RESOLVED) {
      require(rdma_resolve_route(event.id, 2000) == 0, "rdma_resolve_route");
    } else if (event.event == RDMA_CM_EVENT_ROUTE_RESOLVED) {
      side.add_qp(event.id);
      require(rdma_connect(event.id, nullptr) == 0, "rdma_connect");
    } else if (event.event == RDMA_CM_EVENT_ESTABLISHED) {
      --count;
    }
  }
}

void connect_and_close(Side& side, sockaddr* server, int count) {
  for (int i = 0; i < count; ++i) {
    rdma_cm_id* id = side.make_id();
    require(rdma_resolve_addr(id, nullptr, server, 2000) == 0, "rdma_resolve_addr");
    side.await(RDMA_CM_EVENT_ADDR_RESOLVED);
    require(rdma_resolve_route(id, 2000) == 0, "rdma_resolve_route");
    side.await(RDMA_CM_EVENT_ROUTE_RESOLVED);
    side.add_qp(id);
    require(rdma_connect(id, nullptr) == 0, "rdma_connect");
    side.await(RDMA_CM_EVENT_ESTABLISHED);
    require(rdma_disconnect(id) == 0, "rdma_disconnect");
    side.await(RDMA_CM_EVENT_DISCONNECTED);
    rdma_destroy_ep(id);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const bool burst = argc == 3 && std::string(argv[2]) == "burst";
  const int count = argc == 2 || burst ? std::stoi(argv[1]) : 0;
  if (count <= 0) throw std::invalid_argument("usage: bench_connect COUNT [burst]");
  setenv("HOSTVERBS_ADDRESS", "127.0.0.1", 1);
  std::array<int, 2> ends{};
  require(pipe(ends.data()) == 0, "pipe");
  const bench::Child server([&] { serve(ends[1], kWarmUp + count); });
  close(ends[1]);
  sockaddr address{};
  if (read(ends[0], &address, sizeof address) <= 0) throw std::runtime_error("the server failed");
  static Side side;
  connect_and_close(side, &address, kWarmUp);
  const auto start = bench::Clock::now();
  (burst ? connect_at_once : connect_and_close)(side, &address, count);
  const double elapsed = bench::nanoseconds_since(start);
  fmt::print("{:.0f}\n", burst ? elapsed / 1e6 : 1e9 * count / elapsed);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "bench_connect: {}\n", error.what());
  return 1;
}
