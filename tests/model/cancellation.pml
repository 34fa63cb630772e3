// Ending a grace period without a requester that is stopped: HazardRecord::cancel() and Hazard in
// src/shm/hazard.hpp, LocalLink::await_hazards(), and Owner::by_mapping() and by_system_call().
//
// Names are those of the C++. A step has at most one access that races with another process, and
// memory is sequentially consistent. Spin tries every schedule, so the requester stops and resumes
// between any two steps, and /proc may show it stopped whenever it is not inside a system call. It
// may die there too. Two threads of the owner deregister regions 0 and 1. Region 2 stays.
//
// It also asserts that an owner never makes a request with a valid key fail.

#ifndef REQUESTS
#define REQUESTS 3
#endif
// How many uses a record counts before it wraps: far fewer than in the C++.
#define USES 2
#define NULL 255

mtype = { NOTHING, SYSTEM_CALL, DIRECT };

// The requester's hazard record.
byte uses;  // These four are its word.
bool busy;
byte key;
mtype touch = NOTHING;
bool cancelled;      // cancelled_at is not 0. The owner may stop waiting at any later step.
byte remote = NULL;  // The region at which the first iovec points.

// The owner's segment.
bool live[3] = true;

// Only for the checks.
bool dead;
bool in_call;
bool freed[3];  // Deregistration has returned, so the bytes are the program's again.

// The requester

inline begin(how) {
#ifdef CHECK_BEFORE_TOUCH
  allowed = !cancelled; touch = how;
#else
  touch = how; allowed = !cancelled;
#endif
  if
  :: allowed
  :: else -> touch = NOTHING; cancelled = false
  fi
}

// Clears `allowed` if it gives true.
inline take_cancellation() {
  if
  :: cancelled -> begin(NOTHING)
  :: else
  fi
}

inline by_mapping() {
  begin(DIRECT);
  if
  :: allowed -> assert(!freed[key]); touch = NOTHING
  :: else
  fi
}

inline by_system_call() {
#ifdef FILL_AFTER_BEGIN
  begin(SYSTEM_CALL); remote = key;
#else
  remote = key; begin(SYSTEM_CALL);
#endif
  if
  :: allowed ->
     d_step { in_call = true; address = remote };
     d_step { assert(address == NULL || !freed[address]); in_call = false };
     touch = NOTHING;
     if
     :: address == NULL ->  // EFAULT
        take_cancellation();
#ifndef TRUST_EFAULT
        allowed = allowed && remote != NULL;
#endif
        assert(!allowed);  // Otherwise a request with a valid key fails, and its QP with it.
     :: else
     fi
  :: else
  fi
}

active proctype Requester() provided (!dead) {
  byte requests, address;
  bool allowed;

  do
  :: atomic {
       requests < REQUESTS ->
       requests++; busy = true; allowed = true;
       if :: key = 0 :: key = 1 :: key = 2 fi
     };
     if
     :: take_cancellation()  // Responder::arrive()
     :: skip                 // The fast path leaves that to begin().
     fi;
     if
     :: allowed && live[key] -> if :: by_mapping() :: by_system_call() fi
     :: else
     fi;
     d_step { busy = false; key = 0; uses = (uses + 1) % USES; allowed = false; address = 0 }
  :: requests == REQUESTS -> break
  od
}

// The owner

#define concerns (busy && key == region)

inline holder_is_stopped() {
  if
  :: !in_call -> over = true
  :: over = false
  fi
}

// Sets `over` if it gives true.
inline cancel() {
  if
  :: !cancelled -> cancelled = true
  :: cancelled ->
     if
     :: touch == NOTHING -> over = true
#ifdef CANCEL_DIRECT
     :: touch != NOTHING ->
#else
     :: touch == DIRECT
     :: touch == SYSTEM_CALL ->
#endif
        holder_is_stopped();
        if
        :: over ->
#ifndef KEEP_IOVEC
           remote = NULL;
#endif
#ifndef LOOK_ONCE
           holder_is_stopped()
#endif
        :: else
        fi
     fi
  fi
}

active [2] proctype Owner() {
  byte region = _pid - 1, first;
  bool over;

  live[region] = false;
  d_step { first = uses; over = !concerns };
  do
  :: over -> break
  :: !over ->
     if
     :: uses != first || !concerns -> break
     :: atomic { !in_call -> dead = true }; break  // Peer::gone()
     :: uses == first && concerns -> cancel()
     fi
  od;
  atomic { freed[region] = true; first = 0; over = false };
end:
  do :: dead od  // So that a requester that has died does not count as a deadlock.
}
