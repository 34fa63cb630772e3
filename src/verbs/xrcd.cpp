#include "verbs/xrcd.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <string>

#include "os/random.hpp"
#include "os/unix_socket.hpp"

namespace hv::verbs {
namespace {

constexpr uint32_t kMaxOpenings = 1024;

// Each opening of a domain binds one of the domain's socket names, so the domain ends with the last
// opening, even if its process is killed.
os::Fd claim_name(uint64_t identity, int flags) {
  const auto name = [&](uint32_t slot) {
    return "hostverbs/xrcd/" + std::to_string(identity) + "/" + std::to_string(slot);
  };
  const auto exists = [&] {
    for (uint32_t slot = 0; slot < kMaxOpenings; ++slot) {
      if (os::is_bound(name(slot))) return true;
    }
    return false;
  };
  const bool exclusive = (flags & O_CREAT) && (flags & O_EXCL);
  constexpr Fault kExists{Reason::kInUse, "the file's XRC domain"};
  if (exclusive && exists()) refuse(EEXIST, kExists);
  // Search twice: while one search runs, the only holder may close a later name and bind an earlier
  // one.
  if (!(flags & O_CREAT) && !exists() && !exists())
    refuse(ENOENT, {Reason::kBadValue, "a file that has no XRC domain, without O_CREAT"});
  for (uint32_t slot = 0; slot < kMaxOpenings; ++slot) {
    if (os::Fd socket = os::datagram_socket(name(slot))) return socket;
    if (errno != EADDRINUSE) refuse(errno, {Reason::kSystemCall, "binding a Unix socket"});
    if (exclusive) refuse(EEXIST, kExists);  // Another creator was faster.
  }
  refuse(ENOMEM, {Reason::kPastLimit, "openings of an XRC domain", kMaxOpenings + 1, kMaxOpenings});
}

}  // namespace

Xrcd::Xrcd(Context& opened, const ibv_xrcd_init_attr& attr)
    : ibv_xrcd{opened.handle()}, Object(opened, kKind), identity_(os::random_bits()) {
  if (!driver().profile.has_xrc())
    refuse(EOPNOTSUPP, {Reason::kUnsupported, "qp_type", IBV_QPT_XRC_RECV});
  constexpr uint32_t kBoth = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
  if (attr.comp_mask != kBoth)
    refuse(EINVAL, {Reason::kBadValue, "comp_mask", attr.comp_mask, kBoth});
  if (attr.fd == -1) return;

  struct stat file {};
  os::checked(fstat(attr.fd, &file), "fstat");
  identity_ = file.st_dev * 0x9e3779b97f4a7c15 + file.st_ino;
  identity_ ^= device().digest();  // A file has a domain of its own on each device.
  // Closing any other kind of descriptor would drop the program's locks on the file.
  const std::string path = "/proc/self/fd/" + std::to_string(attr.fd);
  file_ = os::Fd::guarded(open(path.c_str(), O_PATH | O_CLOEXEC));
  // Without /proc, the program has to keep the file from being deleted.
  if (!file_ && errno != ENOENT) refuse(errno, {Reason::kSystemCall, "open"});
  name_ = claim_name(identity_, attr.oflags);
}

}  // namespace hv::verbs
