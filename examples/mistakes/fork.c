// A child cannot use its parent's objects. It can open the device for itself.
#include <sys/wait.h>

#include "pair.h"

void server(void) {}

void client(void) {
  const pid_t child = fork();
  if (child == 0) {
    ibv_alloc_pd(fixed ? ibv_open_device(ibv_get_device_list(NULL)[0]) : context);
    _exit(0);
  }
  waitpid(child, NULL, 0);
}
