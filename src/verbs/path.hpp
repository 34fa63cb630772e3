// How a send queue hands its WRs to a link.
#pragma once

#include "base/outcome.hpp"

namespace hv::verbs {

// A path's fast path. The caller holds the QP's send lock.
class DirectPoster {
 public:
  // Posts and completes WRs from the head of a list, and returns the first that it declines.
  virtual ibv_send_wr* post(ibv_send_wr* wr) = 0;

 protected:
  ~DirectPoster() = default;
};

// Executes one QP's send WRs on one link. The QP's send lock guards it, so no call waits for long.
class Path {
 public:
  virtual ~Path() = default;
  // Tries the oldest unfinished WR. `asleep` says that the program may not poll, so that only a
  // wake-up or a timer would bring the next try.
  virtual Outcome execute(const ibv_send_wr& wr, bool asleep) = 0;
  // Goes on with the WRs for which execute() gave kPending, and with the WRs behind them.
  virtual void push() {}
  // True while a WR has begun and not finished. A QP in SQD is draining for that long.
  [[nodiscard]] virtual bool has_begun() const { return has_begun_waiting(); }
  // True if the oldest WR is half done, and goes on only through another execute().
  [[nodiscard]] virtual bool has_begun_waiting() const { return false; }
  // The oldest WR will not be tried again, so the path releases whatever it holds for that WR.
  virtual void abandon() {}
  // Drops the reference to a peer process that has died, so that its segment can be unmapped.
  virtual void drop_dead_peer() {}
};

}  // namespace hv::verbs
