// A protection domain, and the regions and address handles in it.
#pragma once

#include "device/context.hpp"

namespace hv::device {

class Pd : public ibv_pd, public Object {
 public:
  explicit Pd(Context& opened);

 private:
  os::PooledNumber number_;
};

class Mr : public ibv_mr, public Object {
 public:
  struct Wanted {
    Pd* pd;
    void* address;
    size_t length;
    uint64_t iova;
    uint32_t access;
  };

  Mr(Context& opened, const Wanted& wanted);

  [[nodiscard]] const Wanted& wanted() const { return wanted_; }
  // Gives new keys. On failure the region stays as it was.
  void register_again(const Wanted& wanted);

 private:
  void retire() override { revoke(*region_); }
  void revoke(memory::Region& region);
  void show(const Wanted& wanted);

  Wanted wanted_;
  Hold<Pd> pd_;
  std::unique_ptr<memory::Region> region_;
};

class Ah : public queue::AddressVector, public Object {
 public:
  Ah(Context& opened, Pd& domain, const ibv_ah_attr& attr);

 private:
  Hold<Pd> pd_;
  os::PooledNumber number_;
};

}  // namespace hv::device
