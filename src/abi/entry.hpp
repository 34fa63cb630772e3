// What every exported function does on the way in and out.
#pragma once

#include <system_error>
#include <type_traits>

#include "check/calls.hpp"
#include "os/in_library.hpp"
#include "verbs/context.hpp"

#define HV_EXPORT extern "C" __attribute__((visibility("default")))

namespace hv::abi {

// The name of the running verb, for observers. By default it is the calling function's name, from
// which check::verb_of() derives the public name.
struct Verb {
  Verb(const char* function = __builtin_FUNCTION()) : name(function) {}
  const char* name;
};

// Runs `work` with cancellation disabled. Returns 0; or, if `work` throws, sets errno and returns
// the same value.
template <class Work>
int status(Work work, Verb verb = Verb()) noexcept {
  const os::NoCancel no_cancel;
  const os::InLibrary in_library;
  verbs::Call call(verb.name);
  call.uncancellable = true;
  try {
    check::begin(call);
    work();
    return 0;
  } catch (const os::Error& refusal) {
    return errno = verbs::refused(refusal.error, fault_of(refusal));
  } catch (const std::system_error& error) {
    return errno = verbs::refused(error.code().value(), {Reason::kSystemCall, "pthread_create"});
  } catch (const std::bad_alloc&) {
    return errno = verbs::refused(ENOMEM, {Reason::kSystemCall, "malloc"});
  }
}

// As status(), for the verbs that fail with -1 and errno.
template <class Work>
int zero_or_minus_one(Work work, Verb verb = Verb()) noexcept {
  return status(work, verb) == 0 ? 0 : -1;
}

// As status(), for the verbs that fail with null and errno.
template <class Work>
std::invoke_result_t<Work> pointer(Work work, Verb verb = Verb()) noexcept {
  std::invoke_result_t<Work> made = nullptr;
  status([&] { made = work(); }, verb);
  return made;
}

inline bool inherited(ibv_context* context) { return verbs::Context::of(context).inherited(); }

// Fails a verb outright, and tells the observers.
inline int refusal(int error, const Fault& fault, Verb verb = Verb()) {
  return status([&] { refuse(error, fault); }, verb);
}

[[gnu::noinline]] inline int refuse_inherited(Verb verb = Verb()) {
  return refusal(EINVAL, verbs::kInherited, verb);
}

// usable() checks a control call's argument, and refuses an object that a forked child has
// inherited.
inline verbs::Context& usable(ibv_context* context) {
  verbs::Context& opened = verbs::Context::known(context);
  if (opened.inherited()) refuse(EINVAL, verbs::kInherited);
  return opened;
}

template <class T>
T& usable(typename T::Struct* pointer, int error = EINVAL) {
  T& object = verbs::known<T>(pointer, error);
  if (object.owner().inherited()) refuse(EINVAL, verbs::kInherited);
  return object;
}

// Linux returns ENOENT when asked to destroy an unknown object, and EINVAL from other calls.
constexpr int kNothingToDestroy = ENOENT;

template <class T>
int destroy(typename T::Struct* pointer, Verb verb = Verb()) {
  return status(
      [&] {
        T& object = usable<T>(pointer, kNothingToDestroy);
        object.owner().destroy(object);
      },
      verb);
}

inline int unsupported(const char* what) {
  return refusal(EOPNOTSUPP, {Reason::kUnsupported, what}, what);
}

inline ibv_qp_init_attr_ex extend(const ibv_qp_init_attr& init, ibv_pd* pd) {
  return {init.qp_context, init.send_cq,    init.recv_cq,        init.srq, init.cap,
          init.qp_type,    init.sq_sig_all, IBV_QP_INIT_ATTR_PD, pd};
}

// If the program has closed the driver's descriptors, as a daemon does, this abandons all existing
// objects, as a forked child would. Devices can then be opened again.
void abandon_device_if_lost();

// These fill in the function pointers of a context, which the inline functions of
// <infiniband/verbs.h> call.
void add_device_ops(verbs_context& verbs);
void add_memory_ops(verbs_context& verbs);
void add_cq_ops(verbs_context& verbs);
void add_qp_ops(verbs_context& verbs);
// The data path does not check whether a context was inherited. So in a forked child these two
// replace its function pointers with functions that refuse.
void disown_cq_ops(verbs_context& verbs);
void disown_qp_ops(verbs_context& verbs);
// Wraps the data path's function pointers, so that observers see those verbs as they see control
// calls.
void add_observed_ops(verbs_context& verbs);

}  // namespace hv::abi
