// What the tests of shareable allocations need beyond rdma-core 44's header.
#pragma once

#include <infiniband/verbs.h>

extern "C" {
struct ibv_buf;
void* ibv_alloc_buf(ibv_pd* pd, size_t size, ibv_buf** handle);
void ibv_free_buf(ibv_buf* handle);
}

namespace hv::test {

// A sanitizer's allocator stands before the library, and --memory=share then shares nothing.
#ifdef HOSTVERBS_SANITIZED
inline constexpr bool kCanShare = false;
#else
inline constexpr bool kCanShare = true;
#endif

}  // namespace hv::test
