// The receive list of src/queue/receive_list.hpp and receive_queue.*, shared by two consumers.
//
// Names are those of the C++. A step has at most one access that the other side can see, and memory
// is sequentially consistent. Spin tries every schedule, so also those in which a consumer takes no
// further step: no assertion may count on one. The owner may find consumer 0 dead at any point.
// An `exclusive` list has one consumer, which only moves the cursor, so it is left out.

#ifndef DEPTH
#define DEPTH 2
#endif
// Enough to use each WQE again.
#ifndef POSTS
#define POSTS 5
#endif

#define NONE 255

mtype = { UNUSED, FREE, POSTED, TAKEN };

typedef ReceiveWqe {
  mtype state = UNUSED;  // These three are the state word.
  byte ticket;
  byte token;
  byte next;
  byte sge;  // Stands for all that is posted. Here it equals the wr_id.
}

// Shared memory.
ReceiveWqe wqes[DEPTH + 1];
byte cursor_ticket, cursor_index;  // One word.
bool arrived[DEPTH + 1];           // The CQ has a CQE for the WQE.

// The owner's private copy of a WQE. Here each has its ticket too.
typedef PostedWr {
  mtype state = FREE;
  byte ticket;
  byte wr_id;
  byte next;
}
PostedWr wrs[DEPTH + 1];
byte next_ticket;
byte first_free;
byte spare = DEPTH;

// Only for the checks.
bool dead;
byte posts;
byte taken;
byte unreleased;
bool completed[POSTS + 1];
hidden byte walker, steps;

// From the cursor, links lead through what is posted, in order, and the free ones to the spare.
inline check_links() {
  walker = cursor_index;
  for (steps : cursor_ticket .. next_ticket - 1) {
    assert(wqes[walker].ticket == steps && wrs[walker].state == POSTED);
    walker = wqes[walker].next
  };
  assert(walker == first_free);
  for (steps : unreleased .. DEPTH - 1) {
    assert(walker != spare && wrs[walker].state == FREE);
    walker = wqes[walker].next
  };
  assert(walker == spare && wrs[walker].state == FREE)
}

// Consumers

inline advance() {
  next = wqes[index].next;
  d_step {
    if
    :: cursor_ticket == ticket && cursor_index == index ->
       cursor_ticket = ticket + 1; cursor_index = next
    :: else
    fi;
    assert(cursor_ticket > ticket);  // So nobody tries for ever behind a taker that has stopped.
    next = 0
  }
}

#define has_ticket (wqes[index].state != UNUSED && wqes[index].ticket == ticket)

// Leaves 0 in `sge` if nothing is posted.
inline peek() {
  do
  :: d_step { ticket = cursor_ticket; index = cursor_index };
     if
     :: has_ticket && wqes[index].state == POSTED -> sge = wqes[index].sge; break
     :: has_ticket && wqes[index].state == TAKEN -> advance()
     :: d_step { !has_ticket -> was_empty = (taken == next_ticket) };
        atomic {
          if
          :: cursor_ticket == ticket && cursor_index == index ->
             assert(was_empty); was_empty = false; break
          :: else -> was_empty = false
          fi
        }
     fi
  od
}

#ifdef TAKE_WITHOUT_TICKET
#define still_posted (wqes[index].state == POSTED)
#else
#define still_posted (wqes[index].state == POSTED && has_ticket)
#endif

// Process 1 is consumer 0.
proctype Consumer(byte token) provided (_pid != 1 || !dead) {
  byte ticket, index, next, sge;
  bool was_empty;

  do
  :: peek();
     if
     :: d_step {  // take()
          sge != 0 && still_posted ->
          wqes[index].state = TAKEN; wqes[index].token = token;
          // Once, in order, and what peek() read is what was posted.
          assert(ticket == taken && sge == wrs[index].wr_id);
          taken++; sge = 0
        };
        advance();
        d_step { arrived[index] = true; ticket = 0; index = 0 }
     :: atomic { else -> sge = 0; ticket = 0; index = 0 }
     fi
  od
}

// The owner

inline post(id) {
  d_step {
    assert(first_free != spare);
    wrs[first_free].wr_id = id; wqes[first_free].sge = id
  };
  d_step {
    wqes[first_free].state = POSTED; wqes[first_free].ticket = next_ticket;
    wqes[first_free].token = 0;
    wrs[first_free].state = POSTED; wrs[first_free].ticket = next_ticket;
    first_free = wrs[first_free].next; next_ticket++; unreleased++
  }
}

// With complete(), which touches nothing shared.
inline release(released) {
  assert(wrs[released].state == POSTED);
  wrs[released].state = FREE; wrs[released].ticket = 0; wrs[released].wr_id = 0;
  wqes[spare].next = released; wrs[spare].next = released;
  spare = released; unreleased--
}

inline poll(polled) {
  assert(!completed[wrs[polled].wr_id]);
  completed[wrs[polled].wr_id] = true; arrived[polled] = false;
  release(polled)
}

// Finds the posted WQE with the lowest ticket from `oldest` up to `newest`.
inline find_oldest() {
  at = NONE;
  for (steps : 0 .. DEPTH) {
    if
    :: wrs[steps].state == POSTED && wrs[steps].ticket >= oldest &&
       wrs[steps].ticket < newest &&
       (at == NONE || wrs[steps].ticket < wrs[at].ticket) ->
       at = steps
    :: else
    fi
  };
  skip
}

// The C++ absorbs the CQs first, which takes what has arrived out of the posted ones.
inline repost() {
  do
  :: d_step { find_oldest() };
     if
     :: at == NONE || wqes[at].state != TAKEN -> break
     :: at != NONE && wqes[at].state == TAKEN ->
        oldest = wrs[at].ticket + 1;
        if
        :: wqes[at].token == 0 && !arrived[at] ->
           peek();
           atomic { sge = wqes[at].sge; ticket = 0; index = 0; release(at) };
           post(sge); sge = 0
        :: else
        fi
     fi
  od;
  atomic {
    // Nothing stays with the dead.
    for (steps : 0 .. DEPTH) {
      assert(wrs[steps].state == FREE || wqes[steps].state == POSTED ||
             wqes[steps].token != 0 || arrived[steps])
    };
    at = 0; oldest = 0; newest = 0
  }
}

active proctype Owner() {
  byte ticket, index, next, sge, at, oldest, newest;
  bool was_empty;

  atomic {
    for (at : 0 .. DEPTH - 1) { wqes[at].next = at + 1; wrs[at].next = at + 1 };
    at = 0;
    run Consumer(0); run Consumer(1); run Watcher()
  };
  do
  :: d_step { posts < POSTS && unreleased < DEPTH -> posts++ }; post(posts)
  :: atomic {  // In any order.
       select (at : 0 .. DEPTH);
       if
       :: arrived[at] -> poll(at)
       :: else
       fi;
       at = 0
     }
  :: d_step { !dead -> dead = true; newest = next_ticket }; repost()
  od
}

// Looks at every state, and changes none.
proctype Watcher() {
  do
  :: d_step { check_links() }
  od
}
