// The queue of a SharedReceiveQueue.
#pragma once

#include "rpma/cq.hpp"

namespace hostverbs::internal {

// An ibv_srq, and its receive CQ if it has one. It never changes, so it needs no lock.
struct Srq {
  Srq(std::shared_ptr<Domain> owner, const SharedReceiveConfig& config);

  std::shared_ptr<Domain> domain;
  uint32_t size;
  uint32_t max_pieces;
  Owned<ibv_srq> srq;
  std::shared_ptr<Cq> rcq;
};

}  // namespace hostverbs::internal
