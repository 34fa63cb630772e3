// Payloads that travel with their CQEs: src/verbs/scatter.*, Consumption in qp_record.hpp,
// src/shm/payload_pool.*, src/os/guarded_copy.* and src/transport/local/payload_log.*.
//
// Names are those of the C++. A step has at most one access that races with another process, and
// memory is sequentially consistent. Spin tries every schedule, so either process stops and resumes
// between any two steps, and /proc may show it stopped whenever it is not inside a system call. The
// requester may die there too. A target that dies is one that takes no further step.
//
// Every receive names the same buffer, and the requester's RDMA writes overlap it.

#ifndef SENDS
#define SENDS 3
#endif
#ifndef CELLS
#define CELLS 2
#endif
#ifndef WRITES
#define WRITES 1
#endif
#ifndef TAKEOVERS
#define TAKEOVERS 2
#endif
// Whether the target may stop waiting for the requester, and cancel its hazard pointer.
#ifndef CANCELS
#define CANCELS 1
#endif

// A copy is a body and a tail.
#define LENGTH 2
// What the buffer holds after a request. A later request leaves a greater value.
#define payload(number) (2 * (number))
#define write_after(number) (2 * (number) + 1)

// The guard's word: kTakingOver, the number of payloads placed, and the takeover's serial number.
#define TAKING_OVER 1
#define placed_in(word) ((word) / 2 % 8)
#define serial_in(word) ((word) / 16)
#define word_for(serial, placed) (16 * (serial) + 2 * (placed))

// The target's segment.
byte word;
bool unguarded;
byte consumed;
byte produced;  // Stands for the CQ ring, which completion_ring.pml checks.
byte cqe_cell[SENDS + 1];
byte cqe_generation[SENDS + 1];
byte cells[CELLS];
byte released[CELLS];

// The requester's hazard record, as in cancellation.pml.
bool uses;
bool busy;
bool system_call;
bool cancelled;
bool iovec;  // It is not null.

// The target's program's.
byte buffer[LENGTH];

// Only for the checks.
bool dead;
bool in_call;
bool preempted;  // The target has been off its processor since it last read the guard's word.
byte polled;

inline put(number, at) {
  assert(polled < number);                                      // Nothing is written after a poll.
  assert(cells[cqe_cell[number]] == number);                    // The cell has not been reused.
  assert(buffer[at] % 2 == 0 || buffer[at] < payload(number));  // No later write is overwritten.
  buffer[at] = payload(number)
}

// The requester

inline take_cancellation() {
  if
  :: cancelled -> cancelled = false; ok = false
  :: else
  fi
}

inline by_system_call(number) {
  iovec = true;
  system_call = true;  // Hazard::begin()
  if
  :: cancelled -> system_call = false; d_step { cancelled = false; ok = false }
  :: else ->
     d_step { in_call = true; ok = iovec };
     d_step { if :: ok -> put(number, 0) :: else fi };
     d_step { if :: ok -> put(number, 1) :: else fi; in_call = false };
     system_call = false;
     if
     :: !ok -> take_cancellation()
     :: else
     fi
  fi
}

inline take_over() {
  d_step {
    placed = placed_in(word);
#ifndef SAME_SERIAL
    mine = word_for(takeovers, placed) + TAKING_OVER;
#else
    mine = word_for(0, placed) + TAKING_OVER;
#endif
    word = mine
  };
  if  // is_stopped()
  :: preempted = true
#ifdef TAKE_FROM_RUNNING
  :: skip
#else
  :: ok = false
#endif
  fi;
#ifndef IGNORE_UNGUARDED
  ok = ok && !unguarded;
#endif
#ifndef KEEP_CONSUMED
  trimmed = (consumed > trimmed -> consumed : trimmed);
#endif
  next = (placed > trimmed -> placed : trimmed) + 1;
  do
  :: ok && next <= produced ->
     by_system_call(next);
     d_step { placed = (ok -> next : placed); next++ }
  :: else -> break
  od;
  atomic {
#ifndef END_BY_STORE
    ok = ok && word == mine;
    word = (word == mine -> word_for(serial_in(mine), placed) : word);
#else
    word = word_for(serial_in(mine), placed);
#endif
    mine = 0; placed = 0; next = 0
  };
  ok = ok && !cancelled
}

