// `memory_bugs NAME` runs the function of that name in a client and in its server. memory.sh says
// what the checker must make of each.
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "pair.h"

enum {
  kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
            IBV_ACCESS_REMOTE_ATOMIC,
  kSmall = 100,
  kMappedBytes = 1 << 22,  // malloc gives so long a block a mapping of its own.
};

static bool serving;

static void register_block(size_t size) {
  buffer = calloc(1, size);
  register_buffer(size, kAccess);
}

static void run(enum ibv_wr_opcode opcode, uint32_t length) {
  struct ibv_send_wr* wr = request(opcode, length);
  if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    wr->wr.atomic.compare_add = 1;
    wr->wr.atomic.rkey = peer.rkey;
  }
  EXPECT(post(wr) == 0);
  completion();
}

static void release(void) { free(buffer); }

// The server releases its block, and then the client makes a request on it.
static void use_released_target(size_t size, enum ibv_wr_opcode opcode) {
  if (serving) register_block(size);
  connect_qp();
  if (serving) release();
  meet();
  if (!serving) run(opcode, 8);
}

static void freed_read_source(void) { use_released_target(kBufferBytes, IBV_WR_RDMA_READ); }
static void freed_word(void) { use_released_target(kSmall, IBV_WR_ATOMIC_FETCH_AND_ADD); }
static void freed_mapping(void) { use_released_target(kMappedBytes, IBV_WR_RDMA_WRITE); }

// The buffer lies far from other mappings, so that no other thread's mmap takes its place.
static void unmapped_buffer(void) {
  connect_qp();
  if (serving) return;
  buffer = mmap((void*)0x30000000, kBufferBytes, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  register_buffer(kBufferBytes, IBV_ACCESS_LOCAL_WRITE);
  EXPECT(munmap(buffer, kBufferBytes) == 0);
  receive(8);
}

static void freed_send_buffer(void) {
  connect_qp();
  if (serving) return;
  register_block(kBufferBytes);
  release();
  run(IBV_WR_RDMA_WRITE, 8);
}

// Each side stops its QP, releases a block that a finished request has used, and drains the CQ.
static void free_after_stopping(size_t size) {
  register_block(size);
  connect_qp();
  struct ibv_sge sge = {(uintptr_t)buffer, 8, mr->lkey};
  struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1};
  struct ibv_recv_wr* bad = NULL;
  if (serving) EXPECT(ibv_post_recv(qp, &wr, &bad) == 0);
  meet();
  if (!serving) run(IBV_WR_SEND, 8);
  if (!serving) EXPECT(post(request(IBV_WR_RDMA_WRITE, 8)) == 0);
  meet();
  move_qp(IBV_QPS_ERR);
  meet();
  release();
  completion();
}

static void stopped_first(void) { free_after_stopping(kBufferBytes); }
static void stopped_before_unmapping(void) { free_after_stopping(kMappedBytes); }

static void freed_by_realloc(void) {
  connect_qp();
  if (serving) return;
  register_block(kSmall);
  void* grown = realloc(buffer, kBufferBytes);
  run(IBV_WR_RDMA_WRITE, 8);
  free(grown);
}

static void freed_in_flight(void) {
  connect_qp();
  if (serving) return;
  register_block(kBufferBytes);
  EXPECT(post(request(IBV_WR_RDMA_WRITE, 8)) == 0);
  release();
  completion();
}

// The message overwrites the place where malloc links its free blocks.
static void receive_into_released(bool reuses) {
  connect_qp();
  void* next_owner = NULL;
  if (serving) {
    register_block(kBufferBytes);
    receive(kBufferBytes);
    release();
    if (reuses) next_owner = malloc(kBufferBytes);
  }
  meet();
  if (!serving) memset(buffer, 0xff, 64);
  serving ? (void)completion() : run(IBV_WR_SEND, 64);
  free(next_owner);
}

static void freed_receive(void) { receive_into_released(false); }
static void reused_receive(void) { receive_into_released(true); }

static void freed_twice(void) {
  if (serving) return;
  register_block(kBufferBytes);
  release();
  release();
}

