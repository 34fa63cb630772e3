// Taking requests back from the ring of src/shm/request_ring.hpp: RingClient and RingServer in
// src/transport/local/, with src/os/guarded_copy.*.
//
// Names are those of the C++. A step has at most one access that races with another process, and
// memory is sequentially consistent. Spin tries every schedule, so either process stops and resumes
// between any two steps, and /proc may show the target stopped at any of them. The target may die
// there too. A requester that dies is one that takes no further step.
//
// All requests are for the same bytes. They are numbered in the order of their posting, and a
// request that is tried again keeps its number but gets a new sequence number.

// Stands for kMaxPieces.
#define SLOTS 2
#ifndef REQUESTS
#define REQUESTS 3
#endif
#ifndef BATCHES
#define BATCHES 3
#endif

typedef RingRequest {
  byte sequence;
  byte number;  // With `is_atomic`, it stands for the other fields.
  bool is_atomic;
}

// The ring.
byte word;
bool unguarded;
bool serving;
byte served, executed, done, failed;
byte result;
byte receipt;  // Twice a sequence number, plus one while it is in doubt.
bool stored;   // The program counter of a target in doubt: it has made the copy's last store.
RingRequest requests[SLOTS];
#define request(at) requests[(at) % SLOTS]

// Only for the checks.
bool dead;
bool preempted;  // The target has been off its processor since it last read the guard's word.
byte latest;     // The last request that has taken effect.
byte abandoned;  // Requests up to this one have been flushed, and may or may not take effect.

// None passes an earlier one, even one that has failed, and none lands after a later one. None lands
// twice, unless the target has died.
inline take_effect(number) {
  if
  :: number > abandoned ->
     assert(number == latest + 1 || (number == latest && dead));
     latest = number
  :: else
  fi
}

// The requester

inline take_back() {
  if
  :: d_step { taken_back != last -> word = last; taken_back = last; maybe_serving = true }
  :: else
  fi
}

// Sets `last_done` to the copy that has landed, or clears `settled`.
inline read_receipt() {
  last_done = receipt;
  if
  :: last_done % 2 == 0 -> last_done = last_done / 2
  :: else ->
#ifndef IGNORE_PROGRAM_COUNTER
     has_failed = !stored;
#endif
     d_step {
       settled = receipt == last_done; last_done = (has_failed -> 0 : last_done / 2);
       has_failed = false
     }
  fi
}

// Sets `settled` if it gives a value.
inline target_has_left() {
  maybe_serving = serving;
  if
  :: !maybe_serving || dead -> settled = true
  :: maybe_serving ->  // is_stopped()
#ifndef TAKE_FROM_RUNNING
     preempted = true;
#endif
#ifdef IGNORE_UNGUARDED
     settled = true;
#else
     settled = !unguarded;
#endif
#ifndef IGNORE_RECEIPT
     if
     :: settled -> read_receipt()
     :: else
     fi
#endif
  :: maybe_serving
  fi
}

inline settle() {
  if
  :: d_step { done >= last -> last_done = last; settled = true }
  :: else ->
     d_step { has_failed = failed >= next; last_done = 0 };
     if
     :: has_failed || dead -> take_back()
     :: else
     fi;
     if
     :: taken_back == last && has_failed -> settled = true
     :: taken_back == last && !has_failed -> target_has_left()
     :: else
     fi;
     d_step {
       last_done = (executed > last_done -> executed : last_done);
       last_done = (!settled || last_done < next -> next - 1 : last_done);
       assert(last_done <= last)
     }
  fi
}

inline post() {
  d_step { next = last + 1; batches++ };
  do
  :: d_step {
       last + 1 - next < count ->
       last++; request(last).number = finished + 1 + last - next; request(last).is_atomic = atom
     };
     request(last).sequence = last
  :: else -> break
  od;
  skip
}

// RingClient::execute(), and collect() after EINPROGRESS.
inline by_ring() {
  post();
  if
  :: !atom -> take_back()  // The target was not prompt, and the ring is not required.
  :: skip
  fi;
  do
  :: settle();
     if
     :: atomic {
          settled ->
          assert(!atom || last_done < last || result == finished + 1);
          finished = finished + last_done + 1 - next; count = count - (last_done + 1 - next);
          assert(latest >= finished);  // A request that completes has taken effect.
          break
        }
     :: !settled
     :: !settled ->  // abandon()
        take_back();
        atomic {
          finished = finished + count; count = 0; abandoned = finished; latest = finished; break
        }
     fi
  od;
  atomic { settled = false; has_failed = false; last_done = 0; next = 0 }
}

active proctype Requester() {
  byte next, last, taken_back, last_done, finished, count, batches;
  bool maybe_serving, settled, has_failed, atom;

end:
  do
  :: atomic {  // Owner::transfer(), for one atomic or a list of writes.
       finished < REQUESTS && batches < BATCHES ->
       if
       :: count > 0  // These are tried again.
       :: count == 0 -> atom = true; count = 1
       :: count == 0 -> atom = false; count = 1
       :: count == 0 && finished + SLOTS <= REQUESTS -> atom = false; count = SLOTS
       fi
     };
#ifdef REUSE_AT_ONCE
     maybe_serving = false;
#else
     maybe_serving = maybe_serving && serving;  // is_free()
#endif
     if
     :: !maybe_serving -> by_ring()
     :: else
     fi;
     do  // by_system_call()
     :: d_step { count > 0 && !atom -> finished++; count--; take_effect(finished) }
     :: atomic { atom = atom && count > 0; break }
     od
  :: dead = true
  od
}

// The target

// Sets `stopping` unless the request succeeds.
inline execute() {
  d_step { number = request(next).number; atom = request(next).is_atomic };
  if
  :: failed = next; stopping = true  // Its key has been revoked.
  :: atom -> d_step { take_effect(number) }; result = number
  :: !atom ->
     do  // CopyGuard::copy()
     :: receipt = 2 * next + 1;
        d_step { preempted = word != seen };
        if
        :: atomic { !preempted -> take_effect(number); stored = true };
           atomic { receipt = 2 * next; stored = false; break }
        :: preempted -> receipt = 0
        fi
     :: unguarded = true;  // CopyGuard::announce()
        if
        :: word == seen -> d_step { take_effect(number) }; receipt = 2 * next
        :: else -> stopping = true
        fi;
        unguarded = false;
        break
     :: atomic { word != seen -> stopping = true; break }
     od
  fi;
  atomic { executed = (stopping -> executed : next); number = 0; atom = false }
}

#define is_posted (next - first < SLOTS && request(next).sequence == next)

// RingServer::serve(). The server's lock makes the target's threads one.
active proctype Target() provided (!dead) {
  byte seen, first, next, number;
  bool stopping, atom;

  do
  ::
#ifdef READ_WORD_FIRST
     seen = word; serving = true;
#else
     serving = true; seen = word;
#endif
     d_step { first = (served > seen -> served : seen) + 1; next = first };
     if
     :: is_posted ->
#ifndef FORGET_FAILURE
        stopping = failed > seen;
#endif
        do
        :: is_posted ->
           if
           :: !stopping -> execute()
           :: else
           fi;
           next++
        :: else -> break
        od;
        done = executed
     :: else
     fi;
     d_step {
#ifndef FORGET_SERVED
       served = next - 1;
#endif
       serving = false; seen = 0; first = 0; next = 0; stopping = false
     }
  od
}
