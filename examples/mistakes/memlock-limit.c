// An adapter pins registered pages, and they count towards RLIMIT_MEMLOCK. Containers often set
// that to 64 KiB. Only a process with CAP_IPC_LOCK is exempt, so this one gives its capabilities
// up.
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "pair.h"

void server(void) {}

void client(void) {
  struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
  struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {{0}};
  EXPECT(syscall(SYS_capset, &header, none) == 0);

  struct rlimit limit;
  getrlimit(RLIMIT_MEMLOCK, &limit);
  limit.rlim_cur = fixed ? limit.rlim_max : kBufferBytes / 2;
  setrlimit(RLIMIT_MEMLOCK, &limit);
  register_buffer(kBufferBytes, IBV_ACCESS_LOCAL_WRITE);
}
