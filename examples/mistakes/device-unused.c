// A program that finds no adapter of the name it knows falls back to TCP. Its tests then pass
// without running a line of its RDMA code.
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char** argv) {
  const bool takes_any = argc > 1 && strcmp(argv[1], "fixed") == 0;
  struct ibv_device** devices = ibv_get_device_list(NULL);
  struct ibv_context* context = NULL;
  for (int i = 0; devices && devices[i] && !context; ++i) {
    if (takes_any || strcmp(ibv_get_device_name(devices[i]), "mlx5_0") == 0)
      context = ibv_open_device(devices[i]);
  }
  ibv_free_device_list(devices);
  puts(context ? "using RDMA" : "using TCP");
  return context ? ibv_close_device(context) : 0;
}
