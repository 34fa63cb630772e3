#include "verbs/ah.hpp"

namespace hv::verbs {

Ah::Ah(Context& opened, Pd& domain, const ibv_ah_attr& attr)
    : AddressVector(opened.device.port.resolve(attr)),
      Object(opened, kKind),
      pd_(*this, &domain),
      number_(driver().objects.ah_handles) {
  if (!attr.is_global && !driver().profile.infiniband) refuse(EINVAL, kNoGrh);
  // A CQE's slid is that of the receiving port, so a reply by LID must reach any device.
  device_digest = !global || destination.is_multicast() ? 0 : destination.digest();
  by_wire = driver().router().uses_wire(destination);
  context = opened.handle();
  pd = &domain;
  handle = number_;
}

}  // namespace hv::verbs
