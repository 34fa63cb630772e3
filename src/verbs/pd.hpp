// A protection domain, and the regions and address handles in it.
#pragma once

#include "verbs/device_memory.hpp"

namespace hv::verbs {

// A promise that one thread at a time uses some objects. Their locks are then never contended.
class ThreadDomain : public ibv_td, public Object {
 public:
  using Struct = ibv_td;
  static constexpr const char* kKind = "td";

  explicit ThreadDomain(Context& opened) : ibv_td{opened.handle()}, Object(opened) {}
};

class Pd : public ibv_pd, public Object {
 public:
  using Struct = ibv_pd;
  static constexpr const char* kKind = "pd";

  explicit Pd(Context& opened);
  // A parent domain, which has the handle of the PD that it extends.
  Pd(Context& opened, const ibv_parent_domain_init_attr& attr);

  [[nodiscard]] uint32_t number() const { return extended_ ? extended_->number() : *number_; }
  [[nodiscard]] bool is_parent() const { return extended_ != nullptr; }
  // For a queue that no peer reads.
  queue::Allocator allocator();

 private:
  std::optional<PooledNumber> number_;
  Hold<Pd> extended_;
  Hold<ThreadDomain> threads_;
  ibv_parent_domain_init_attr parent_{};
};

class Mr : public ibv_mr, public Object {
 public:
  using Struct = ibv_mr;
  static constexpr const char* kKind = "mr";

  struct Wanted {
    Pd* pd;
    void* address;
    size_t length;
    uint64_t iova;
    uint32_t access;
  };

  Mr(Context& opened, const Wanted& wanted, DeviceMemory* memory = nullptr);

  [[nodiscard]] const Wanted& wanted() const { return wanted_; }
  // Keeps the keys. On failure the region stays as it was.
  void register_again(const Wanted& wanted);

 private:
  void require_unused() override;
  void retire() override;
  void show(const Wanted& wanted);

  Wanted wanted_;
  Hold<Pd> pd_;
  Hold<DeviceMemory> memory_;
  mr::Region region_;
};

// ibv_advise_mr.
void prefetch(const Pd& pd, uint32_t advice, uint32_t flags, std::span<const ibv_sge> sges);

class Ah : public queue::AddressVector, public Object {
 public:
  using Struct = ibv_ah;
  static constexpr const char* kKind = "ah";

  Ah(Context& opened, Pd& domain, const ibv_ah_attr& attr);

 private:
  Hold<Pd> pd_;
  PooledNumber number_;
};

}  // namespace hv::verbs
