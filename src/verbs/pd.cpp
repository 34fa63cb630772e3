#include "verbs/pd.hpp"

namespace hv::verbs {

Pd::Pd(Context& opened)
    : ibv_pd{opened.handle()},
      Object(opened, kKind),
      number_(std::in_place, driver().objects.pd_handles),
      extended_(*this, nullptr),
      threads_(*this, nullptr) {
  handle = *number_;
}

Pd::Pd(Context& opened, const ibv_parent_domain_init_attr& attr)
    : ibv_pd{opened.handle()},
      Object(opened, kKind),
      extended_(*this, &known<Pd>(attr.pd)),
      threads_(*this, known_or_null<ThreadDomain>(attr.td)) {
  constexpr uint32_t kKnown =
      IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
  if (attr.comp_mask & ~kKnown)
    refuse(EINVAL, {Reason::kUnsupported, "comp_mask", attr.comp_mask, kKnown});
  handle = number();
  // A program's struct may end before the fields that its mask leaves out.
  if (attr.comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT) parent_.pd_context = attr.pd_context;
  if (attr.comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS) {
    if (!attr.alloc || !attr.free) refuse(EINVAL, {Reason::kBadValue, "a null allocator"});
    parent_.alloc = attr.alloc;
    parent_.free = attr.free;
  }
}

queue::Allocator Pd::allocator() {
  if (!parent_.alloc) return queue::allocate;
  return [this](size_t size) -> queue::Allocation {
    constexpr uint64_t kSendQueue = 1;  // The `resource_type`, whose driver id is 0.
    // The program's callbacks may take any time or call verbs. Unlocking is safe, since the QP is
    // in no table at either call.
    const Unlocked meanwhile(driver().control);
    void* bytes = parent_.alloc(this, parent_.pd_context, size, 64, kSendQueue);
    if (bytes == IBV_ALLOCATOR_USE_DEFAULT) return queue::allocate(size);
    if (!bytes) refuse(ENOMEM, {Reason::kSystemCall, "the parent domain's allocator"});
    return {static_cast<std::byte*>(bytes), [this](std::byte* given) {
              const Unlocked again(driver().control);
              parent_.free(this, parent_.pd_context, given, kSendQueue);
            }};
  };
}

}  // namespace hv::verbs
