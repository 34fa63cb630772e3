// Owners of verbs objects, and waiting for what they report.
#pragma once

#include <infiniband/verbs.h>

#include <iosfwd>
#include <memory>

#include "support/buffer.hpp"
#include "support/failure.hpp"
#include "support/wait.hpp"

namespace hv::test {

// A refusal to destroy fails the test.
struct Destroy {
  void operator()(ibv_context* context) const;
  void operator()(ibv_pd* pd) const;
  void operator()(ibv_mr* mr) const;
  void operator()(ibv_comp_channel* channel) const;
  void operator()(ibv_cq* cq) const;
  void operator()(ibv_srq* srq) const;
  void operator()(ibv_qp* qp) const;
  void operator()(ibv_ah* ah) const;
  void operator()(ibv_td* td) const;
  void operator()(ibv_dm* dm) const;
  void operator()(ibv_mw* mw) const;
  void operator()(ibv_xrcd* xrcd) const;
};

// Converts to the plain pointer, so that calls read as they do in C.
template <class T>
struct Owned : std::unique_ptr<T, Destroy> {
  using std::unique_ptr<T, Destroy>::unique_ptr;
  operator T*() const { return this->get(); }
};

// Takes what a verb returned, and throws if that is null.
template <class T>
Owned<T> own(T* object, const char* verb = "creating a verbs object") {
  require(object != nullptr, verb);
  return Owned<T>(object);
}

// The errno of a verb that returned null, or 0 after destroying what it made.
template <class T>
int refusal(T* object) {
  if (object == nullptr) return errno;
  Destroy{}(object);
  return 0;
}

inline constexpr unsigned kRemoteAccess =
    IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
inline constexpr unsigned kFullAccess = IBV_ACCESS_LOCAL_WRITE | kRemoteAccess;

Owned<ibv_context> open_device(size_t index = 0);
int open_contexts();
ibv_device_attr limits_of(ibv_context* context);
Owned<ibv_mr> register_memory(ibv_pd* pd, Bytes bytes, unsigned access = kFullAccess);

ibv_qp_attr attributes_of(ibv_qp* qp);
ibv_qp_state state_of(ibv_qp* qp);
// For the transitions that need no other attribute. Returns the verb's result.
int set_state(ibv_qp* qp, ibv_qp_state state);

// These throw if nothing comes before the deadline. The event is already acknowledged.
ibv_wc next_completion(ibv_cq* cq);
ibv_async_event next_event(ibv_context* context);

bool stays_empty(ibv_cq* cq);
bool readable(int descriptor, std::chrono::milliseconds limit);

// What a completion must say, as in EXPECT_EQ(endpoint.next(), done(7)).
struct Outcome {
  uint64_t id;
  ibv_wc_status status;
};

inline Outcome done(uint64_t id) { return {id, IBV_WC_SUCCESS}; }
inline Outcome failed(uint64_t id, ibv_wc_status status) { return {id, status}; }
inline Outcome flushed(uint64_t id) { return {id, IBV_WC_WR_FLUSH_ERR}; }

// A failure other than a flush must also give its reason in vendor_err.
bool operator==(const ibv_wc& completion, const Outcome& outcome);
void PrintTo(const Outcome& outcome, std::ostream* out);

}  // namespace hv::test

void PrintTo(const ibv_wc& completion, std::ostream* out);
void PrintTo(ibv_wc_status status, std::ostream* out);
void PrintTo(ibv_event_type type, std::ostream* out);
