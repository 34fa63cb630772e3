// What the examples share. main() starts two processes, opens the device in each, and calls the
// example's server() in one and its client() in the other.
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

enum { kBufferBytes = 1 << 16, kDepth = 16, kQkey = 7 };

// What one side tells the other before they connect.
struct Card {
  union ibv_gid gid;
  uint16_t lid;
  uint32_t qpn;
  uint32_t psn;
  uint64_t address;
  uint32_t rkey;
};

// The program's argument, and whether that is "fixed".
extern const char* argument;
extern bool fixed;

// This process's objects: an RC QP in RESET, whose two queues complete on one CQ.
extern struct ibv_context* context;
extern struct ibv_pd* pd;
extern struct ibv_comp_channel* channel;
extern struct ibv_cq* cq;
extern struct ibv_qp* qp;
extern char* buffer;
extern struct ibv_mr* mr;

// An example may change these before the call that reads them.
extern struct ibv_qp_init_attr shape;
extern struct ibv_qp_attr terms;
extern struct Card peer;

void server(void);
void client(void);

// Ends the process with status 1 unless the condition holds.
#define EXPECT(condition) expect(condition, #condition)
void expect(bool holds, const char* condition);

// Both processes call it, and each gets the other's bytes.
void exchange(const void* ours, void* theirs, size_t size);
// Returns once the other process has called it too, or has ended.
void meet(void);
// Replaces `qp` with one of `shape`.
void remake_qp(void);
// Replaces `mr` with a region over the start of `buffer`.
void register_buffer(size_t length, int access);
// Fills in `peer`, and the parts of `terms` that come from it.
void swap_cards(void);
// Applies the `terms` that the step into this state needs.
int move_qp(enum ibv_qp_state state);
// Takes the QP to RTS, and meets the peer. It swaps cards first, unless that has been done.
void connect_qp(void);

// A signaled request between the starts of the two buffers. It lasts until the next is made.
struct ibv_send_wr* request(enum ibv_wr_opcode opcode, uint32_t length);
int post(struct ibv_send_wr* wr);
// For the end of the buffer.
int receive(uint32_t length);
struct ibv_wc completion(void);
// Sleeps for up to 3 s, and tells whether the CQ raised an event.
bool await_event(void);
