#include "rpma/srq.hpp"

#include "rpma/region.hpp"

namespace hostverbs::internal {

Srq::Srq(std::shared_ptr<Domain> owner, const SharedReceiveConfig& config)
    : domain(std::move(owner)),
      size(config.rq_size),
      max_pieces(Domain::pieces(config.max_pieces, domain->attributes.orig_attr.max_srq_sge)) {
  ibv_srq_init_attr attributes{.attr = {.max_wr = size, .max_sge = max_pieces}};
  srq = own(ibv_create_srq(domain->pd.get(), &attributes), "ibv_create_srq");
  if (config.rcq_size > 0) {
    rcq = std::make_shared<Cq>(std::make_shared<CompChannel>(domain, false), config.rcq_size);
  }
}

}  // namespace hostverbs::internal

namespace hostverbs::rpma {

using namespace internal;

SharedReceiveQueue::SharedReceiveQueue(const Peer& peer, const SharedReceiveConfig& config) {
  state_ = std::make_shared<Srq>(Access::share(peer), config);
}

Posted SharedReceiveQueue::receive(Pieces into, uint64_t context) {
  return post_receive<ibv_post_srq_recv>(state().srq.get(), into, state().max_pieces, context);
}

CompletionQueue SharedReceiveQueue::receive_cq() const {
  return Access::wrap<CompletionQueue>(state().rcq);
}

}  // namespace hostverbs::rpma
