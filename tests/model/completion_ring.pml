// The CQ ring of src/queue/cq_ring.hpp and completion_ring.*, with two producers.
//
// Names are those of the C++. A step has at most one access that races with another process, and
// memory is sequentially consistent. Spin tries every schedule, so also those in which a producer
// takes no further step: no assertion may count on one. An overrun only makes producers stop, so it
// needs no flag here. The owner may also find producer 0 dead at any point.
//
// Variables are cleared after use, which keeps the number of states down.

#ifndef SIZE
#define SIZE 2
#endif
// How many CQEs each producer and the owner add.
#ifndef CQES_0
#define CQES_0 2
#endif
#ifndef CQES_1
#define CQES_1 2
#endif
#ifndef PUSHES
#define PUSHES 0
#endif

// Whether producer 0 may die.
#ifndef KILLS
#define KILLS 1
#endif

#define ALL 255
#define entry(at) entries[(at) % SIZE]
#define claimed(at) (entry(at).position == (at))
#define is_ready(at) (entry(at).ready_lap == (at) / SIZE)
#define cqe_of(producer, serial) (2 * (serial) + (producer))

typedef Entry {
  byte position;  // These four are the claim word.
  byte token;
  bool parked;
  bool voided;
  byte ready_lap;
  byte cqe;  // 0 once read, so that overwriting shows.
}

// Shared memory.
Entry entries[SIZE];
byte tail = SIZE;
byte limit = 2 * SIZE;
byte lazy_limit = 2 * SIZE - SIZE / 4;

// The owner's. Of its private queue only the length matters here.
byte head = SIZE;
byte count;
byte parked[SIZE];
byte parked_token[SIZE];
byte parked_count;

// Only for the checks.
bool dead;
byte published[2];
byte absorbed[2];
byte held;     // Claimed or pushed, and not yet polled.
byte freeing;  // Polled or forgotten by a call that has not yet raised the limit.
byte pushes;
bool has_parked;

// A parked CQE stops counting once its void is passed, and a claim can race with push() for the
// last place. Each lets one more CQE in, for which the private queue has room.
#define CAPACITY (SIZE + has_parked + (pushes > 0))

// Producers

inline guess() {
  seen_position = position - SIZE; seen_token = token; seen_parked = false; seen_voided = false
}

// Where the C++ gives up, this may also look again.
inline has_room() {
  if
  :: position < lazy_limit
  :: else ->
     do
     :: position < limit -> break
     :: d_step { position >= limit -> assert(held + freeing >= SIZE) }  // No overrun is early.
     od
  fi
}

inline claim() {
  atomic { position = tail; guess() };
  do
  :: has_room();
     if
     :: d_step {  // The compare-and-swap.
          entry(position).position == seen_position && entry(position).token == seen_token &&
          entry(position).parked == seen_parked && entry(position).voided == seen_voided ->
#ifdef REUSE_PARKED_SLOTS
          seen_parked = false;
#endif
          entry(position).position = position; entry(position).token = token;
          entry(position).parked = seen_parked; entry(position).voided = seen_parked;
          held = held + !seen_parked;
          assert(seen_parked || held <= CAPACITY)
        };
        atomic {
          tail = position + 1;
          if
          :: seen_parked -> position++; guess()
          :: else -> guess(); break
          fi
        }
     :: atomic {
          else ->
          seen_position = entry(position).position; seen_token = entry(position).token;
          seen_parked = entry(position).parked; seen_voided = entry(position).voided;
          if
          :: seen_position >= position -> position = seen_position + 1; guess()
          :: else
          fi
        }
     fi
  od
}

// Process 1 is producer 0.
proctype Producer(byte me; byte cqes) provided (_pid != 1 || !dead) {
  byte token = me + 1;
  byte position, seen_position, seen_token;
  bool seen_parked, seen_voided;

  do
  :: claim();
     atomic {
       assert(entry(position).cqe == 0);  // Nothing is overwritten.
       entry(position).cqe = cqe_of(me, published[me] + 1)
     };
     atomic {  // publish()
       entry(position).ready_lap = position / SIZE;
       published[me]++;
       position = SIZE; guess();
       if :: published[me] == cqes -> goto end :: else fi
     }
  od;
end:
}

// The owner

#define new_limit (head + SIZE - count)
#define lazy_is_off (new_limit < lazy_limit || new_limit - lazy_limit > SIZE / 2)

inline publish_limit() {
  if
  :: d_step { lazy_is_off -> lazy_limit = new_limit - SIZE / 4 };
     d_step { limit = new_limit; freeing = 0 }
  :: d_step { !lazy_is_off -> limit = new_limit; freeing = 0 }
  fi
}

