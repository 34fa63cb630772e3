// Protection domains, and the thread and parent domains that extend them.
#pragma once

#include "verbs/context.hpp"

namespace hv::verbs {

// The program's promise that one thread at a time uses some objects. It needs no code here, since a
// queue's lock becomes biased to its only thread anyway.
class ThreadDomain : public ibv_td, public Object {
 public:
  using Struct = ibv_td;
  static constexpr const char* kKind = "td";

  explicit ThreadDomain(Context& opened) : ibv_td{opened.handle()}, Object(opened, kKind) {}
};

// Nothing in it changes after its construction, so it needs no lock.
class Pd : public ibv_pd, public Object {
 public:
  using Struct = ibv_pd;
  static constexpr const char* kKind = "pd";

  explicit Pd(Context& opened);
  // A parent domain, which has the handle of the PD that it extends.
  Pd(Context& opened, const ibv_parent_domain_init_attr& attr);

  [[nodiscard]] uint32_t number() const { return extended_ ? extended_->number() : *number_; }
  [[nodiscard]] bool is_parent() const { return extended_ != nullptr; }
  // The allocator for send queues: the parent domain's, if it has one. Other queues must be in the
  // segment. Call it, and free what it gives, under the control mutex, which it releases meanwhile.
  queue::Allocator allocator();

 private:
  std::optional<PooledNumber> number_;
  Hold<Pd> extended_;
  Hold<ThreadDomain> threads_;
  ibv_parent_domain_init_attr parent_{};
};

}  // namespace hv::verbs
