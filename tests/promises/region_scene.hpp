// For tests that unmap, replace, free or protect memory while it is registered.
#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <thread>

#include "support/peer.hpp"

namespace hv::test::region_scene {

inline constexpr int kReadWrite = PROT_READ | PROT_WRITE;
inline constexpr uint32_t kLength = 256;
inline constexpr uint64_t kAddend = 5;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define REQUIRE_GLIBC_HEAP() GTEST_SKIP() << "the sanitizer's free stands before the library's"
#else
#define REQUIRE_GLIBC_HEAP() (void)0
#endif

// Pages that last until the test's process ends. A Buffer would unmap whatever had replaced them.
inline Bytes map_pages(size_t count, int kind = MAP_PRIVATE, void* at = nullptr) {
  void* start =
      mmap(at, count * kPage, kReadWrite, kind | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
  require(start != MAP_FAILED, "mmap");
  return {static_cast<uint8_t*>(start), count * kPage};
}

inline Bytes allocate(size_t size) { return {static_cast<uint8_t*>(malloc(size)), size}; }
inline Bytes page(Bytes pages, size_t index) { return pages.subspan(index * kPage, kPage); }

inline void protect(Bytes pages, int protection) {
  require_zero(mprotect(pages.data(), pages.size(), protection), "mprotect");
}

// Each way in which a request meets our memory.
enum class Access { kWritten, kRead, kAdded, kReceived, kSent, kWrittenFrom, kReadInto };

// Keeps one process inside ibv_poll_cq while another makes a request. A target that polls may
// execute the request itself, and one that does not is reached from outside.
class Polling {
 public:
  enum State { kIdle, kPolling };

  explicit Polling(std::atomic<State>* shared) : state_(shared) {}

  template <class Request>
  bool request_meanwhile(Request request) const {
    EXPECT_TRUE(eventually([&] { return *state_ == kPolling; }));
    const bool succeeded = request();
    *state_ = kIdle;
    return succeeded;
  }

  // `cq` stays empty.
  void poll_until_done(ibv_cq* cq) const {
    ibv_wc none{};
    *state_ = kPolling;
    for (const auto end = Clock::now() + kDeadline; *state_ == kPolling && Clock::now() < end;) {
      for (int i = 0; i < 1000; ++i) ASSERT_EQ(ibv_poll_cq(cq, 1, &none), 0);
      std::this_thread::yield();  // The requester may need this processor.
    }
  }

 private:
  std::atomic<State>* state_;
};

// Made before the peer is forked.
struct SharedWithPeer {
  Shared<std::atomic<Polling::State>> polling_state;
  Shared<std::atomic<uint64_t>> progress;  // The peer's count of its requests.
};

// A region in the test's process, and a peer to access it with.
struct Scene : SharedWithPeer, Pair {
  Scene() : Pair({.recv_cq_size = 16}) {}

  void expose(Bytes bytes) {
    mr = register_memory(self.pd, bytes);
    peer([region = *mr](Endpoint& e) { e.aim_at(region); });
  }

  // Bytes arrive as pattern 2, and leave as pattern 1, which prepare() has put there.
  static void prepare(Bytes bytes) { fill(bytes.first(kLength), 1); }

  // Whether the request succeeded. It has a QP of its own, as a failure ends a connection.
  bool run(Access access, Bytes bytes) {
    const size_t qp = self.add_qp();
    join(peer, self, peer.add_qp(), qp);
    peer([region = *mr, qp](Endpoint& e) { e.aim_at(region, qp); });
    peer.fill(0, kLength, 2);
    const ibv_sge ours{address_of(bytes.data()), kLength, mr->lkey};
    const auto by_peer = [&](ibv_wr_opcode op, uint32_t length) {
      return execute_in_peer({.op = op,
                              .length = length,
                              .remote_offset = ours.addr - address_of(mr->addr),
                              .compare_add = kAddend,
                              .qp = qp});
    };
    const auto by_self = [&](ibv_wr_opcode op) { return execute({.op = op, .qp = qp}, ours); };
    switch (access) {
      case Access::kWritten:
        return by_peer(IBV_WR_RDMA_WRITE, kLength);
      case Access::kRead:
        return by_peer(IBV_WR_RDMA_READ, kLength);
      case Access::kAdded:
        return by_peer(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
      case Access::kReceived:
        require_zero(self.try_receive({.qp = qp}, {ours}), "ibv_post_recv");
        by_peer(IBV_WR_SEND, kLength);
        return self.next_receive().status == IBV_WC_SUCCESS;
      case Access::kSent:
        peer.receive({.qp = qp});
        return by_self(IBV_WR_SEND) && peer.next_receive().status == IBV_WC_SUCCESS;
      case Access::kWrittenFrom:
        return by_self(IBV_WR_RDMA_WRITE);
      case Access::kReadInto:
        return by_self(IBV_WR_RDMA_READ);
    }
    return false;
  }

  static bool leaves(Access access) {
    return access == Access::kRead || access == Access::kSent || access == Access::kWrittenFrom;
  }

  static uint64_t first_word_prepared() {
    uint64_t word = 0;
    fill({reinterpret_cast<uint8_t*>(&word), 8}, 1);
    return word;
  }

  // Whether the peer has got what prepare() put there, if it was to get anything.
  bool peer_saw_prepared(Access access) {
    if (access == Access::kAdded) return peer.word(0) == first_word_prepared();
    return !leaves(access) || peer.holds(0, kLength, 1);
  }

  bool took_effect(Access access, Bytes bytes) {
    uint64_t word = 0;
    memcpy(&word, bytes.data(), 8);
    return peer_saw_prepared(access) &&
           (access == Access::kAdded ? word == first_word_prepared() + kAddend
                                     : holds(bytes.first(kLength), leaves(access) ? 1 : 2));
  }

  bool works(Access access, Bytes bytes) {
    prepare(bytes);
    return run(access, bytes) && took_effect(access, bytes);
  }

  // For bytes that were prepared, and whose pages have gone since.
  void expect_old_pages_or_failure(Access access, Bytes bytes) {
    EXPECT_TRUE(!run(access, bytes) || peer_saw_prepared(access));
  }

  // The same, where something else is mapped now.
  void expect_successor_untouched(Access access, Bytes bytes) {
    fill(bytes.first(kLength), 3);
    expect_old_pages_or_failure(access, bytes);
    EXPECT_TRUE(holds(bytes.first(kLength), 3));
  }

  Owned<ibv_mr> mr;
  bool target_polls = false;

 private:
  bool execute_in_peer(const Request& request) {
    if (!target_polls) return peer.execute(request) == IBV_WC_SUCCESS;
    const Polling polling(polling_state.get());
    peer.launch([=](Endpoint& e) {
      return polling.request_meanwhile([&] { return e.execute(request) == IBV_WC_SUCCESS; });
    });
    polling.poll_until_done(self.cq);
    return peer.result<bool>();
  }

  bool execute(const Request& request, const ibv_sge& sge) {
    const auto attempt = [&] {
      require_zero(self.try_post(request, {sge}), "ibv_post_send");
      return self.next().status == IBV_WC_SUCCESS;
    };
    if (!target_polls) return attempt();
    const Polling polling(polling_state.get());
    peer.launch([=](Endpoint& e) { polling.poll_until_done(e.cq); });
    const bool succeeded = polling.request_meanwhile(attempt);
    peer.result();
    return succeeded;
  }
};

}  // namespace hv::test::region_scene
