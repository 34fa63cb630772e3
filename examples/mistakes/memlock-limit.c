// An adapter pins registered pages, and they count towards RLIMIT_MEMLOCK. Containers often set
// that to 64 KiB.
#include <sys/resource.h>

#include "pair.h"

void server(void) {}

void client(void) {
  struct rlimit limit;
  getrlimit(RLIMIT_MEMLOCK, &limit);
  limit.rlim_cur = fixed ? limit.rlim_max : kBufferBytes / 2;
  setrlimit(RLIMIT_MEMLOCK, &limit);
  register_buffer(kBufferBytes, IBV_ACCESS_LOCAL_WRITE);
}
