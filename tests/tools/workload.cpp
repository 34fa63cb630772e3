// workload server|client ADDRESS PORT: an ordinary verbs program, for tools to run. Its two sides
// check every kind of request on buffers that come from malloc and go back there, first with one
// thread and then with two.
#include <rdma/rdma_verbs.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <span>
#include <thread>

namespace {

using Word = uint64_t;
using Words = std::span<Word>;

void check(bool good, const char* what) {
  if (good) return;
  std::fprintf(stderr, "failed: %s (errno %d)\n", what, errno);
  _exit(1);
}

void fill(Words words, Word seed) {
  for (Word& word : words) word = seed++;
}

bool holds(Words words, Word seed, Word step = 1) {
  Word wrong = 0;
  for (const Word word : words) wrong |= word ^ seed, seed += step;
  return wrong == 0;
}

template <class T, auto kRelease>
using Owned = std::unique_ptr<T, decltype([](T* object) { kRelease(object); })>;

// Takes over memory from malloc, and registers it.
struct Buffer {
  Buffer(ibv_pd* pd, void* memory, size_t count, unsigned more_access = 0)
      : data(static_cast<Word*>(memory)), words(data.get(), count) {
    check(memory != nullptr, "malloc");
    region.reset(ibv_reg_mr(pd, memory, words.size_bytes(),
                            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC | more_access));
    check(region != nullptr, "ibv_reg_mr");
  }
  [[nodiscard]] uint64_t address() const { return reinterpret_cast<uint64_t>(words.data()); }

