#include "mr/own_memory.hpp"

#include <fcntl.h>

#include "mr/memory_events.hpp"
#include "mr/system_copy.hpp"
#include "os/valgrind.hpp"

namespace hv::mr {
namespace {

// A second mapping of one shared page, with a protection of its own. See "old_size" in mremap(2).
class Alias {
 public:
  Alias(uint64_t address, bool write) {
    const intptr_t made = syscall(SYS_mremap, os::page_floor(address), size_t{0}, os::page_size(),
                                  MREMAP_MAYMOVE, nullptr);
    if (made == -1) return;
    page_ = {static_cast<uintptr_t>(made), made + os::page_size()};
    if (os::raw::protect(page_, write ? PROT_READ | PROT_WRITE : PROT_READ) == 0)
      address_ = page_.begin + address % os::page_size();
  }
  ~Alias() {
    if (!page_.empty()) os::raw::unmap(page_);
  }
  Alias(const Alias&) = delete;
  Alias& operator=(const Alias&) = delete;

  // The address of the same byte in the alias. 0 if the page is private.
  [[nodiscard]] uint64_t address() const { return address_; }

 private:
  os::Range page_;
  uint64_t address_ = 0;
};

// No system call makes a 64-bit atomic, so this tests that the page is present, and then uses the
// instruction.
bool apply_if_present(uint64_t address, const Atomic& atomic, uint64_t& before) {
  if (!fault_in({address, address + 8}, true)) return false;
  before = atomic.apply(reinterpret_cast<std::byte*>(address));
  return true;
}

}  // namespace

OwnMemory::OwnMemory(pid_t thread)
    : thread_(thread),
      file_(os::Fd::uninherited(open("/proc/thread-self/mem", O_RDWR | O_CLOEXEC))) {}

[[gnu::noinline]] int OwnMemory::copy_cautiously(const Extent& extent, uint32_t cautions,
                                                 const Copy& copy) {
  // Memcheck takes the kernel's copy for one into another process.
  if (copy.write) os::valgrind::count_as_written(extent.data(), copy.length);
  if (!(cautions & KeyEntry::kIrregular)) return copy_by_kernel(copy) ? 0 : EFAULT;
  const events::Inspection found(*extent.region, copy.bytes());
  if (found.unmapped) return EFAULT;
  const bool done =
      found.is_protected ? copy_by_force(copy, found.maybe_shared) : copy_by_kernel(copy);
  return done ? 0 : EFAULT;
}

[[gnu::noinline]] int OwnMemory::apply_cautiously(const Extent& word, uint32_t cautions,
                                                  const Atomic& atomic, uint64_t& before) {
  if (!(cautions & KeyEntry::kIrregular))
    return apply_if_present(word.address, atomic, before) ? 0 : EFAULT;
  const events::Inspection found(*word.region, word.bytes(8));
  if (found.unmapped) return EFAULT;
  if (!found.is_protected) return apply_if_present(word.address, atomic, before) ? 0 : EFAULT;
  if (found.maybe_shared) {
    if (const Alias alias(word.address, true); alias.address())
      return apply_if_present(alias.address(), atomic, before) ? 0 : EFAULT;
  }
  // The program cannot store to a protected private page, and the inspection's lock excludes every
  // other request, so a read and a write are atomic here.
  uint64_t value = 0;
  auto* bytes = reinterpret_cast<std::byte*>(&value);
  if (!copy_by_force({false, word.address, bytes, 8}, false)) return EFAULT;
  before = atomic.apply(bytes);
  return value == before || copy_by_force({true, word.address, bytes, 8}, false) ? 0 : EFAULT;
}

bool OwnMemory::copy_by_kernel(const Copy& copy) {
  if (!sandboxed_) {
    const int error =
        copy_within_process(thread_, copy.write, copy.address, copy.buffer, copy.length);
    if (error != EPERM && error != ENOSYS && error != EACCES) return error == 0;
    sandboxed_ = true;
  }
  if (!fault_in(copy.bytes(), copy.write)) return false;
  // Unlike a plain copy, a copy through /proc/self/mem survives pages that go after that test.
  const Copy rest = copy.after(copy_by_file(copy));
  if (rest.length == 0) return true;
  if (!fault_in(rest.bytes(), rest.write)) return false;
  auto* registered = reinterpret_cast<std::byte*>(rest.address);
  rest.write ? copy_in_order(registered, rest.buffer, rest.length)
             : copy_in_order(rest.buffer, registered, rest.length);
  return true;
}

bool OwnMemory::copy_by_force(Copy copy, bool maybe_shared) {
  // /proc/self/mem stops at a shared page that is not writable, and on some kernels at any
  // protected page.
  while ((copy = copy.after(copy_by_file(copy))).length > 0) {
    Copy page =
        copy.first(std::min(copy.length, os::page_ceiling(copy.address + 1) - copy.address));
    std::optional<Alias> alias;
    if (maybe_shared && alias.emplace(page.address, page.write).address())
      page.address = alias->address();
    if (!copy_by_kernel(page)) return false;
    copy = copy.after(page.length);
  }
  return true;
}

size_t OwnMemory::copy_by_file(const Copy& copy) const {
  size_t done = 0;
  while (file_ && done < copy.length) {
    // The kernel's copy has no order within one call, so the last bytes have a call of their own.
    const size_t left = copy.length - done;
    follow_earlier_copies();
    // libc's pread and pwrite are cancellation points.
    const long count = syscall(copy.write ? SYS_pwrite64 : SYS_pread64, file_.get(),
                               copy.buffer + done, left > 8 ? left - 8 : left, copy.address + done);
    if (count <= 0) break;
    done += count;
  }
  return done;
}

}  // namespace hv::mr
