// An address handle, which names the destination of a UD send. It never changes.
#pragma once

#include "verbs/pd.hpp"

namespace hv::verbs {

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
