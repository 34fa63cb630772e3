// Allocates and frees in every way after opening the device, beside whichever allocator is loaded.
// Usage: aligned_program LIBIBVERBS shared|private
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <malloc.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>

#ifdef OWN_FREE
extern "C" void __libc_free(void* block);
extern "C" [[gnu::visibility("default")]] void free(void* block) noexcept { __libc_free(block); }
#endif

namespace {

void expect(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "not so: %s\n", what);
  std::exit(1);
}

bool is_shared(const void* block) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    void* begin = nullptr;
    void* end = nullptr;
    char sharing = 0;
    std::sscanf(line.c_str(), "%p-%p %*3c%c", &begin, &end, &sharing);
    if (block >= begin && block < end) return sharing == 's';
  }
  return false;
}

template <class Function>
Function* verb(void* library, const char* name) {
  void* found = dlsym(library, name);
  expect(found != nullptr, name);
  return reinterpret_cast<Function*>(found);
}

struct alignas(65536) Aligned {
  char byte;
};

}  // namespace

int main(int argc, char** argv) {
  expect(argc == 3, "two arguments");
  void* library = dlopen(argv[1], RTLD_NOW);
  expect(library != nullptr, "dlopen");
  ibv_context* context = verb<ibv_context*(ibv_device*)>(library, "ibv_open_device")(
      *verb<ibv_device**(int*)>(library, "ibv_get_device_list")(nullptr));
  expect(context != nullptr, "the device opens");

  const bool shared = std::strcmp(argv[2], "shared") == 0;
  const size_t page = getpagesize();
  void (*volatile by_address)(void*) = free;
  for (int round = 0; round < 10; ++round) {
    void* block = nullptr;
    expect(posix_memalign(&block, page, page) == 0, "posix_memalign");
    for (void* made : {block, memalign(page, page), aligned_alloc(page, page), valloc(page)}) {
      expect(is_shared(made) == shared, argv[2]);
      expect(malloc_usable_size(made) >= page, "malloc_usable_size");
      std::memset(made, 1, page);
      by_address(round % 2 ? realloc(made, 3 * page) : made);
    }
    Aligned* volatile object = new Aligned{};
    delete object;
  }

  void* handle = nullptr;
  void* buffer = verb<void*(ibv_pd*, size_t, void**)>(library, "ibv_alloc_buf")(
      verb<ibv_pd*(ibv_context*)>(library, "ibv_alloc_pd")(context), page, &handle);
  expect(is_shared(buffer), "ibv_alloc_buf's memory is shared");
  verb<void(void*)>(library, "ibv_free_buf")(handle);
}
