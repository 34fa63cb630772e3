// An XRC domain. Its XRC_RECV QPs pass requests on to its SRQs, in whichever process those are.
#pragma once

#include "verbs/context.hpp"

namespace hv::verbs {

// Nothing in it changes after its construction, so it needs no lock.
class Xrcd : public ibv_xrcd, public Object {
 public:
  using Struct = ibv_xrcd;
  static constexpr const char* kKind = "xrcd";

  Xrcd(Context& opened, const ibv_xrcd_init_attr& attr);

  // A number that is the same in every process that has opened the domain on one file.
  [[nodiscard]] uint64_t identity() const { return identity_; }

 private:
  uint64_t identity_;
  os::Fd file_;  // Keeps the inode's number from going to another file.
  os::Fd name_;  // An abstract socket, which shows other processes that the domain exists.
};

}  // namespace hv::verbs
