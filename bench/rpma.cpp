// Times one client's operations through bare verbs, the C++ API, and each librpma.so.0 that is
// named. All four take turns in one process, in rounds of a fraction of a millisecond.
//
//   hostverbs run --address 127.0.0.1 -- bench_rpma OUR_LIBRPMA STOCK_LIBRPMA
#include <dlfcn.h>
#include <librpma.h>
#include <rdma/rdma_cma.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <hostverbs/rpma.hpp>
#include <vector>

#include "tools.hpp"

namespace {

using namespace hostverbs::rpma;
using bench::require;

constexpr const char* kAddress = "127.0.0.1";
constexpr int kRounds = 4001;
constexpr int kOperations = 1000;
constexpr size_t kBytes = 8;

// Whole pages, which the device maps.
alignas(4096) std::array<std::byte, 4096> memory;

[[noreturn]] void serve(int port_pipe) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const Peer peer(kAddress, Side::kLocal);
  const LocalRegion region(peer, memory, Usage::kReadSource | Usage::kWriteDestination);
  Listener listener(peer, kAddress, "0");
  const uint16_t port = listener.port();
  require(write(port_pipe, &port, sizeof port) == sizeof port, "write");
  for (std::vector<Connection> connections;;) {
    if (auto connection = listener.next()) {
      connection->establish(region.descriptor());
      connections.push_back(std::move(*connection));
    }
  }
}

// The clients leave their objects to the end of the process.
class Verbs {
 public:
  explicit Verbs(const char* port) {
    const rdma_addrinfo hints{.ai_port_space = RDMA_PS_TCP};
    rdma_addrinfo* found = nullptr;
    // One CQ for sends and receives, as the libraries have.
    cq_ = ibv_create_cq(find_device(kAddress, Side::kRemote), 20, nullptr, nullptr, 0);
    ibv_qp_init_attr attributes{
        .send_cq = cq_, .recv_cq = cq_, .cap = {10, 10, 1, 1, 8}, .qp_type = IBV_QPT_RC};
    require(rdma_getaddrinfo(kAddress, port, &hints, &found) == 0 &&
                rdma_create_ep(&id_, found, nullptr, &attributes) == 0 &&
                rdma_connect(id_, nullptr) == 0,
            "connecting");
    const auto* data = static_cast<const std::byte*>(id_->event->param.conn.private_data);
    remote_ = RemoteRegion::from_descriptor({data, sizeof(Descriptor)}).span();
    constexpr unsigned kAccess = IBV_ACCESS_LOCAL_WRITE;
    const ibv_mr* mr = ibv_reg_mr(id_->pd, memory.data(), memory.size(), kAccess);
    require(mr != nullptr, "ibv_reg_mr");
    // The requests are filled in once, which is the least that a program can do.
    sge_ = {reinterpret_cast<uintptr_t>(memory.data()), kBytes, mr->lkey};
    request_ = {.sg_list = &sge_, .num_sge = 1};
    request_.wr.rdma = {remote_.address, remote_.key};
  }

  bool post(bool read, bool signal) {
    request_.opcode = read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
    request_.send_flags = signal ? IBV_SEND_SIGNALED : 0;
    ibv_send_wr* refused = nullptr;
    return ibv_post_send(id_->qp, &request_, &refused) == 0;
  }

  bool complete() {
    ibv_wc wc;
    int count = 0;
    while (count == 0) count = ibv_poll_cq(cq_, 1, &wc);
    return count == 1 && wc.status == IBV_WC_SUCCESS;
  }

 private:
  ibv_cq* cq_ = nullptr;
  rdma_cm_id* id_ = nullptr;
  RemoteSpan remote_;
  ibv_sge sge_{};
  ibv_send_wr request_{};
};

class Cxx {
 public:
  explicit Cxx(const char* port) : connection_(peer_, kAddress, port) {
    connection_.establish();
    remote_ = RemoteRegion::from_descriptor(connection_.private_data());
  }

  bool post(bool read, bool signal) {
    const Options options{.report = signal ? Report::kAlways : Report::kOnError};
    const LocalSpan local = region_.span(0, kBytes);
    const RemoteSpan remote = remote_.span(0, kBytes);
    const Posted posted =
        read ? connection_.read(local, remote, options) : connection_.write(remote, local, options);
    return posted.posted;
  }

  bool complete() {
    for (;;) {
      if (const auto done = cq_.poll()) return done->ok();
    }
  }

 private:
  Peer peer_{kAddress, Side::kRemote};
  LocalRegion region_{peer_, memory, Usage::kReadDestination | Usage::kWriteSource};
  Connection connection_;
  CompletionQueue cq_ = connection_.cq();
  RemoteRegion remote_;
};

#define LOAD(name) reinterpret_cast<decltype(&(name))>(dlsym(library_, #name))

