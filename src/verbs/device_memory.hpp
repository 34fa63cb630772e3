// Driver memory: bytes that a program reaches only by copying, or through a region.
#pragma once

#include "mr/shareable.hpp"
#include "verbs/context.hpp"

namespace hv::verbs {

class DeviceMemory : public ibv_dm, public Object {
 public:
  using Struct = ibv_dm;
  static constexpr const char* kKind = "dm";

  DeviceMemory(Context& opened, const ibv_alloc_dm_attr& attr);
  ~DeviceMemory() override;

  // Refuses bytes that are not all there.
  [[nodiscard]] std::byte* at(uint64_t offset, size_t length) const;
  // The same for a copy, which adapters make in whole words.
  [[nodiscard]] std::byte* words_at(uint64_t offset, size_t length) const;

  // It was made in a forked child, through its parent's context, which does not own it.
  const bool stray = owner().inherited();

 private:
  const size_t size_;
  const unsigned generation_ = Context::generation;  // A forked child lacks the bytes.
  mr::shareable::Pages bytes_;
};

}  // namespace hv::verbs
