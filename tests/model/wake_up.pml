// Waking a program that sleeps on a completion channel: src/queue/arming.hpp, CqRing::wake(),
// src/verbs/channel.*, and arm(), disarm(), wake() and attend() in src/verbs/cq.cpp.
//
// Names are those of the C++. A step has at most one access that races with another process, and
// memory is sequentially consistent; what holds the channel's mutex is one step. Spin tries every
// schedule, so also those in which a sender takes no further step: no assertion may count on one.
// The owner may also find sender 0 dead at any point.

// How many CQEs each sender publishes, and how often the program arms the CQ.
#ifndef CQES_0
#define CQES_0 1
#endif
#ifndef CQES_1
#define CQES_1 1
#endif
#ifndef ARMS
#define ARMS 2
#endif
// What the program arms the CQ for. Only sender 1's CQEs are solicited.
#ifndef WANTED
#define WANTED ANY
#endif
// Whether a parked CQE keeps the arming's position back, so that senders of CQEs that have been
// taken in still find the event due.
#ifndef PARKED
#define PARKED 0
#endif
// Stands for Channel::kBits. There are so few that they run out.
#define BITS 3

#define NO 0
#define SOLICITED 1
#define ANY 2
#define FIRING 3
#define FIRED 4

// The arming word.
#define arming_of(position, serial, bit, state) \
  ((position) << 9 | (serial) << 5 | (bit) << 3 | (state))
#define state_of(word) ((word) & 7)
#define bit_of(word) ((word) >> 3 & 3)
#define position_of(word) ((word) >> 9)
#define in_state(word, state) ((word) & ~7 | (state))
#define armed(word) (state_of(word) == SOLICITED || state_of(word) == ANY)
#define wants(word, solicited) \
  (state_of(word) == ANY || (state_of(word) == SOLICITED && (solicited)))
#define has(set, member) ((set) >> (member) & 1)

// Shared memory. completion_ring.pml checks the ring, so here a CQE is published in one step.
short arming;
short woken_for;
byte tail;
byte solicited_cqes;  // By position.

// The kernel's.
byte eventfd;
bool wake_up;  // A wake-up waits in the owner's socket.

// The CQ's, under its lock.
bool locked;
bool may_be_armed;
byte head;
byte arm_serial;

// The channel's. The sets are of bits.
byte lent = 1;
byte expected;
byte due;
bool signalled;
byte queue;

// Only for the checks.
bool dead;
bool asleep;
byte added;      // Bits that have been added, and not yet taken in.
byte armed_at;   // The tail when ibv_req_notify_cq last returned.
byte announced;  // By position: CQEs whose senders have returned from wake(), or are known dead.
byte cqes_of_0;
hidden byte each;

inline add_to_eventfd(one) {
  // A bit that was added twice would carry into another.
  assert(has(lent, one) && !has(added, one));
  added = added | 1 << one; eventfd = eventfd | 1 << one
}

// Senders

#define is_due (wants(seen, me == 1) && position >= position_of(seen))
#ifdef TRUST_FIRING
#define needs_wake_up is_due
#else
#define needs_wake_up (is_due || state_of(seen) == FIRING)
#endif

// CqRing::wake()
inline wake_owner() {
  seen = arming;
  if
  :: is_due && bit_of(seen) != 0 ->
     if
#ifdef FIRE_WITHOUT_CAS
     :: d_step { seen = in_state(seen, FIRING); arming = seen };
#else
     :: d_step { arming != seen -> seen = arming }
     :: d_step { arming == seen -> seen = in_state(seen, FIRING); arming = seen };
#endif
        d_step { add_to_eventfd(bit_of(seen)) };
        d_step { arming = (arming == seen -> in_state(seen, FIRED) : arming); seen = 0 }
     fi
  :: skip  // Perhaps it does not have the eventfd.
  fi;
  if
  :: needs_wake_up && woken_for != seen ->
#ifdef MARK_BEFORE_WAKE_UP
     woken_for = seen; wake_up = true
#else
     wake_up = true; woken_for = seen
#endif
  :: else
  fi
}