// As a registration cache does, both sides keep a region while blocks come and go beneath it.
static void cache(void) {
  enum { kRounds = 1500 };  // More than the quarantine holds.
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
  const int page = getpagesize();
  struct ibv_mr* regions[kRounds];
  int made = 0;
  connect_qp();
  for (int round = 0; round < kRounds; ++round) {
    const size_t size = 64 + (size_t)round * 97 % 3000;
    buffer = round % 2 ? malloc(size) : aligned_alloc(64, size / 64 * 64);
    int hit = 0;
    while (hit < made && (buffer < (char*)regions[hit]->addr ||
                          buffer + 64 > (char*)regions[hit]->addr + regions[hit]->length))
      ++hit;
    if (hit == made) {
      char* first = buffer - (uintptr_t)buffer % page;
      regions[made++] =
          ibv_reg_mr(pd, first, (buffer + 64 - first + page - 1) / page * page, kAccess);
    }
    EXPECT((mr = regions[hit]) != NULL);
    const struct Card ours = {.address = (uintptr_t)buffer, .rkey = mr->rkey};
    exchange(&ours, &peer, sizeof peer);
    if (!serving) run(round % 3 ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, 64);
    meet();
    release();
  }
  while (made > 0) ibv_dereg_mr(regions[--made]);
}

// A block of the same size comes back at the same address, and is then the program's again.
static void same_address(void) {
  register_block(kBufferBytes);
  connect_qp();
  for (int round = 0; round < 3; ++round) {
    const uintptr_t before = (uintptr_t)buffer;
    release();
    buffer = round % 2 ? malloc(kBufferBytes) : calloc(kBufferBytes, 1);
    EXPECT((uintptr_t)buffer == before);
    if (serving) receive(8);
    meet();
    if (!serving) run(IBV_WR_RDMA_WRITE, kBufferBytes);
    serving ? (void)completion() : run(IBV_WR_SEND, 8);
    meet();
  }
}

// A cache registers whole pages, and so covers a freed block. That block is allocated again, and
// its neighbour is freed while a request uses it.
static void registered_over_freed(void) {
  connect_qp();
  if (serving) return;
  register_block(kSmall);
  char* neighbour = malloc(kSmall);
  const uintptr_t one = (uintptr_t)buffer;
  const uintptr_t other = (uintptr_t)neighbour;
  release();
  const uintptr_t first = one < other ? one : other;
  buffer = (char*)first;
  register_buffer((one < other ? other : one) + kSmall - first, kAccess);
  for (int tries = 0; (uintptr_t)(buffer = malloc(kSmall)) != one; ++tries) EXPECT(tries < 1000);
  EXPECT(post(request(IBV_WR_RDMA_WRITE, 8)) == 0);
  free(neighbour);
  EXPECT(completion().status == IBV_WC_SUCCESS);
}

// Chaos may land the second write first. The QP then fails before the first write has its turn.
static void flushed_relaxed_writes(void) {
  enum { kRounds = 40 };
  register_buffer(kBufferBytes, kAccess | IBV_ACCESS_RELAXED_ORDERING);
  for (int round = 0; round < kRounds; ++round) {
    remake_qp();
    swap_cards();
    memset(buffer, !serving, kBufferBytes);
    connect_qp();
    bool succeeded = false;
    if (!serving) {
      peer.address += 2 * (uintptr_t)round;
      EXPECT(post(request(IBV_WR_RDMA_WRITE, 1)) == 0);
      ++peer.address;
      EXPECT(post(request(IBV_WR_RDMA_WRITE, 1)) == 0);
      // Each round flushes a little later. A poll for no completion only runs the requests.
      for (int polls = 0; polls < round % 4 + 1; ++polls) {
        usleep(100);
        ibv_poll_cq(cq, 0, NULL);
      }
      EXPECT(move_qp(IBV_QPS_ERR) == 0);
      succeeded = completion().status == IBV_WC_SUCCESS;
      completion();
    }
    bool must_have_landed = false;
    exchange(&succeeded, &must_have_landed, sizeof succeeded);
    EXPECT(!must_have_landed || buffer[2 * (size_t)round] == 1);
  }
}

