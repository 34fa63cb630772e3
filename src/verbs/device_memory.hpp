// Device memory (ibv_alloc_dm): bytes that a program reaches only by copying, or through an MR.
#pragma once

#include "mr/shareable.hpp"
#include "verbs/context.hpp"

namespace hv::verbs {

// Nothing in it changes after its construction, so it needs no lock.
class DeviceMemory : public ibv_dm, public Object {
 public:
  using Struct = ibv_dm;
  static constexpr const char* kKind = "dm";

  DeviceMemory(Context& opened, const ibv_alloc_dm_attr& attr);
  ~DeviceMemory() override;

  // The address of a range. Refuses a range that does not lie inside the allocation.
  [[nodiscard]] std::byte* at(uint64_t offset, size_t length) const;
  // The same for ibv_memcpy_to_dm and ibv_memcpy_from_dm, which adapters do in whole words.
  [[nodiscard]] std::byte* words_at(uint64_t offset, size_t length) const;

  // True if a forked child made it through its parent's context, which then does not own it.
  const bool stray = owner().inherited();

 private:
  const size_t size_;
  const unsigned generation_ = Context::generation;  // A forked child lacks the bytes.
  mr::shareable::Pages bytes_;
};

}  // namespace hv::verbs