// Process 0 is sender 0.
active [2] proctype Sender() provided (_pid != 0 || !dead) {
  byte me = _pid, left = (_pid == 0 -> CQES_0 : CQES_1), position;
  short seen;

end:
  do
  :: d_step {
       left > 0 ->
       left--; position = tail; tail++;
       solicited_cqes = solicited_cqes | me << position;
       cqes_of_0 = cqes_of_0 | (1 - me) << position
     };
     wake_owner();
     d_step { announced = announced | 1 << position; position = 0; seen = 0 }
  od
}

// The channel

inline signal_queue() {
  if
  :: queue > 0 && !signalled -> signalled = true; add_to_eventfd(0)
  :: else
  fi
}

inline take_in(bits) {
  signalled = signalled && !has(bits, 0);
  for (each : 1 .. BITS - 1) { queue = queue + has(bits & lent, each) };
  lent = lent & ~bits | 1; expected = expected & ~bits; due = due & ~bits; added = added & ~bits
}

// The CQ

// Leaves in `was` what the CQ was still armed for.
inline disarm() {
  if
  :: d_step { may_be_armed -> may_be_armed = false; before = arming; arming = 0 };
     d_step {
       if
       :: state_of(before) == FIRING ->
#if defined(RETURN_CLAIMED_BIT)
          lent = lent & ~(1 << bit_of(before));
#elif !defined(AWAIT_BIT_FOR_EVER)
          // expect_bit()
          due = due | (lent & ~expected & 1 << bit_of(before));
          expected = expected | (lent & 1 << bit_of(before));
#endif
          was = NO
       :: armed(before) -> lent = lent & ~(1 << bit_of(before)) | 1; was = state_of(before)
       :: else -> was = NO
       fi;
       before = 0
     }
  :: else
  fi
}

inline rearm() {
  if
  :: d_step {
       was != NO ->
       may_be_armed = true; arm_serial++; assert(arm_serial < 16);
       before = (!has(lent, 1) -> 1 : (!has(lent, 2) -> 2 : 0));  // lend_bit()
       lent = lent | 1 << before
     };
     d_step {
       arming = arming_of((PARKED -> 0 : head), arm_serial, before, was);
       before = 0; was = NO
     }
  :: else
  fi
}

inline absorb() {
  do
  :: head < tail ->
     if  // Cq::wake()
     :: may_be_armed && (!armed(arming) || wants(arming, has(solicited_cqes, head))) ->
        disarm();
        d_step { queue = queue + (was != NO); signal_queue(); was = NO; head++ }  // raise()
     :: d_step { else -> head++ }
     fi
  :: else -> break
  od;
  skip
}

active proctype Program() {
  byte arms, was, bits;
  short before;

  do
  :: d_step { arms < ARMS && !locked -> locked = true; arms++ };  // Cq::arm()
     absorb(); disarm(); was = (was > WANTED -> was : WANTED); rearm(); absorb();
     d_step { locked = false; armed_at = tail };
     if
     :: d_step { !locked -> locked = true }; absorb(); locked = false  // Cq::poll()
     :: skip
     fi;
     do  // Channel::next_event()
     :: asleep = true;
end:    d_step { eventfd != 0 -> bits = eventfd; eventfd = 0; asleep = false };
        atomic {
          d_step { take_in(bits); bits = 0 };
          if
          :: d_step { queue > 0 -> queue--; signal_queue() }; break
          :: else
          fi
        }
     od
  :: arms == ARMS -> break
  od
}

inline attend() {
  d_step { !locked -> locked = true };
  absorb();
#ifndef KEEP_ARMING
  disarm(); rearm();
#endif
#ifndef ABSORB_ONCE
  absorb();
#endif
  locked = false
}

#define no_event_due ((announced & (WANTED == ANY -> 255 : solicited_cqes)) >> armed_at == 0)

active proctype Background() {
  byte was;
  short before;

  do
  :: d_step { wake_up -> wake_up = false }; attend()
  // Background::forget_peer()
  :: d_step { !dead -> dead = true; announced = announced | cqes_of_0 }; attend()
  :: d_step {  // Channel::attend()
       due != 0 ->
       take_in(eventfd); eventfd = 0;
       queue = queue + has(due, 1) + has(due, 2); due = 0;
       signal_queue()
     }
  // No wake-up is lost: a program whose event is due sleeps only while something is on its way.
  :: d_step { assert(!asleep || eventfd != 0 || wake_up || due != 0 || no_event_due) }
  od
}
