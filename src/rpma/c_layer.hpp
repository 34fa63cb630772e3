// What librpma.h's handles are, and how exceptions become its codes.
#pragma once

#include <librpma.h>

#include <atomic>
#include <cstring>
#include <utility>

#include "rpma/owned.hpp"

struct rpma_peer {
  hostverbs::rpma::Peer peer;
};

// librpma turns a usage into access flags, and compares no operation but a flush with it. So `span`
// has every usage that those flags allow.
struct rpma_mr_local {
  hostverbs::rpma::LocalRegion region;
  hostverbs::rpma::LocalSpan span;
  uint8_t usage;  // The usage that the program asked for.
};

struct rpma_mr_remote {
  hostverbs::rpma::RemoteRegion region;
  hostverbs::rpma::RemoteSpan span;
};

struct rpma_cq {
  hostverbs::rpma::CompletionQueue queue;
};

struct rpma_srq {
  hostverbs::rpma::SharedReceiveQueue queue;
  mutable rpma_cq rcq{queue.receive_cq()};
};

struct rpma_ep {
  hostverbs::rpma::Listener listener;
};

struct rpma_conn {
  hostverbs::rpma::Connection connection;
  mutable rpma_cq cq{connection.cq()};
  mutable rpma_cq rcq{connection.receive_cq()};
};

// A connection that has not been started.
struct rpma_conn_req {
  std::unique_ptr<rpma_conn> conn;
};

// librpma lets threads share a configuration, even while one of them changes it.
struct rpma_peer_cfg {
  std::atomic<bool> direct_write_to_pmem;
};

struct rpma_srq_cfg {
  static constexpr hostverbs::rpma::SharedReceiveConfig kDefaults{};
  std::atomic<uint32_t> rq_size{kDefaults.rq_size};
  std::atomic<uint32_t> rcq_size{kDefaults.rcq_size};
};

struct rpma_conn_cfg {
  static constexpr hostverbs::rpma::ConnectionConfig kDefaults{};
  std::atomic<int> timeout{kDefaults.resolve_timeout.count()};
  std::atomic<uint32_t> sq_size{kDefaults.sq_size};
  std::atomic<uint32_t> rq_size{kDefaults.rq_size};
  std::atomic<uint32_t> cq_size{kDefaults.cq_size};
  std::atomic<uint32_t> rcq_size{kDefaults.rcq_size};
  std::atomic<bool> shared_channel{kDefaults.shared_channel};
  std::atomic<rpma_srq*> srq{nullptr};
};

namespace hostverbs::internal {

// The C function that a log line is about.
struct ApiCall {
  ApiCall(const char* in_function = __builtin_FUNCTION(), const char* in_file = __builtin_FILE(),
          int at_line = __builtin_LINE())
      : function(in_function), file(in_file), line(at_line) {}

  const char* function;
  const char* file;
  int line;
};

void log(rpma_log_level level, const char* message, const ApiCall& caller = {});

// Logs an error, sets errno to its cause, and returns its code. A whole ApiCall would be put on the
// stack by every call, even one that succeeds.
int report(const std::exception& error, const char* function, const char* file, int line);

// Runs `body`, which returns a code or nothing. A cancelled thread must be able to unwind through
// here, so this is not noexcept, and does not catch everything.
template <class Body>
int guarded(Body body, ApiCall caller = {}) {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return 0;
    } else {
      return body();
    }
  } catch (const std::exception& error) {
    return report(error, caller.function, caller.file, caller.line);
  }
}

// Stores what `compute` makes of a handle.
template <class Handle, class Result, class Compute>
int get(Handle* handle, Result* result, Compute compute, ApiCall caller = {}) {
  if (!handle || !result) return RPMA_E_INVAL;
  return guarded([&] { *result = compute(*handle); }, caller);
}

template <class Handle>
int destroy(Handle** handle, ApiCall caller = {}) {
  if (!handle) return RPMA_E_INVAL;
  const Teardown teardown;
  delete std::exchange(*handle, nullptr);
  return guarded([&] { teardown.throw_first(); }, caller);
}

// C may pass any int for an enum, which C++ must then not load as that enum.
template <class Enum>
int number_of(const Enum& value) {
  int number = 0;
  static_assert(sizeof value == sizeof number);
  std::memcpy(&number, &value, sizeof number);
  return number;
}

}  // namespace hostverbs::internal
