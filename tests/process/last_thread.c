// last_thread early|late: the main thread calls pthread_exit, and another ends later, with the
// device open since before that or after. The process must then end, and run its exit handlers.
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pthread_t main_thread;
static struct ibv_context* context;
static const char* outcome = "It has ended too early";

static void open_device(void) {
  struct ibv_device** devices = ibv_get_device_list(NULL);
  context = ibv_open_device(devices[0]);
  ibv_free_device_list(devices);
}

static void* work(void* unused) {
  pthread_join(main_thread, NULL);
  if (!context) open_device();
  usleep(300000);  // The library looks for its last thread meanwhile.
  outcome = context ? "It has ended in time" : "The device did not open";
  return unused;
}

static void report(void) { puts(ibv_close_device(context) == 0 ? outcome : "Closing failed"); }

int main(int argc, char** argv) {
  main_thread = pthread_self();
  if (argc > 1 && strcmp(argv[1], "early") == 0) open_device();
  pthread_t worker;
  if (atexit(report) != 0 || pthread_create(&worker, NULL, work, NULL) != 0) return 1;
  pthread_detach(worker);
  pthread_exit(NULL);
}