inline settle() {
  if
  :: trimmed == produced || consumed >= produced
  :: else ->
     if
     :: d_step { takeovers < TAKEOVERS -> takeovers++ }; take_over()
     :: ok = false
     fi
  fi
}

active proctype Requester() provided (!dead) {
  byte generations[CELLS];
  byte trimmed;  // The log has the payloads after this one.
  byte cell, writes, takeovers, mine, placed, next;
  bool ok;

end:
  do
  :: atomic {  // PayloadPool::take()
       produced < SENDS && released[cell] == generations[cell] ->
       generations[cell]++; cells[cell] = produced + 1
     };
     d_step {
       produced++; cqe_cell[produced] = cell; cqe_generation[produced] = generations[cell];
       cell = (cell + 1) % CELLS
     }
  :: d_step { writes < WRITES && produced > 0 -> busy = true; ok = true };
     take_cancellation();  // Responder::arrive()
     if
     :: ok -> settle()
     :: else
     fi;
     if
     :: ok ->
        d_step { trimmed = produced; writes++; buffer[0] = write_after(produced) };
        buffer[1] = write_after(produced)
     :: else
     fi;
     d_step { busy = false; uses = !uses; ok = false }
  od
}

// The target

// Leaves `over` false at the deadline.
inline await_hazards() {
  d_step { first = uses; over = !busy };
  do
  :: over -> break
  :: !over -> break
  :: d_step { !over && (uses != first || !busy) -> over = true }
  :: d_step { !over && !in_call -> dead = true; over = true }  // Peer::gone()
  // HazardRecord::cancel()
  :: CANCELS && !over && !cancelled -> cancelled = true
  :: CANCELS && !over && cancelled ->
     if
     :: !system_call -> over = true
     :: system_call && !in_call -> iovec = false; over = !in_call
     :: else
     fi
  od;
  first = false
}

inline await_takeover() {
  seen = word;
  do
  :: seen & TAKING_OVER ->
     await_hazards();
     atomic {
       if
       :: over && word == seen ->
#ifndef END_BY_STORE
          word = seen - TAKING_OVER; seen = word;
#endif
          over = false; break
       :: else -> seen = word; over = false
       fi
     }
  :: else -> break
  od;
  skip
}

// CopyGuard::copy(), of the word that was `seen`. It has succeeded if `at` is LENGTH.
inline copy() {
  do
  :: atomic { at == LENGTH -> break }
  :: d_step { at < LENGTH && word == seen -> preempted = false };
     if  // The restartable sequence.
#ifdef NO_RESTART
     :: d_step { put(number, at); at++ }
#else
     :: d_step { !preempted -> put(number, at); at++ }
     :: preempted
#endif
     fi
  :: at < LENGTH ->  // CopyGuard::announce()
     unguarded = true;
     if
     :: word == seen -> do :: d_step { at < LENGTH -> put(number, at); at++ } :: else -> break od
     :: else
     fi;
     unguarded = false;
     break
  :: at < LENGTH && word != seen -> break
  od;
  skip
}

// The first try of Scatter::place() is the same as a turn of place_slowly() that need not wait.
inline place() {
  do
  :: await_takeover();
     if
     :: placed_in(seen) >= number -> break
     :: else
     fi;
     copy();
     atomic { if :: at == LENGTH -> break :: else -> at = 0 fi }
  od;
  atomic { at = 0; seen = 0 }
}

#define release_cell released[cqe_cell[number]] = cqe_generation[number]

active proctype Target() {
  byte number, seen, at;
  bool first, over;

end:
  do
  :: d_step { consumed < produced -> number = consumed + 1 };  // Scatter::consume()
#ifdef RELEASE_EARLY
     release_cell;
#endif
     place();
     consumed = number;
#ifndef POLL_DURING_TAKEOVER
     await_takeover();
#endif
     d_step { release_cell; seen = 0 };
     d_step {
       // The buffer has the CQE's bytes, or those of a later request.
       assert(buffer[0] >= payload(number) && buffer[1] >= payload(number));
       polled = number
     }
  :: dead  // So that a requester that has died does not count as a deadlock.
  od
}
