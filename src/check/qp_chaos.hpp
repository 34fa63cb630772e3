// Chaos for a QP's requests: it delays and reorders them, and spoils their failed completions.
#pragma once

#include <deque>

#include "check/chaos_log.hpp"
#include "check/pace.hpp"
#include "check/request.hpp"
#include "verbs/qp.hpp"

namespace hv::check {

// When the oldest withheld CQE of one queue may be polled. The lock of the queue's CQ guards it.
struct CqeDelay {
  os::Instant next_release(os::Instant now) {
    if (!ends) ends = now + pace.next_delay(least, most);
    return *ends;
  }

  Pace pace;
  uint64_t least;  // Microseconds.
  uint64_t most;
  std::optional<os::Instant> ends;
};

// The send lock guards it, but for the CqeDelays.
class QpChaos final : public verbs::QpObserver {
 public:
  // `number` counts the process's QPs, so that a seed gives a QP the same choices in every run.
  QpChaos(Process& process, verbs::Qp& qp, uint64_t number);

  void posting(const ibv_send_wr& wr, uint32_t count) override;
  void queued(ibv_send_wr& wr) override;
  Outcome admit(uint32_t count) override;
  void finished(uint32_t count, const Outcome& outcome) override;
  void emptied(bool destroyed) override;
  void polled(const queue::Completion& completion, ibv_wc& wc) override;
  void modified(ibv_qp_state from, const ibv_qp_attr& attr) override;

  // True between two writes that have changed places. The first WR's CQE then comes too early, as
  // its bytes have yet to go.
  [[nodiscard]] bool is_between_swapped_writes() const {
    return !held_.empty() && held_.front().swapped_with_earlier && qp_.state() != IBV_QPS_ERR;
  }

  CqeDelay sends;
  CqeDelay receives;

 private:
  // Bytes that a later write puts into what a read returns.
  struct Patch {
    uint64_t offset;
    std::vector<std::byte> bytes;
  };
  // A request that has not finished.
  struct Held : SendRecord {
    Site site;
    os::Instant due;               // When it may run. The epoch, once it may.
    std::vector<std::byte> early;  // Its bytes as they were before an earlier fetch changed them.
    std::vector<Patch> patches;
    ibv_send_wr* stored = nullptr;  // The send queue's copy.
    bool may_swap = false;
    bool swapped_with_earlier = false;
  };

  void overtake_fetches(const ibv_send_wr& wr, Held& request);
  void swap_relaxed_writes(Held& first, Held& second);
  [[nodiscard]] bool has_lost_bytes(uint32_t count) const;
  std::optional<os::Range> relaxed_target(shm::SegmentHeader& peer, const Held& write) const;
  std::vector<std::byte> bytes_of(const ibv_send_wr& wr, const Held& request, uint64_t offset,
                                  size_t size);
  bool transfer(bool write, const SendRecord& request, uint64_t offset,
                std::span<const std::byte> bytes);

  Process& process_;
  verbs::Qp& qp_;
  Pace requests_;
  Dice swaps_;
  Pace swap_gaps_;
  std::deque<Held> held_;
  uint32_t oldest_count_ = 0;           // That of held_.front().
  uint64_t copied_bytes_ = 0;           // In all of held_.
  std::optional<uint32_t> lost_write_;  // The count of a swapped write whose bytes never went.
  os::Relaxed<bool> has_local_peer_;
  shm::HazardHint hint_{qp_.driver().shared.hazards};
};

}  // namespace hv::check
