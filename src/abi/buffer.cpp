// ibv_alloc_buf and its relatives, which allocate shareable buffers. rdma-core 44's header does not
// declare them.
#include "abi/entry.hpp"
#include "mr/shareable.hpp"
#include "verbs/pd.hpp"

#undef ibv_reg_mr

struct ibv_buf {
  ibv_pd* pd;
  size_t size;
  hv::mr::shareable::Pages bytes;
};

namespace hv::abi {

HV_EXPORT void* ibv_alloc_buf(ibv_pd* pd, size_t size, ibv_buf** handle) {
  return pointer([&] {
    verbs::known<verbs::Pd>(pd);
    if (size == 0) refuse(EINVAL, {Reason::kBelowLimit, "size", 0, 1});
    require_at_most("size", size, kMaxRegionSize, ENOMEM);
    *handle = new ibv_buf{pd, size, mr::shareable::allocate_pages(size)};
    return (*handle)->bytes.get();
  });
}

HV_EXPORT void ibv_free_buf(ibv_buf* buffer) { delete buffer; }

HV_EXPORT ibv_mr* ibv_reg_buf_mr(ibv_pd* pd, ibv_buf* buffer, void* address, size_t length,
                                 int access) {
  const int error = status([&] {
    const uint32_t domain = verbs::known<verbs::Pd>(pd).number();
    if (!buffer) refuse(EINVAL, {Reason::kNoObject, "buf"});
    if (pd != buffer->pd) refuse(EINVAL, {Reason::kOtherPd, "buf", buffer->pd->handle, domain});
    const size_t start =
        reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(buffer->bytes.get());
    if (start > buffer->size || length > buffer->size - start) {
      refuse(EINVAL, {Reason::kOutOfRange, "buf", start + length, buffer->size});
    }
  });
  return error == 0 ? ibv_reg_mr(pd, address, length, access) : nullptr;
}

}  // namespace hv::abi
