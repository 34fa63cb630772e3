#include "os/memory_lock.hpp"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <array>

#include <cerrno>
#include <map>

#include "os/in_library.hpp"
#include "os/maps.hpp"
#include "os/thread.hpp"

namespace hv::os {
namespace {

// Has no destructor: at exit other threads may still be using the device.
constinit struct {
  std::mutex mutex;
  std::map<uintptr_t, uintptr_t>* begins = nullptr;  // Each mapping's beginning, by its end.
} sparse;

// The child abandons its parent's list, which may be in any state.
[[gnu::constructor]] void forget_sparse_mappings_in_children() {
  pthread_atfork(nullptr, nullptr, [] { std::construct_at(&sparse); });
}

// Calls `callback` with each range that is the program's. The kernel may have merged such a range
// with a mapping of ours.
template <class Callback>
void for_each_of_the_programs(Maps& maps, Callback callback) {
  maps.rewind();
  maps.for_each(kAllAddresses, [&](const Vma& vma) {
    Range left = vma.range;
    for (auto ours = sparse.begins->upper_bound(left.begin);
         ours != sparse.begins->end() && ours->second < left.end; ++ours) {
      if (left.begin < ours->second) callback(Range{left.begin, ours->second});
      left.begin = ours->first;
    }
    if (!left.empty()) callback(left);
  });
}

// mlockall's own test, without our addresses.
bool within_limit(Maps& maps) {
  size_t total = 0;
  for_each_of_the_programs(maps, [&](Range range) { total += range.size(); });
  rlimit limit{};
  return getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && total <= limit.rlim_cur;
}

}  // namespace

SparseMappings::SparseMappings() : held_(sparse.mutex) {}

void SparseMappings::add(Range range) {
  if (!sparse.begins) sparse.begins = new std::map<uintptr_t, uintptr_t>;
  (*sparse.begins)[range.end] = range.begin;
}

void SparseMappings::remove(Range range) {
  if (sparse.begins) sparse.begins->erase(range.end);
}

int lock_all_but_ours(int flags, int (*mlockall)(int)) {
  const NoCancel no_cancel;
  const InLibrary in_library;
  const SparseMappings unchanging;
  if (!(flags & MCL_CURRENT) || !sparse.begins) return mlockall(flags);
  Maps maps;
  // This checks the flags and the caller's rights, and fills nothing.
  if (mlockall(flags | MCL_ONFAULT) == 0) {
    for (const auto& [end, begin] : *sparse.begins) syscall(SYS_munlock, begin, end - begin);
  } else if (errno != ENOMEM) {
    return -1;
  } else if (!maps || !within_limit(maps)) {
    return errno = ENOMEM, -1;
  } else if (!(flags & MCL_FUTURE)) {
    munlockall();  // The only other way to end an earlier MCL_FUTURE.
  }
  // Like mlockall, this passes over mappings that cannot be filled.
  for_each_of_the_programs(maps, [&](Range range) {
    syscall(SYS_mlock2, range.begin, range.size(), flags & MCL_ONFAULT ? MLOCK_ONFAULT : 0);
  });
  // Without MCL_CURRENT the kernel sets only the default for new mappings (apply_mlockall_flags).
  return flags & MCL_FUTURE ? mlockall(flags & ~MCL_CURRENT) : 0;
}

bool is_exempt_from_memlock_limit() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  if (syscall(SYS_capget, &header, sets.data()) != 0 || !(sets[0].effective >> CAP_IPC_LOCK & 1))
    return false;
  constexpr ino_t kInitialUserNamespace = 0xeffffffd;  // Linux's PROC_USER_INIT_INO.
  struct stat user_namespace {};
  return stat("/proc/self/ns/user", &user_namespace) != 0 ||
         user_namespace.st_ino == kInitialUserNamespace;
}

}  // namespace hv::os
