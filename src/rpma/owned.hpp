// Owners of verbs objects, and what becomes of errors in making and destroying them.
#pragma once

#include <rdma/rdma_cma.h>

#include <cerrno>
#include <hostverbs/rpma.hpp>

namespace hostverbs::internal {

using namespace rpma;
using detail::fail;

// Gives the library the private state behind a public handle.
struct Access {
  template <class State>
  static const std::shared_ptr<State>& share(const detail::Owner<State>& owner) {
    static_cast<void>(owner.state());
    return owner.state_;
  }

  template <class Handle, class State>
  static Handle wrap(std::shared_ptr<State> state) {
    Handle handle;
    handle.state_ = std::move(state);
    return handle;
  }
};

// librdmacm returns -1 and sets errno. Verbs returns the errno, which some providers negate.
inline int cause_of(int result) { return result == -1 ? errno : result < 0 ? -result : result; }

[[noreturn]] void fail_call(const char* call, int cause, Errc kind = Errc::kProvider);

inline void check(int result, const char* call) {
  if (result != 0) fail_call(call, cause_of(result));
}

// Remembers the first error of the destructors that this thread runs while it exists.
class Teardown {
 public:
  Teardown();
  Teardown(const Teardown&) = delete;
  Teardown& operator=(const Teardown&) = delete;
  ~Teardown();

  static void note(int result, const char* call);
  void throw_first() const;

 private:
  Teardown* outer_;
  const char* call_ = nullptr;
  int cause_ = 0;
};

struct Destroy {
  void operator()(ibv_pd* pd) const { Teardown::note(ibv_dealloc_pd(pd), "ibv_dealloc_pd"); }
  void operator()(ibv_mr* mr) const { Teardown::note(ibv_dereg_mr(mr), "ibv_dereg_mr"); }
  void operator()(ibv_cq* cq) const { Teardown::note(ibv_destroy_cq(cq), "ibv_destroy_cq"); }
  void operator()(ibv_srq* srq) const { Teardown::note(ibv_destroy_srq(srq), "ibv_destroy_srq"); }
  void operator()(ibv_comp_channel* channel) const {
    Teardown::note(ibv_destroy_comp_channel(channel), "ibv_destroy_comp_channel");
  }
  void operator()(rdma_cm_id* id) const { Teardown::note(rdma_destroy_id(id), "rdma_destroy_id"); }
  void operator()(rdma_event_channel* channel) const { rdma_destroy_event_channel(channel); }
  void operator()(rdma_addrinfo* info) const { rdma_freeaddrinfo(info); }
};

template <class Object>
using Owned = std::unique_ptr<Object, Destroy>;

// Takes ownership of the object that `call` has just returned, or throws if that is null.
template <class Object>
Owned<Object> own(Object* object, const char* call) {
  if (!object) fail_call(call, errno);
  return Owned<Object>(object);
}

}  // namespace hostverbs::internal
