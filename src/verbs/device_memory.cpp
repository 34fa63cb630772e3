#include "verbs/device_memory.hpp"

#include <bit>

namespace hv::verbs {
namespace {

std::atomic<uint64_t> device_bytes_in_use;  // Relaxed: only a count.

mr::shareable::Pages allocate_device_bytes(const ibv_alloc_dm_attr& attr) {
  require_at_most("comp_mask", attr.comp_mask, 0);
  if (attr.length == 0) refuse(EINVAL, {Reason::kBelowLimit, "length", 0, 1});
  require_at_most("length", attr.length, kMaxDeviceMemory);
  require_at_most("log_align_req", attr.log_align_req, std::countr_zero(os::page_size()));
  mr::shareable::Pages bytes = mr::shareable::allocate_pages(attr.length);
  std::memset(bytes.get(), 0, attr.length);
  return bytes;
}

}  // namespace

DeviceMemory::DeviceMemory(Context& opened, const ibv_alloc_dm_attr& attr)
    : ibv_dm{opened.handle()},
      Object(opened, kKind),
      size_(attr.length),
      bytes_(allocate_device_bytes(attr)) {
  uint64_t used = device_bytes_in_use.load(std::memory_order_relaxed);
  do {
    require_at_most("bytes of device memory", used + size_, kMaxDeviceMemory, ENOMEM);
  } while (
      !device_bytes_in_use.compare_exchange_weak(used, used + size_, std::memory_order_relaxed));
}

DeviceMemory::~DeviceMemory() { device_bytes_in_use.fetch_sub(size_, std::memory_order_relaxed); }

std::byte* DeviceMemory::at(uint64_t offset, size_t length) const {
  if (generation_ != Context::generation) refuse(EINVAL, {Reason::kParentsObject, "dm"});
  require_at_most("dm_offset", offset, size_, EFAULT);
  require_at_most("length", length, size_ - offset, EFAULT);
  return static_cast<std::byte*>(bytes_.get()) + offset;
}

std::byte* DeviceMemory::words_at(uint64_t offset, size_t length) const {
  std::byte* bytes = at(offset, length);
  if (offset % 4 != 0) refuse(EINVAL, {Reason::kMisaligned, "dm_offset", offset, 4});
  if (length % 4 != 0) refuse(EINVAL, {Reason::kMisaligned, "length", length, 4});
  return bytes;
}

}  // namespace hv::verbs
