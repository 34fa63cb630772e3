// Puts the memory wrappers in the program's way where the loader has not.
//
// A library that dlopen has loaded stands behind libc, so no call is bound to its wrappers. Their
// addresses are then stored in the GOT of each loaded object, as UCX's relocation hooks do. That
// misses objects that are loaded later, so MRs keep the caution kMayVanish.
#include "shim/memory.hpp"

#include <link.h>
#include <pthread.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "check/calls.hpp"
#include "mr/memory_events.hpp"
#include "os/maps.hpp"
#include "shim/next.hpp"

namespace hv::shim {
namespace {

#if defined(__x86_64__)
constexpr uint32_t kGotRelocation = R_X86_64_GLOB_DAT;
#elif defined(__aarch64__)
constexpr uint32_t kGotRelocation = R_AARCH64_GLOB_DAT;
#else
constexpr uint32_t kGotRelocation = UINT32_MAX;  // Only the PLT's slots are hooked.
#endif

// A function that has a memory wrapper.
struct Wrapped {
  const char* name;
  // Programs compare pointers to this function, as when it is a destructor. Only the PLT's slots
  // may then change, since the other slots give the function's address.
  bool compared = false;
};

constexpr auto kWrapped = std::to_array<Wrapped>({{"brk"},
                                                  {"free", true},
                                                  {"malloc_trim"},
                                                  {"mlockall"},
                                                  {"mmap"},
                                                  {"mmap64"},
                                                  {"mprotect"},
                                                  {"mremap"},
                                                  {"munmap"},
                                                  {"pkey_mprotect"},
                                                  {"realloc", true},
                                                  {"reallocarray"},
                                                  {"sbrk"},
                                                  {"shmat"},
                                                  {"shmdt"},
                                                  {"syscall"}});

// Two threads must not open and close one page of a GOT at once.
constinit std::mutex got_mutex;

[[gnu::constructor]] void unlock_got_in_children() {
  pthread_atfork(nullptr, nullptr, [] { std::construct_at(&got_mutex); });
}

// Other threads may be calling through the slot, so a write to /proc/self/mem, which can tear, will
// not do. A page that the loader has made read-only (RELRO) is opened for the one store.
void store_in_got(void*& slot, void* function) {
  const std::lock_guard lock(got_mutex);
  const auto address = reinterpret_cast<uintptr_t>(&slot);
  const std::optional<os::Vma> vma = os::Maps().next(address);
  if (!vma) return;
  const os::Range page = os::Range{address, address + sizeof slot}.pages();
  const bool read_only = !(vma->protection & PROT_WRITE);
  if (read_only && os::raw::protect(page, vma->protection | PROT_WRITE) != 0) return;
  // Relaxed: a caller may take either function.
  std::atomic_ref(slot).store(function, std::memory_order_relaxed);
  if (read_only) os::raw::protect(page, vma->protection);
}

link_map* object_at(const void* address) {
  Dl_info symbol{};
  void* object = nullptr;
  return dladdr1(address, &symbol, &object, RTLD_DL_LINKMAP) ? static_cast<link_map*>(object)
                                                             : nullptr;
}

// Keeps a shared object or the program loaded, and reads its dynamic section. It is empty if the
// object has gone already. It belongs to one thread.
class LoadedObject {
 public:
  // The program's name is empty.
  explicit LoadedObject(const char* name)
      : handle_(dlopen(*name ? name : nullptr, RTLD_LAZY | RTLD_NOLOAD), dlclose) {
    if (handle_) dlinfo(handle_.get(), RTLD_DI_LINKMAP, &map_);
  }

  [[nodiscard]] const link_map* map() const { return map_; }
  [[nodiscard]] void* handle() const { return handle_.get(); }
  [[nodiscard]] void* find(const char* symbol) const { return dlsym(handle_.get(), symbol); }

  // Calls `callback(name, slot, of_plt)` for each slot of the GOT that holds another object's
  // symbol. `of_plt` is true for a slot that only calls use.
  template <class Callback>
  void for_each_import(Callback callback) const {
    const auto* symbols = table<ElfW(Sym)>(DT_SYMTAB);
    const auto* names = table<char>(DT_STRTAB);
    const auto scan = [&](ElfW(Sxword) start, ElfW(Sxword) size, bool of_plt) {
      for (const ElfW(Rela) & entry :
           std::span(table<ElfW(Rela)>(start), value_of(size) / sizeof(ElfW(Rela)))) {
        if (!of_plt && ELF64_R_TYPE(entry.r_info) != kGotRelocation) continue;
        const ElfW(Sym)& symbol = symbols[ELF64_R_SYM(entry.r_info)];
        if (symbol.st_shndx != SHN_UNDEF) continue;
        callback(names + symbol.st_name, *reinterpret_cast<void**>(map_->l_addr + entry.r_offset),
                 of_plt);
      }
    };
    if (value_of(DT_PLTREL) == DT_RELA) scan(DT_JMPREL, DT_PLTRELSZ, true);
    scan(DT_RELA, DT_RELASZ, false);
  }

