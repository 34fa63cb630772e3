// What every exported function does on the way in and out.
#pragma once

#include <system_error>
#include <type_traits>

#include "check/calls.hpp"
#include "os/in_library.hpp"
#include "verbs/context.hpp"

#define HV_EXPORT extern "C" __attribute__((visibility("default")))

namespace hv::abi {

// Which verb is running. By default it is the caller's name, which check::verb_of() tidies.
struct Verb {
  Verb(const char* function = __builtin_FUNCTION()) : name(function) {}
  const char* name;
};

// Runs `work` and returns 0, or sets errno and returns that. It is no cancellation point.
template <class Work>
int status(Work work, Verb verb = Verb()) noexcept {
  const os::NoCancel no_cancel;
  const os::InLibrary in_library;
  const verbs::Call call(verb.name);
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

// For the calls that fail with -1 and errno.
template <class Work>
int zero_or_minus_one(Work work, Verb verb = Verb()) noexcept {
  return status(work, verb) == 0 ? 0 : -1;
}

// For those that fail with null and errno.
template <class Work>
std::invoke_result_t<Work> pointer(Work work, Verb verb = Verb()) noexcept {
  std::invoke_result_t<Work> made = nullptr;
  status([&] { made = work(); }, verb);
  return made;
}

inline bool inherited(ibv_context* context) { return verbs::Context::of(context).inherited(); }

// For a call that has no other work.
inline int refusal(int error, const Fault& fault, Verb verb = Verb()) {
  return status([&] { refuse(error, fault); }, verb);
}

[[gnu::noinline]] inline int refuse_inherited(Verb verb = Verb()) {
  return refusal(EINVAL, verbs::kInherited, verb);
}

// These two are for a control call's arguments.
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

// Linux gives this for an object that it cannot find to destroy, and EINVAL in other calls.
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

// If the program has closed the open device's descriptors, as a daemon does, this treats all that
// was made so far as a forked child would. The device can then be opened anew.
void abandon_device_if_lost();

// Each file fills in the slots through which the header's inline functions reach it.
void add_device_ops(verbs_context& verbs);
void add_memory_ops(verbs_context& verbs);
void add_cq_ops(verbs_context& verbs);
void add_qp_ops(verbs_context& verbs);
// For a forked child. The data path does not ask whether a context is its parent's, so these make
// its slots refuse.
void disown_cq_ops(verbs_context& verbs);
void disown_qp_ops(verbs_context& verbs);
// Puts wrappers in the data path's slots, which make those verbs calls like any other.
void add_observed_ops(verbs_context& verbs);

}  // namespace hv::abi
