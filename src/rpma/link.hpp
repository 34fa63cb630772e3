// The state of a connection.
#pragma once

#include <mutex>

#include "rpma/cq.hpp"
#include "rpma/region.hpp"
#include "rpma/srq.hpp"

namespace hostverbs::internal {

// A copy of a CM event's private data.
struct PrivateData {
  alignas(std::max_align_t) std::array<std::byte, UINT8_MAX> bytes;  // C callers cast it.
  size_t size = 0;
};

// Owns a connection's rdma_cm_id. An id that came with a request is rejected unless it has been
// accepted.
class Endpoint {
 public:
  Endpoint(Owned<rdma_cm_id> id, bool passive) : id_(std::move(id)), passive_(passive) {}
  Endpoint(Endpoint&&) noexcept = default;
  Endpoint& operator=(Endpoint&&) = delete;
  ~Endpoint();

  [[nodiscard]] rdma_cm_id* get() const { return id_.get(); }
  [[nodiscard]] bool passive() const { return passive_; }
  // Gives the id a channel of its own, so that it needs no listener.
  void separate();
  void start(std::span<const std::byte> private_data);

 private:
  Owned<rdma_event_channel> events_;
  Owned<rdma_cm_id> id_;
  bool passive_;
  bool started_ = false;
};

// A connection. Its members are in the order of their making, so that a failure undoes the steps in
// reverse. `post_lock_` guards posting.
class Link {
 public:
  Link(std::shared_ptr<Domain> domain, Endpoint endpoint, const ConnectionConfig& config,
       const PrivateData& received);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link();

  // connection.cpp
  std::optional<Event> next_event(Timeout timeout);

  // operations.cpp
  template <class Submit>
  Posted post(const SendSlot& slot, Submit submit) {
    const BiasedLock::Guard held(post_lock_);
    SendSlots& slots = *slots_;
    if (!slots.has_room()) [[unlikely]] {
      if (make_room() != Room::kFree) return {false};
    }
    return slots.post(slot, submit);
  }

  // Fills in the request's wr_id, link and signal.
  Posted post_send(const SendSlot& slot, ibv_send_wr& request) {
    return post(slot, [&](uint64_t id, unsigned flags) { return submit(request, id, flags); });
  }

  // `build` adds one request to the extended QP.
  template <class Build>
  Posted post_native(const SendSlot& slot, unsigned extra_flags, Build build) {
    return post(slot, [&](uint64_t id, unsigned flags) {
      ibv_wr_start(native_);
      native_->wr_id = id;
      native_->wr_flags = flags | extra_flags;
      build(native_);
      return posted(ibv_wr_complete(native_), "ibv_wr_complete");
    });
  }

  Posted transfer(Operation operation, ibv_wr_opcode opcode, const RemoteSpan& remote, Pieces local,
                  uint32_t immediate, Options options);
  Posted send(ibv_wr_opcode opcode, Pieces from, uint32_t immediate, Options options);
  Posted fenced_write(const RemoteSpan& to, const LocalSpan& from, unsigned flags, Options options);
  Posted atomic(Operation operation, const RemoteSpan& at, uint64_t operand, uint64_t swap,
                const LocalSpan& old, Options options);
  bool wait_for_room(Timeout timeout);
  void require_messages() const;

  // flush.cpp
  [[nodiscard]] std::optional<FlushMethod> flush_method(const RemoteSpan& range, Flush type) const;
  Posted flush(const RemoteSpan& range, Flush type, Options options);
  Offer offer(const std::shared_ptr<Region>& region);

 private:
  friend Connection;

  enum class Room { kFree, kLater, kAfterPoll };

  // The library's own registered memory, on a page of its own for the sake of ibv_fork_init.
  struct alignas(4096) Scratch {
    Offer request;   // The range of a flush request, on either side.
    std::byte sink;  // Where a flush by reading puts its byte.
  };

  struct DestroyQp {
    void operator()(rdma_cm_id* id) const { rdma_destroy_qp(id); }
  };

  void create_cqs(const ConnectionConfig& config);
  void create_qp(const ConnectionConfig& config);
  std::optional<Event> take_event();

  Posted submit(ibv_send_wr& request, uint64_t id, unsigned flags) {
    request.wr_id = id;
    request.next = nullptr;
    request.send_flags |= flags;
    ibv_send_wr* refused;
    return posted(ibv_post_send(qp_, &request, &refused), "ibv_post_send");
  }
  Room make_room();

  [[nodiscard]] ibv_sge scratch_sge(const void* field, uint32_t size) const;
  Posted request_flush(const RemoteSpan& range, SendSlot slot);
  void expect_message();
  void answer_request();
  ibv_wc_status sync_offered(const ibv_wc& request);

  std::shared_ptr<Domain> domain_;
  std::shared_ptr<Srq> srq_;
  Endpoint endpoint_;
  std::unique_ptr<Scratch> scratch_;
  Owned<ibv_mr> scratch_mr_;
  std::shared_ptr<Cq> cq_;
  std::shared_ptr<Cq> rcq_;
  std::unique_ptr<rdma_cm_id, DestroyQp> qp_owner_;

  BiasedLock post_lock_;  // Taken before a CQ's lock. Guards the posting side of the slots.
  SendSlots* slots_ = nullptr;
  ibv_qp* qp_ = nullptr;
  uint32_t max_pieces_;
  ibv_qp_ex* native_ = nullptr;
  Usage native_verbs_ = Usage::kNone;  // The FLUSH and ATOMIC WRITE verbs that this QP can post.

  FlushRequests flush_requests_;
  bool expecting_ = false;  // A receive for the next reply is posted.
  std::atomic<bool> direct_write_to_pmem_{false};
  std::mutex offers_lock_;                     // Guards `offers_`.
  std::vector<std::weak_ptr<Region>> offers_;  // The regions that flush requests may name.
  std::optional<ibv_wc_status> unsent_reply_;  // A flush's reply that waits for a send slot.

  PrivateData received_;
};

// A Listener's id.
struct Port {
  std::shared_ptr<Domain> domain;
  Owned<rdma_event_channel> events;
  Owned<rdma_cm_id> id;
};

}  // namespace hostverbs::internal
