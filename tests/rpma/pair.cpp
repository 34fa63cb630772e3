#include "rpma/pair.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/statfs.h>

#include "support/failure.hpp"

namespace hv::test {

const char* address() {
  const char* chosen = getenv("RPMA_TEST_ADDRESS");
  return chosen ? chosen : "127.0.0.1";
}

bool has_storage() {
  struct statfs system {};
  return statfs(".", &system) == 0 && system.f_type != TMPFS_MAGIC;
}

ScratchFile::ScratchFile() {
  const int fd = mkstemp(name.data());
  require(fd >= 0, "mkstemp");
  close(fd);
}

ScratchFile::~ScratchFile() { unlink(name.data()); }

End::End(const Plan& plan) : peer(address(), Side::kLocal) {
  const bool shared = plan.backing == Backing::kFile || plan.backing == Backing::kSharedMemory;
  int fd = -1;
  if (plan.backing == Backing::kFile || plan.backing == Backing::kFileCopy) {
    file = std::make_unique<ScratchFile>();
    fd = open(file->name.data(), O_RDWR);
    require_zero(ftruncate(fd, kSize), "ftruncate");
  }
  void* mapped = mmap(nullptr, kSize, PROT_READ | PROT_WRITE,
                      (shared ? MAP_SHARED : MAP_PRIVATE) | (file ? 0 : MAP_ANONYMOUS), fd, 0);
  require(mapped != MAP_FAILED, "mmap");
  if (file) close(fd);
  memory = {static_cast<uint64_t*>(mapped), [](void* start) { munmap(start, kSize); }};
  region = LocalRegion(peer, {static_cast<std::byte*>(mapped), kSize}, plan.usage);
}

Completion End::next(CompletionQueue cq) { return need(cq.next(kDeadline)); }

void Pair::prepare(const Plan& mine, const Plan& theirs) {
  port = std::to_string(other.call([theirs] {
    other_end = &keep(End(theirs));
    other_end->listener = Listener(other_end->peer, address(), "0");
    return other_end->listener.port();
  }));
  here = std::make_unique<End>(mine);
}

void Pair::dial(const ConnectionConfig& mine, const ConnectionConfig& theirs) {
  start_there([theirs](End& end) {
    ConnectionConfig config = theirs;
    if (end.srq) config.srq = &end.srq;
    end.connection = need(end.listener.next(config, kDeadline));
    end.remote = RemoteRegion::from_offer(end.connection.private_data());
    end.connection.establish(end.connection.offer(end.region), kDeadline);
  });
  here->connection = Connection(here->peer, address(), port, mine);
  here->connection.establish(here->connection.offer(here->region), kDeadline);
  here->remote = RemoteRegion::from_offer(here->connection.private_data());
  other.result();
}

}  // namespace hv::test