 private:
  // 0 if the dynamic section has no such entry.
  [[nodiscard]] uintptr_t value_of(ElfW(Sxword) tag) const {
    for (const ElfW(Dyn)* entry = map_->l_ld; entry && entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == tag) return entry->d_un.d_val;
    }
    return 0;
  }

  // The loader relocates these addresses in place only where the dynamic section is writable.
  template <class Entry>
  [[nodiscard]] const Entry* table(ElfW(Sxword) tag) const {
    const uintptr_t value = value_of(tag);
    return reinterpret_cast<const Entry*>(value < map_->l_addr ? map_->l_addr + value : value);
  }

  std::unique_ptr<void, int (*)(void*)> handle_;
  link_map* map_ = nullptr;
};

// The caller opens the objects afterwards, as dlopen inside dl_iterate_phdr would take the loader's
// two locks in the wrong order.
std::vector<std::string> names_of_loaded_objects() {
  std::vector<std::string> names;
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* list) {
        static_cast<std::vector<std::string>*>(list)->emplace_back(object->dlpi_name);
        return 0;
      },
      &names);
  return names;
}

// The function that is to take an import's place, or null. `of_plt` is as in for_each_import().
using Hooks = std::function<void*(std::string_view name, bool of_plt)>;

// A slot changes only if it leads where the hook passes its calls on to. Any other belongs to
// another allocator, or to somebody else's hook.
void hook_imports(const LoadedObject& object, const LoadedObject& program, const Hooks& hooks) {
  object.for_each_import([&](const char* name, void*& slot, bool of_plt) {
    void* hook = hooks(name, of_plt);
    if (!hook) return;
    void* next = next_definition(name);
    // Relaxed: lazy binding may store to the slot at any time.
    void* bound = std::atomic_ref(slot).load(std::memory_order_relaxed);
    // Until its first call a slot leads back into the PLT. RTLD_DEEPBIND decides which of the two
    // scopes the loader would then search first.
    const bool will_be_bound_to_next = of_plt && object_at(bound) == object.map() &&
                                       program.find(name) == next && object.find(name) == next;
    if (bound == next || will_be_bound_to_next) store_in_got(slot, hook);
  });
}

// Hooks every loaded object but this library.
void hook_loaded_objects(const LoadedObject& program, const Hooks& hooks) {
  const os::NoCancel no_cancel;
  const link_map* ours = object_at(__ehdr_start);
  for (const std::string& name : names_of_loaded_objects()) {
    const LoadedObject object(name.c_str());
    if (object.map() && object.map() != ours) hook_imports(object, program, hooks);
  }
}

void hook_wrapped_functions(const LoadedObject& program) {
  const LoadedObject ours(object_at(__ehdr_start)->l_name);
  if (!ours.map()) return;
  hook_loaded_objects(program, [&](std::string_view name, bool of_plt) {
    const auto* wrapped = std::ranges::find(kWrapped, name, &Wrapped::name);
    const bool hooked = wrapped != kWrapped.end() && (of_plt || !wrapped->compared);
    return hooked ? ours.find(wrapped->name) : nullptr;
  });
}

// A call that these hooks miss only gets another address than it would without the checker.
void hook_allocations(const LoadedObject& program) {
  hook_loaded_objects(program, [](std::string_view name, bool of_plt) {
    return of_plt ? allocation_hook(name) : nullptr;
  });
}

}  // namespace

void probe_memory_wrappers() {
  static constinit std::atomic<bool> probed;
  const LoadedObject program("");
  // Acquire: the results are stored. Pairs with the release below.
  if (!probed.load(std::memory_order_acquire)) {
    mr::events::hears_mappings = mapping_wrappers_work(program.handle());
    mr::events::hears_heap = heap_wrappers_work(program.handle());
    if (mr::events::hears_heap && check::is_checking()) hook_allocations(program);
    probed.store(true, std::memory_order_release);
  }
  if (!mr::events::hears_mappings) hook_wrapped_functions(program);
}

}  // namespace hv::shim
