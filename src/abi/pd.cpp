// PDs, MRs, memory windows, device memory and address handles.
#include "verbs/pd.hpp"

#include "abi/entry.hpp"
#include "verbs/ah.hpp"
#include "verbs/mr.hpp"
#include "verbs/mw.hpp"

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

namespace hv::abi {
namespace {

using verbs::Ah;
using verbs::DeviceMemory;
using verbs::Mr;
using verbs::Pd;
using verbs::ThreadDomain;

ibv_td* alloc_td(ibv_context* context, ibv_td_init_attr* attr) {
  return pointer([&]() -> ibv_td* {
    require_at_most("comp_mask", attr->comp_mask, 0);
    return &usable(context).make<ThreadDomain>();
  });
}

int dealloc_td(ibv_td* td) { return destroy<ThreadDomain>(td); }

ibv_pd* alloc_parent_domain(ibv_context* context, ibv_parent_domain_init_attr* attr) {
  return pointer([&]() -> ibv_pd* { return &usable(context).make<Pd>(*attr); });
}

int advise_mr(ibv_pd* pd, ibv_advise_mr_advice advice, uint32_t flags, ibv_sge* sges,
              uint32_t count) {
  return status([&] {
    verbs::prefetch(usable<Pd>(pd), std::bit_cast<uint32_t>(advice), flags, {sges, count});
  });
}

ibv_mw* alloc_mw(ibv_pd* pd, ibv_mw_type type) {
  return pointer([&]() -> ibv_mw* {
    Pd& domain = usable<Pd>(pd);
    return &domain.owner().make<verbs::Mw>(domain, std::bit_cast<uint32_t>(type));
  });
}

int dealloc_mw(ibv_mw* mw) { return destroy<verbs::Mw>(mw); }

int bind_mw(ibv_qp* qp, ibv_mw* mw, ibv_mw_bind* bind) {
  const verbs::Call call("ibv_bind_mw");
  ibv_send_wr wr{.wr_id = bind->wr_id,
                 .opcode = IBV_WR_BIND_MW,
                 .send_flags = bind->send_flags | verbs::kBindsType1};
  wr.bind_mw = {mw, ibv_inc_rkey(mw->rkey), bind->bind_info};
  ibv_send_wr* bad = nullptr;
  const int error = ibv_post_send(qp, &wr, &bad);
  if (error == 0) mw->rkey = wr.bind_mw.rkey;
  return error;
}

int memcpy_to_dm(ibv_dm* dm, uint64_t offset, const void* from, size_t length) {
  return status([&] {
    std::copy_n(static_cast<const std::byte*>(from), length,
                static_cast<DeviceMemory*>(dm)->words_at(offset, length));
  });
}

int memcpy_from_dm(void* to, ibv_dm* dm, uint64_t offset, size_t length) {
  return status([&] {
    std::copy_n(static_cast<DeviceMemory*>(dm)->words_at(offset, length), length,
                static_cast<std::byte*>(to));
  });
}

DeviceMemory* make_stray(verbs::Context& inherited, const ibv_alloc_dm_attr& attr) {
  auto memory = std::make_unique<DeviceMemory>(inherited, attr);
  verbs::list_handle(*memory);
  return memory.release();
}

// Allocating device memory needs nothing from the driver, so a forked child may do it, as it may
// with an adapter.
ibv_dm* alloc_dm(ibv_context* handle, ibv_alloc_dm_attr* attr) {
  return pointer([&] {
    verbs::Context& context = verbs::Context::known(handle);
    ibv_dm* dm =
        context.inherited() ? make_stray(context, *attr) : &context.make<DeviceMemory>(*attr);
    dm->memcpy_to_dm = memcpy_to_dm;
    dm->memcpy_from_dm = memcpy_from_dm;
    return dm;
  });
}

int free_dm(ibv_dm* dm) {
  return status([&] {
    auto& memory = verbs::known<DeviceMemory>(dm, kNothingToDestroy);
    memory.stray ? delete &memory : usable(dm->context).destroy(memory);
  });
}

ibv_mr* reg_dm_mr(ibv_pd* pd, ibv_dm* dm, uint64_t offset, size_t length, unsigned access) {
  return pointer([&]() -> ibv_mr* {
    const unsigned allowed = (access | IBV_ACCESS_ZERO_BASED) & ~unsigned{IBV_ACCESS_ON_DEMAND};
    if (access != allowed) refuse(EINVAL, {Reason::kBadValue, "access", access, allowed});
    Pd& domain = usable<Pd>(pd);
    auto& memory = verbs::known<DeviceMemory>(dm);
    return &domain.owner().make<Mr>(
        Mr::Wanted{&domain, memory.at(offset, length), length, 0, access}, &memory);
  });
}

}  // namespace

void add_memory_ops(verbs_context& verbs) {
  verbs.context.ops.alloc_mw = alloc_mw;
  verbs.context.ops.dealloc_mw = dealloc_mw;
  verbs.context.ops.bind_mw = bind_mw;
  verbs.alloc_td = alloc_td;
  verbs.dealloc_td = dealloc_td;
  verbs.alloc_parent_domain = alloc_parent_domain;
  verbs.advise_mr = advise_mr;
  verbs.alloc_dm = alloc_dm;
  verbs.free_dm = free_dm;
  verbs.reg_dm_mr = reg_dm_mr;
}

HV_EXPORT ibv_pd* ibv_alloc_pd(ibv_context* context) {
  return pointer([&]() -> ibv_pd* { return &usable(context).make<Pd>(); });
}

HV_EXPORT int ibv_dealloc_pd(ibv_pd* pd) { return destroy<Pd>(pd); }

HV_EXPORT ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* address, size_t length, uint64_t iova,
                                   unsigned access) {
  return pointer([&]() -> ibv_mr* {
    Pd& domain = usable<Pd>(pd);
    // Linux refuses a length of 0 in ib_umem_get(), which an MR of device memory does not pass
    // through.
    if (length == 0) refuse(EINVAL, {Reason::kBadValue, "a length of 0"});
    mr::events::watch_own_stack();
    return &domain.owner().make<Mr>(Mr::Wanted{&domain, address, length, iova, access});
  });
}