// Each side reuses its one send buffer at once, while the other's messages arrive.
static void duplex(void) {
  enum { kMessages = 8 };
  connect_qp();
  for (int i = 0; i < kMessages; ++i) receive(8);
  meet();
  for (int i = 0; i < kMessages; ++i) {
    ++buffer[0];
    EXPECT(post(request(IBV_WR_SEND, 8)) == 0);
    meet();
  }
  for (int i = 0; i < 2 * kMessages; ++i) completion();
}

// The device itself changes a buffer that is in flight: two atomics share one result buffer.
static void shared_result(void) {
  connect_qp();
  if (serving) return;
  for (int i = 0; i < 8; ++i) {
    struct ibv_send_wr* wr = request(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
    wr->wr.atomic.compare_add = 1;
    wr->wr.atomic.rkey = peer.rkey;
    wr->send_flags |= IBV_SEND_FENCE;
    EXPECT(post(wr) == 0);
  }
  for (int i = 0; i < 8; ++i) completion();
}

// overlong_send() and overlong_message() register more bytes than their heap blocks have.
static void overlong_send(void) {
  connect_qp();
  if (serving) return;
  buffer = calloc(1, kSmall);
  register_buffer(kSmall + 4, kAccess);
  run(IBV_WR_RDMA_WRITE, kSmall + 4);
}

static void overlong_message(void) {
  connect_qp();
  if (serving) {
    buffer = calloc(1, kSmall);
    register_buffer(kSmall + 4, kAccess);
    receive(kSmall + 4);
  }
  meet();
  serving ? (void)completion() : run(IBV_WR_SEND, kSmall + 4);
}

// The poller reads what the poster wrote, and only the WR connects the two threads.
static void* poll_and_read(void* unused) {
  const struct ibv_wc wc = completion();
  EXPECT(*(int*)(uintptr_t)wc.wr_id == 1);
  return unused;
}

static void handed_over(void) {
  static int data;
  connect_qp();
  pthread_t poller;
  pthread_create(&poller, NULL, poll_and_read, NULL);
  data = 1;
  if (serving) {
    struct ibv_recv_wr wr = {.wr_id = (uintptr_t)&data};
    struct ibv_recv_wr* bad = NULL;
    EXPECT(ibv_post_recv(qp, &wr, &bad) == 0);
  }
  meet();
  if (!serving) {
    struct ibv_send_wr* wr = request(IBV_WR_SEND, 0);
    wr->wr_id = (uintptr_t)&data;
    EXPECT(post(wr) == 0);
  }
  if (getenv("RACE")) data = 1;  // After the post, so nothing orders it.
  pthread_join(poller, NULL);
}

static void piled_up_at_close(void) {
  if (serving) return;
  for (int i = 0; i < 120; ++i) EXPECT(ibv_create_cq(context, 1, NULL, NULL, 0) != NULL);
  EXPECT(ibv_close_device(context) == 0);
}

static void run_named(void) {
#define NAMED(function) \
  { #function, function }
  static const struct {
    const char* name;
    void (*run)(void);
  } kAll[] = {NAMED(freed_read_source),
              NAMED(freed_word),
              NAMED(freed_mapping),
              NAMED(unmapped_buffer),
              NAMED(freed_send_buffer),
              NAMED(freed_by_realloc),
              NAMED(freed_in_flight),
              NAMED(freed_receive),
              NAMED(reused_receive),
              NAMED(freed_twice),
              NAMED(cache),
              NAMED(same_address),
              NAMED(duplex),
              NAMED(shared_result),
              NAMED(overlong_send),
              NAMED(overlong_message),
              NAMED(handed_over),
              NAMED(piled_up_at_close),
              NAMED(registered_over_freed),
              NAMED(flushed_relaxed_writes),
              NAMED(stopped_first),
              NAMED(stopped_before_unmapping)};
  size_t i = 0;
  while (strcmp(kAll[i].name, argument) != 0) EXPECT(++i < sizeof kAll / sizeof *kAll);
  kAll[i].run();
}

void server(void) {
  serving = true;
  run_named();
}

void client(void) { run_named(); }
