// What every exported function does on the way in and out.
#pragma once

#include <system_error>
#include <type_traits>

#include "device/context.hpp"
#include "device/observer.hpp"

#define HV_EXPORT extern "C" __attribute__((visibility("default")))

namespace hv::abi {

// Runs `work` and returns 0, or sets errno and returns that. It is no cancellation point.
template <class Work>
int status(Work work) noexcept {
  const os::NoCancel no_cancel;
  try {
    work();
    return 0;
  } catch (const Refusal& refusal) {
    return errno = device::refused(refusal.error, refusal.fault);
  } catch (const std::system_error& error) {
    return errno = device::refused(error.code().value(), {Reason::kSystemCall, "pthread_create"});
  } catch (const std::bad_alloc&) {
    return errno = device::refused(ENOMEM, {Reason::kSystemCall, "malloc"});
  }
}

// For the calls that fail with -1 and errno.
template <class Work>
int zero_or_minus_one(Work work) noexcept {
  return status(work) == 0 ? 0 : -1;
}

// For those that fail with null and errno.
template <class Work>
std::invoke_result_t<Work> pointer(Work work) noexcept {
  std::invoke_result_t<Work> made = nullptr;
  status([&] { made = work(); });
  return made;
}

inline bool inherited(ibv_context* context) { return device::Context::of(context).inherited(); }

inline int refuse_inherited() {
  return errno = device::refused(EINVAL, {Reason::kParentsObject, "context"});
}

inline device::Context& usable(ibv_context* context) {
  if (inherited(context)) refuse(EINVAL, {Reason::kParentsObject, "context"});
  return device::Context::of(context);
}

template <class T>
T& usable(T& object) {
  usable(object.owner().handle());
  return object;
}

inline int destroy(device::Object& object) {
  return status([&] { usable(object).owner().destroy(object); });
}

inline int unsupported(const char* what) {
  return errno = device::refused(EOPNOTSUPP, {Reason::kUnsupported, what});
}

inline ibv_qp_init_attr_ex extend(const ibv_qp_init_attr& init, ibv_pd* pd) {
  return {init.qp_context, init.send_cq,    init.recv_cq,        init.srq, init.cap,
          init.qp_type,    init.sq_sig_all, IBV_QP_INIT_ATTR_PD, pd};
}

// Each file fills in the slots through which the header's inline functions reach it.
void add_device_slots(verbs_context& verbs);
void add_cq_slots(verbs_context& verbs);
void add_qp_slots(verbs_context& verbs);
void add_lacking_slots(verbs_context& verbs);

}  // namespace hv::abi
