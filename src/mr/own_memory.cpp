#include "mr/own_memory.hpp"

#include "mr/system_copy.hpp"

namespace hv::mr {

bool fault_in(os::Range bytes, bool write) {
  const os::Range pages{os::page_floor(bytes.begin), os::page_ceiling(bytes.end)};
  const int advice = write ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
  if (bytes.empty() || os::raw::advise(pages, advice) == 0) return true;
  // Before Linux 5.14, which refuses even an empty range, we learn only whether they are mapped.
  return os::raw::advise({}, advice) != 0 &&
         syscall(SYS_msync, pages.begin, pages.size(), MS_ASYNC) == 0;
}

int OwnMemory::write(const Extent& to, const std::byte* from, size_t length) {
  const int error = system_copy(thread_, true, to.address, const_cast<std::byte*>(from), length);
  if (error == 0 || error == EFAULT) return error;
  // A sandbox refuses the call, which served only to survive memory that has been unmapped.
  if (!fault_in(to.bytes(length), true)) return EFAULT;
  copy_in_order(to.data(), from, length);
  return 0;
}

int OwnMemory::read(const Extent& from, std::byte* to, size_t length) {
  const int error = system_copy(thread_, false, from.address, to, length);
  if (error == 0 || error == EFAULT) return error;
  if (!fault_in(from.bytes(length), false)) return EFAULT;
  copy_in_order(to, from.data(), length);
  return 0;
}

int OwnMemory::apply(const Extent& word, const Atomic& atomic, uint64_t& before) {
  if (!fault_in(word.bytes(8), true)) return EFAULT;
  before = atomic.apply(word.data());
  return 0;
}

}  // namespace hv::mr
