// hostverbs-trial WAY: for `hostverbs doctor`, which preloads the device. It connects two processes
// as a program would, and says on stderr what failed.
//
//   send      a message arrives
//   mapped    and then an atomic reaches shareable memory while its owner is stopped
//   private   and then a write and a read reach private memory while its owner is stopped
//
// With the owner stopped, only the way in question can serve the request.
#include <netinet/in.h>
#include <rdma/rdma_verbs.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

namespace {

constexpr uint64_t kWord = 0x686f737476657262;
constexpr size_t kBytes = 4096;

// Ends the process without releasing anything, since each process exists for only one trial.
[[noreturn]] void fail(const char* step, const char* reason) {
  std::fprintf(stderr, "%s: %s\n", step, reason);
  _exit(1);
}

void require(bool passed, const char* step) {
  if (!passed) fail(step, std::strerror(errno));
}

// What the target tells the requester.
struct TargetInfo {
  sockaddr_in listener;
  uint64_t address;
  uint32_t rkey;
};

rdma_cm_id* make_id() {
  rdma_cm_id* id = nullptr;
  require(rdma_create_id(nullptr, &id, nullptr, RDMA_PS_TCP) == 0, "rdma_create_id");
  return id;
}

void add_qp(rdma_cm_id* id) {
  ibv_qp_init_attr attributes{.cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
  require(rdma_create_qp(id, nullptr, &attributes) == 0, "rdma_create_qp");
}

ibv_mr* register_page(ibv_pd* pd, bool shareable) {
  const int file = shareable ? memfd_create("hostverbs-trial", MFD_CLOEXEC) : -1;
  require(!shareable || (file >= 0 && ftruncate(file, kBytes) == 0), "memfd_create");
  void* page = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                    shareable ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS, file, 0);
  require(page != MAP_FAILED, "mmap");
  ibv_mr* region = ibv_reg_mr(pd, page, kBytes,
                              IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                  IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC);
  require(region != nullptr, "ibv_reg_mr");
  return region;
}

uint64_t& word_of(const ibv_mr* region) { return *static_cast<uint64_t*>(region->addr); }

void check(const ibv_wc& completion, const char* step) {
  if (completion.status != IBV_WC_SUCCESS) fail(step, ibv_wc_status_str(completion.status));
}

void be_target(int requester, bool shareable) {
  rdma_cm_id* listener = make_id();
  sockaddr_in any_port{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  require(rdma_bind_addr(listener, reinterpret_cast<sockaddr*>(&any_port)) == 0, "rdma_bind_addr");
  require(rdma_listen(listener, 1) == 0, "rdma_listen");
  ibv_mr* region = register_page(listener->pd, shareable);
  const TargetInfo offer{listener->route.addr.src_sin, reinterpret_cast<uintptr_t>(region->addr),
                         region->rkey};
  require(write(requester, &offer, sizeof offer) == sizeof offer, "write");

  rdma_cm_id* id = nullptr;
  require(rdma_get_request(listener, &id) == 0, "rdma_get_request");
  add_qp(id);
  require(rdma_post_recv(id, nullptr, region->addr, sizeof kWord, region) == 0, "ibv_post_recv");
  require(rdma_accept(id, nullptr) == 0, "rdma_accept");
  ibv_wc completion{};
  require(rdma_get_recv_comp(id, &completion) == 1, "ibv_get_cq_event");
  check(completion, "a receive");
  if (word_of(region) != kWord) fail("a receive", "the message has changed");
  // Stop only after the requester has its send's CQE, which may need this process to run.
  char sent = 0;
  require(read(requester, &sent, 1) == 1, "read");
  raise(SIGSTOP);
}

// Posts a one-sided WR that must complete while the target is stopped. The requester executes the
// WR itself, so the limit is a number of polls, and a busy machine cannot cause a false failure.
void execute_alone(rdma_cm_id* id, const ibv_mr* region, const TargetInfo& offer,
                   ibv_wr_opcode opcode, const char* step) {
  constexpr int kPolls = 200;
  ibv_sge bytes{reinterpret_cast<uintptr_t>(region->addr), sizeof kWord, region->lkey};
  ibv_send_wr request{.sg_list = &bytes, .num_sge = 1, .opcode = opcode};
  if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    request.wr.atomic = {offer.address, 1, 0, offer.rkey};
  } else {
    request.wr.rdma = {offer.address, offer.rkey};
  }
  ibv_send_wr* refused = nullptr;
  require((errno = ibv_post_send(id->qp, &request, &refused)) == 0, "ibv_post_send");
  ibv_wc completion{};
  for (int polls = 0; ibv_poll_cq(id->send_cq, 1, &completion) != 1; usleep(500)) {
    if (++polls == kPolls) fail(step, "it waits for the memory's owner");
  }
  check(completion, step);
}

void be_requester(int target, int parent, std::string_view way) {
  TargetInfo offer{};
  require(read(target, &offer, sizeof offer) == sizeof offer, "read");
  rdma_cm_id* id = make_id();
  require(rdma_resolve_addr(id, nullptr, reinterpret_cast<sockaddr*>(&offer.listener), 0) == 0,
          "rdma_resolve_addr");
  require(rdma_resolve_route(id, 0) == 0, "rdma_resolve_route");
  add_qp(id);
  ibv_mr* region = register_page(id->pd, false);
  require(rdma_connect(id, nullptr) == 0, "rdma_connect");
  word_of(region) = kWord;
  require(rdma_post_send(id, nullptr, region->addr, sizeof kWord, region, 0) == 0, "ibv_post_send");
  ibv_wc completion{};
  require(rdma_get_send_comp(id, &completion) == 1, "ibv_get_cq_event");
  check(completion, "a send");
  char signal = 0;
  require(write(target, &signal, 1) == 1, "write");
  require(read(parent, &signal, 1) == 1, "read");

  if (way == "mapped") {
    word_of(region) = 0;
    execute_alone(id, region, offer, IBV_WR_ATOMIC_FETCH_AND_ADD, "an atomic");
    if (word_of(region) != kWord) fail("an atomic", "it fetched another value");
  } else if (way == "private") {
    word_of(region) = ~kWord;
    execute_alone(id, region, offer, IBV_WR_RDMA_WRITE, "a write");
    word_of(region) = 0;
    execute_alone(id, region, offer, IBV_WR_RDMA_READ, "a read");
    if (word_of(region) != ~kWord) fail("a read", "it did not find what was written");
  }
}

template <class Role>
pid_t start(Role role) {
  const pid_t parent = getpid();
  const pid_t child = fork();
  require(child >= 0, "fork");
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() == parent) role();
  _exit(0);
}

}  // namespace

// The target and the requester are siblings, because Yama lets a parent reach its child even where
// two peers cannot reach each other.
int main(int count, char** arguments) {
  if (count != 2) fail("usage", "hostverbs-trial send|mapped|private");
  const std::string_view way = arguments[1];
  std::array<int, 2> between{};
  std::array<int, 2> target_has_stopped{};
  require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, between.data()) == 0, "socketpair");
  require(pipe(target_has_stopped.data()) == 0, "pipe");
  const pid_t target = start([&] { be_target(between[0], way == "mapped"); });
  start([&] { be_requester(between[1], target_has_stopped[0], way); });

  int status = 0;
  for (pid_t child = 0; (child = waitpid(-1, &status, WUNTRACED)) > 0 && WIFSTOPPED(status);) {
    if (child == target) require(write(target_has_stopped[1], "", 1) == 1, "write");
  }
  if (WIFSIGNALED(status))
    std::fprintf(stderr, "killed by SIG%s\n", sigabbrev_np(WTERMSIG(status)));
  // The other child ends with this process.
  _exit(status == 0 ? 0 : 1);
}