HV_EXPORT ibv_mr* ibv_reg_mr_iova(ibv_pd* pd, void* address, size_t length, uint64_t iova,
                                  int access) {
  return ibv_reg_mr_iova2(pd, address, length, iova, access);
}

HV_EXPORT ibv_mr* ibv_reg_mr(ibv_pd* pd, void* address, size_t length, int access) {
  return ibv_reg_mr_iova2(pd, address, length, reinterpret_cast<uintptr_t>(address), access);
}

HV_EXPORT int ibv_rereg_mr(ibv_mr* handle, int flags, ibv_pd* pd, void* address, size_t length,
                           int access) {
  const int error = status([&] {
    Mr& mr = usable<Mr>(handle);
    if (flags == 0 || (flags & ~IBV_REREG_MR_FLAGS_SUPPORTED)) {
      refuse(EINVAL, {Reason::kBadValue, "flags that are 0, or other than IBV_REREG_MR_CHANGE_"});
    }
    Mr::Wanted wanted = mr.wanted();
    if (flags & IBV_REREG_MR_CHANGE_TRANSLATION) {
      if (!address || length == 0)
        refuse(EINVAL, {Reason::kBadValue, "a null addr or a zero length"});
      wanted = {wanted.pd, address, length, reinterpret_cast<uintptr_t>(address), wanted.access};
    }
    if (flags & IBV_REREG_MR_CHANGE_PD) wanted.pd = &usable<Pd>(pd);
    if (flags & IBV_REREG_MR_CHANGE_ACCESS) wanted.access = access;
    mr.register_again(wanted);
  });
  return error == 0 ? 0 : IBV_REREG_MR_ERR_INPUT;  // This code says that the old MR is still valid.
}

HV_EXPORT int ibv_dereg_mr(ibv_mr* mr) { return destroy<Mr>(mr); }

HV_EXPORT ibv_ah* ibv_create_ah(ibv_pd* pd, ibv_ah_attr* attr) {
  return pointer([&]() -> ibv_ah* {
    Pd& domain = usable<Pd>(pd);
    if (attr->is_global && std::bit_cast<os::Address>(attr->grh.dgid).is_multicast()) {
      domain.driver().peers().join_multicast();
    }
    return &domain.owner().make<Ah>(domain, *attr);
  });
}

HV_EXPORT int ibv_init_ah_from_wc(ibv_context* context, uint8_t port, ibv_wc* wc, ibv_grh* grh,
                                  ibv_ah_attr* attr) {
  return zero_or_minus_one([&] {
    verbs::check_port(port);
    ibv_grh aligned{};  // The program's GRH may be at any alignment.
    if (grh) std::memcpy(&aligned, static_cast<void*>(grh), sizeof aligned);
    *attr = usable(context).device.port.reply_address(*wc, aligned);
  });
}

HV_EXPORT ibv_ah* ibv_create_ah_from_wc(ibv_pd* pd, ibv_wc* wc, ibv_grh* grh, uint8_t port) {
  if (status([&] { usable<Pd>(pd); }) != 0) return nullptr;
  ibv_ah_attr attr{};
  return ibv_init_ah_from_wc(pd->context, port, wc, grh, &attr) == 0 ? ibv_create_ah(pd, &attr)
                                                                     : nullptr;
}

HV_EXPORT int ibv_destroy_ah(ibv_ah* ah) { return destroy<Ah>(ah); }

}  // namespace hv::abi