  Owned<Word, std::free> data;
  Words words;
  Owned<ibv_mr, ibv_dereg_mr> region;
};

class Connection {
 public:
  Connection(bool server, const char* host, const char* port) {
    const rdma_addrinfo hints{.ai_flags = server ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP};
    rdma_addrinfo* address = nullptr;
    check(rdma_getaddrinfo(host, port, &hints, &address) == 0, "rdma_getaddrinfo");
    ibv_qp_init_attr attr{.cap = {1, 1, 1, 1}, .sq_sig_all = 1};
    check(rdma_create_ep(&id_, address, nullptr, &attr) == 0, "rdma_create_ep");
    rdma_freeaddrinfo(address);
    // It must outlive the request's event, which rdma_accept acknowledges.
    const Owned<rdma_cm_id, rdma_destroy_ep> listener(server ? id_ : nullptr);
    if (server) {
      check(rdma_listen(id_, 1) == 0 && rdma_get_request(id_, &id_) == 0, "rdma_get_request");
    }
    check((server ? rdma_accept : rdma_connect)(id_, nullptr) == 0, "connecting");
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() {
    rdma_disconnect(id_);
    rdma_destroy_ep(id_);
  }

  [[nodiscard]] ibv_pd* pd() const { return id_->pd; }

  // Both sides call it, so it also keeps them in step.
  void exchange(const Buffer& out, const Buffer& in) {
    check(
        rdma_post_recv(id_, nullptr, in.words.data(), in.words.size_bytes(), in.region.get()) == 0,
        "rdma_post_recv");
    execute({.opcode = IBV_WR_SEND}, out);
    ibv_wc wc;
    check(rdma_get_recv_comp(id_, &wc) == 1 && wc.status == IBV_WC_SUCCESS &&
              wc.byte_len == in.words.size_bytes(),
          "a receive");
  }

  void execute(ibv_send_wr wr, const Buffer& local) {
    ibv_sge sge{local.address(), uint32_t(local.words.size_bytes()), local.region->lkey};
    wr.sg_list = &sge;
    wr.num_sge = 1;
    ibv_send_wr* bad = nullptr;
    check(ibv_post_send(id_->qp, &wr, &bad) == 0, "ibv_post_send");
    ibv_wc wc;
    check(rdma_get_send_comp(id_, &wc) == 1, "rdma_get_send_comp");
    check(wc.status == IBV_WC_SUCCESS, ibv_wc_status_str(wc.status));
  }

 private:
  rdma_cm_id* id_ = nullptr;
};

void check_fork(Words words, Word seed) {
  const pid_t child = fork();
  if (child == 0) {
    const bool inherited = holds(words, seed);
    fill(words, 0);
    // Unlike an exit, this leaves no tool to list the parent's blocks as the child's leaks.
    execlp(inherited ? "true" : "false", "true", nullptr);
    _exit(1);
  }
  int status = -1;
  check(child > 0 && waitpid(child, &status, 0) == child && status == 0, "the child's copy");
  check(holds(words, seed), "the parent's copy");
#ifdef __SANITIZE_THREAD__
  // Only an exit shows whether the sanitizer has reported anything in the child.
  const pid_t leaving = fork();
  if (leaving == 0) _exit(0);
  check(leaving > 0 && waitpid(leaving, &status, 0) == leaving && status == 0, "a child's exit");
#endif
}

// `ours` and `theirs` are the seeds of each side's data.
void round(Connection& link, size_t count, Word ours, Word theirs) {
  const auto zeroed = [&](size_t n) { return Buffer(link.pd(), std::calloc(n, sizeof(Word)), n); };
  const Buffer out(link.pd(), std::malloc(count * sizeof(Word)), count);
  const Buffer card = zeroed(2), their_card = zeroed(2), fetched = zeroed(1);
  Buffer in = zeroed(count);
  check(holds(in.words, 0, 0), "calloc's zeros");
  card.words[0] = in.address();
  card.words[1] = in.region->rkey;
  const auto meet = [&] { link.exchange(card, their_card); };

  fill(out.words, ours);
  link.exchange(out, in);
  check(holds(in.words, theirs), "a message");
  meet();
  const uint64_t address = their_card.words[0];
  const auto key = static_cast<uint32_t>(their_card.words[1]);

  fill(out.words, ours + 1);
  link.execute({.opcode = IBV_WR_RDMA_WRITE, .wr = {.rdma = {address, key}}}, out);
  meet();
  check(holds(in.words, theirs + 1), "a write");
  check_fork(in.words, theirs + 1);

  fill(out.words, 0);
  link.execute({.opcode = IBV_WR_RDMA_READ, .wr = {.rdma = {address, key}}}, out);
  check(holds(out.words, ours + 1), "a read");
  meet();

  link.execute({.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .wr = {.atomic = {address, 5, 0, key}}},
               fetched);
  meet();
  check(fetched.words[0] == ours + 1 && in.words[0] == theirs + 6, "an atomic");

  // As under a registration cache, the allocator gets memory back that is still registered.
  in.data.reset();
  const Owned<Word, std::free> successor(static_cast<Word*>(std::calloc(count, sizeof(Word))));
  check(successor && holds({successor.get(), count}, 0, 0), "calloc's zeros after a free");
  fill({successor.get(), count}, ours);
  in.region.reset();
  check(holds({successor.get(), count}, ours), "a freed buffer's successor");
}

// The buffers are never initialized, so valgrind must learn of each write into them.
void receive_on_demand(Connection& link, size_t count) {
  const auto make = [&] {
    return Buffer(link.pd(), std::malloc(count * sizeof(Word)), count, IBV_ACCESS_ON_DEMAND);
  };
  const Buffer out = make(), in = make();
  fill(out.words, count);
  link.exchange(out, in);
  check(holds(in.words, count), "a message into an on-demand region");
}

// Stores to the heap, beside the buffers that are being registered.
void churn(const std::stop_token& stop) {
  for (Word seed = 0; !stop.stop_requested(); ++seed) {
    const size_t count = size_t{1} << seed % 14;
    const auto block = std::make_unique<Word[]>(count);
    fill({block.get(), count}, seed);
    usleep(200);
    check(holds({block.get(), count}, seed), "the other thread's block");
  }
}

}  // namespace

int main(int argc, char** argv) {
  check(argc == 4, "usage: workload server|client ADDRESS PORT");
  const bool server = std::strcmp(argv[1], "server") == 0;
  Connection link(server, argv[2], argv[3]);
  Word seed = 0;
  for (const bool threaded : {false, true}) {
    const std::jthread other = threaded ? std::jthread(churn) : std::jthread();
    for (const size_t count : {3, 3000, 40'000}) {
      seed += Word{1} << 40;
      round(link, count, seed + (Word{server} << 32), seed + (Word{!server} << 32));
      receive_on_demand(link, count);
    }
  }
  std::puts("All results are right");
}