inline take(at) {
  producer = entry(at).cqe % 2;
  absorbed[producer]++;
  // Whole, once, and in its producer's order.
  assert(entry(at).cqe == cqe_of(producer, absorbed[producer]));
  assert(absorbed[producer] <= published[producer] && count < 2 * SIZE);
  entry(at).cqe = 0; producer = 0;
  count++
}

inline erase_parked() {
  parked_count--;
  for (j : i .. parked_count - 1) {
    parked[j] = parked[j + 1]; parked_token[j] = parked_token[j + 1]
  };
  parked[parked_count] = 0; parked_token[parked_count] = 0; j = 0
}

inline next_position() {
  head++; i = 0; ready = false; looked = false
}

inline begin_absorb(wanted) {
  most = wanted; last = head + SIZE; due[0] = published[0]; due[1] = published[1]
}

inline end_absorb() {
  // Nothing that was published is lost, or held up by a producer that has stopped.
  assert(most == 0 || (absorbed[0] >= due[0] && absorbed[1] >= due[1]));
  most = 0; last = 0; i = 0; looked = false; due[0] = 0; due[1] = 0
}

#define unparking (looked && i < parked_count)
#define at_head (looked && i == parked_count)

// One turn of the C++ loop is several turns of this one.
inline absorb() {
  do
  :: d_step { !looked && head < last && most > 0 -> ready = is_ready(head); looked = true }
  :: atomic { !looked && (head == last || most == 0) -> end_absorb(); break }
  // unpark()
  :: d_step { unparking && !is_ready(parked[i]) -> i++ }
  :: unparking && is_ready(parked[i]) ->
     d_step { take(parked[i]); entry(parked[i]).parked = false; erase_parked(); most = ALL }
  :: d_step { at_head && ready -> take(head); most = most - (most != ALL); next_position() }
  // pass_over_head() and park()
  :: atomic { at_head && !ready && !claimed(head) -> end_absorb(); break }
  :: d_step { at_head && !ready && claimed(head) && entry(head).voided -> next_position() }
  :: at_head && !ready && claimed(head) && !entry(head).voided ->
     atomic { if :: !claimed(head + 1) -> end_absorb(); break :: else fi };
     d_step {
       entry(head).parked = true;
       parked[parked_count] = head; parked_token[parked_count] = entry(head).token;
       parked_count++; has_parked = true;
       next_position()
     }
  od;
  publish_limit()
}

// The first part of poll(), for one CQE. The rest is absorb() and pop().
inline poll_directly() {
  if
  :: d_step { is_ready(head) -> take(head); count--; held--; freeing++; head++ }
  :: else
  fi;
  publish_limit()
}

inline push() {
  if
  :: d_step { count >= SIZE || claimed(new_limit - 1) -> assert(held >= SIZE) }
  :: atomic { else -> assert(held < CAPACITY); count++; held++; pushes++ };
     publish_limit()
  fi
}

// Frees what producer 0, whose token is 1, had claimed.
inline forget() {
  do
  :: atomic { i == parked_count -> i = head; break }
  :: d_step { i < parked_count && parked_token[i] != 1 -> i++ }
  :: d_step {
       i < parked_count && parked_token[i] == 1 ->
       entry(parked[i]).parked = false; entry(parked[i]).cqe = 0; held--; freeing++;
       erase_parked()
     }
  od;
  do
  :: i < head + SIZE && claimed(i) ->
     d_step {
       // Its claim and its lap no longer change, so reading them is no step.
       if
       :: entry(i).token == 1 && !is_ready(i) && !entry(i).voided ->
          entry(i).voided = true; entry(i).cqe = 0; held--; freeing++
       :: else
       fi;
       i++
     }
  :: atomic { else -> i = 0; break }
  od
}

#define idle (count == 0 && parked_count == 0 && entry(head).position < head)

// The calls are those of Cq::poll(), absorb(), complete() and forget().
active proctype Owner() {
  byte most, last, i, j, producer, due[2];
  bool looked, ready;

  atomic { run Producer(0, CQES_0); run Producer(1, CQES_1) };
  do
  :: d_step { idle -> assert(absorbed[0] == published[0] && absorbed[1] == published[1]) }
  :: count == 0 && parked_count == 0 -> poll_directly()
  :: d_step { !idle -> begin_absorb(1) };
     absorb();
     d_step { freeing = (count > 0); count = count - freeing; held = held - freeing };
     publish_limit()
  :: d_step { begin_absorb(ALL) }; absorb()
  :: pushes < PUSHES -> push()
  :: d_step { KILLS && !dead -> dead = true; begin_absorb(ALL) };
     absorb(); forget(); atomic { begin_absorb(ALL) }; absorb()
  od
}
