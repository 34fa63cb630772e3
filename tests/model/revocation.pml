// Revoking a key that peers are using: the hazard pointers of src/shm/hazard.hpp, with the
// translation cache of src/transport/local/fast_path.*. cancellation.pml has the requesters that a
// grace period leaves behind.
//
// Names are those of the C++. A step has at most one access that races with another process, and
// memory is sequentially consistent, as those accesses are. Two threads of one peer share a table
// of hazard records, and their process may die while it holds one. The owner deregisters region 0,
// registers other memory in its entry, and deregisters that too. Region 1 stays.

#define RECORDS 2
// How many uses a record counts before it wraps: far fewer than in the C++.
#define USES 2

// How many requests each thread makes.
#ifndef FIRST
#define FIRST 2
#endif
#ifndef SECOND
#define SECOND 1
#endif

#define NONE 255
// Keys 0 and 2 differ only in their tags.
#define index_of(key) ((key) % 2)

typedef HazardRecord {
  byte uses;  // These three are one word.
  bool busy;
  byte key;
}

// The peer's segment.
HazardRecord records[RECORDS];
byte used;

// The owner's segment.
bool live[2] = true;
byte rkey[2];
byte epoch;

// Only for the checks.
bool dead;
bool freed[3];  // Deregistration has returned, so the bytes are the program's again.

// Requesters

inline take_hazard(shown) {
  do
  :: d_step { if :: used <= hint -> used = hint + 1 :: else fi };
     if
     :: atomic {  // The compare-and-swap.
          !records[hint].busy -> records[hint].busy = true; records[hint].key = shown; break
        }
     :: d_step { records[hint].busy -> hint = (hint + 1) % RECORDS }
     fi
  od;
  skip
}

inline drop_hazard() {
  d_step {
    records[hint].busy = false; records[hint].key = 0;
    records[hint].uses = (records[hint].uses + 1) % USES;
    wanted = 0; seen = 0; valid = false
  }
}

inline resolve() {
  valid = live[index_of(wanted)];
  valid = valid && rkey[index_of(wanted)] == wanted
}

inline check_and_execute() {
#ifndef READ_EPOCH_LATE
  seen = epoch;
#endif
#ifdef CHECK_BEFORE_SHOWING
  resolve(); records[hint].key = wanted;
#else
  records[hint].key = wanted; resolve();  // Hazard::use()
#endif
  if
  :: valid ->
     assert(!freed[wanted]);  // The copy.
#ifdef READ_EPOCH_LATE
     seen = epoch;
#endif
     d_step { since = seen; cached = wanted }
  :: else
  fi
}

proctype Requester(byte requests) provided (!dead) {
  byte hint, wanted, seen, since, cached = NONE;
  bool valid;

  do
  :: atomic { requests > 0 -> requests--; if :: wanted = 0 :: wanted = 1 :: wanted = 2 fi };
     if
     :: cached == wanted ->  // The fast path.
        take_hazard(wanted);
        if
        :: since == epoch -> assert(!freed[wanted])
        :: else -> cached = NONE
        fi
     :: take_hazard(1); check_and_execute()  // A send learns its key under the hazard pointer.
     fi;
     drop_hazard()
  :: requests == 0 -> break
  od
}

// The owner

#define concerns (records[i].busy && index_of(records[i].key) == 0)

inline deregister(ended) {
  live[0] = false;
#ifndef KEEP_EPOCH
  epoch++;
#endif
  records_used = used;
  do
  :: i < records_used ->
     if
     :: d_step { concerns -> first = records[i].uses };
        if
        :: records[i].uses != first || !concerns
        :: dead = true
        fi
     :: !concerns
     fi;
     d_step { i++; first = 0 }
  :: atomic { else -> i = 0; records_used = 0; break }
  od;
  rkey[0] = NONE;
  freed[ended] = true
}

active proctype Owner() {
  byte i, first, records_used;

  atomic { rkey[1] = 1; run Requester(FIRST); run Requester(SECOND) };
  deregister(0);
  rkey[0] = 2; live[0] = true;
  deregister(2);
end:
  do :: dead od  // So that requesters that have died do not count as a deadlock.
}