// The two libraries have one SONAME, so only their paths tell them apart.
class C {
 public:
  C(const char* path, const char* port) : library_(load(path)) {
    rpma_peer* peer = nullptr;
    rpma_conn_req* request = nullptr;
    rpma_conn_event event{};
    rpma_conn_private_data data{};
    constexpr int kUsage = RPMA_MR_USAGE_READ_DST | RPMA_MR_USAGE_WRITE_SRC;
    require(LOAD(rpma_peer_new)(find_device(kAddress, Side::kRemote), &peer) == 0 &&
                LOAD(rpma_mr_reg)(peer, memory.data(), memory.size(), kUsage, &local_) == 0 &&
                LOAD(rpma_conn_req_new)(peer, kAddress, port, nullptr, &request) == 0 &&
                LOAD(rpma_conn_req_connect)(&request, nullptr, &conn_) == 0 &&
                LOAD(rpma_conn_next_event)(conn_, &event) == 0 &&
                LOAD(rpma_conn_get_private_data)(conn_, &data) == 0 &&
                LOAD(rpma_mr_remote_from_descriptor)(data.ptr, data.len, &remote_) == 0 &&
                LOAD(rpma_conn_get_cq)(conn_, &cq_) == 0,
            "connecting");
  }

  bool post(bool read, bool signal) {
    const int flags = signal ? RPMA_F_COMPLETION_ALWAYS : RPMA_F_COMPLETION_ON_ERROR;
    return (read ? read_(conn_, local_, 0, remote_, 0, kBytes, flags, nullptr)
                 : write_(conn_, remote_, 0, local_, 0, kBytes, flags, nullptr)) == 0;
  }

  bool complete() {
    ibv_wc wc;
    int code = RPMA_E_NO_COMPLETION;
    while (code == RPMA_E_NO_COMPLETION) code = get_wc_(cq_, 1, &wc, nullptr);
    return code == 0 && wc.status == IBV_WC_SUCCESS;
  }

 private:
  static void* load(const char* path) {
    void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) throw std::runtime_error(dlerror());
    return library;
  }

  void* library_;
  decltype(&rpma_read) read_ = LOAD(rpma_read);
  decltype(&rpma_write) write_ = LOAD(rpma_write);
  decltype(&rpma_cq_get_wc) get_wc_ = LOAD(rpma_cq_get_wc);
  rpma_mr_local* local_ = nullptr;
  rpma_mr_remote* remote_ = nullptr;
  rpma_conn* conn_ = nullptr;
  rpma_cq* cq_ = nullptr;
};

struct Row {
  const char* name;
  bool read;
  int batch;  // The last of each asks for a completion.
};

// Nanoseconds per operation.
template <class Client>
[[gnu::noinline]] double time_round(Client& client, Row row) {
  const auto start = bench::Clock::now();
  for (int done = 0; done < kOperations; done += row.batch) {
    for (int i = 1; i <= row.batch; ++i) {
      if (!client.post(row.read, i == row.batch)) throw std::runtime_error("posting failed");
    }
    if (!client.complete()) throw std::runtime_error("an operation failed");
  }
  return bench::nanoseconds_since(start) / kOperations;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("usage: bench_rpma OUR_LIBRPMA STOCK_LIBRPMA");
  std::array<int, 2> ends{};
  require(pipe(ends.data()) == 0, "pipe");
  if (fork() == 0) serve(ends[1]);
  close(ends[1]);
  uint16_t number = 0;
  if (read(ends[0], &number, sizeof number) <= 0) throw std::runtime_error("the server failed");
  const std::string port = std::to_string(number);

  Verbs verbs(port.c_str());
  Cxx cxx(port.c_str());
  C ours(argv[1], port.c_str());
  C stock(argv[2], port.c_str());
  std::printf("%-16s %8s %8s %8s %8s\n", "ns/operation", "verbs", "C++", "our C", "stock C");
  for (const Row row : {Row{"write", false, 1}, {"read", true, 1}, {"8 writes", false, 8}}) {
    std::array<std::array<double, kRounds>, 4> times{};
    for (int round = 0; round < kRounds; ++round) {
      times[0][round] = time_round(verbs, row);
      times[1][round] = time_round(cxx, row);
      times[2][round] = time_round(ours, row);
      times[3][round] = time_round(stock, row);
    }
    for (auto& column : times) std::ranges::sort(column);
    // A virtual CPU has its core to itself only now and then, which the first percentile shows.
    for (const auto& [name, rank] : {std::pair{"p1", kRounds / 100}, {"median", kRounds / 2}}) {
      std::printf("%-9s %-6s", row.name, name);
      for (const auto& column : times) std::printf(" %8.1f", column[rank]);
      std::printf("\n");
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
