// Runs the tests of the module TEST_MODULE, which brings the library with it. The library then
// stands behind libc, as it does under a plugin or a Python extension that is run with no preload.
#include <dlfcn.h>

#include <cstdio>

int main(int argc, char** argv) {
  void* module = dlopen(TEST_MODULE, RTLD_NOW | RTLD_LOCAL);
  void* run = module ? dlsym(module, "main") : nullptr;
  if (run) return reinterpret_cast<int (*)(int, char**)>(run)(argc, argv);
  fprintf(stderr, "%s\n", dlerror());
  return 1;
}
