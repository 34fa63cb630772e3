// The rules on a WR's buffers, which belong to the device from the post until the WR is retired.
#pragma once

#include <deque>

#include "check/memory_rules.hpp"
#include "check/request.hpp"
#include "verbs/qp.hpp"

namespace hv::check {

// Watches one QP. It takes a checksum of each WR's buffers, and compares it when the WR is retired.
// The QP's send lock guards it, but for the counts of receives.
class BufferRules final : public verbs::QpObserver {
 public:
  BufferRules(MemoryRules& rules, verbs::Qp& qp);
  ~BufferRules() override { forget_posted(); }

  void posting(const ibv_send_wr& wr, uint32_t count) override;
  Outcome admit(uint32_t count) override;
  void placing() override;
  void finished(uint32_t count, const Outcome& outcome) override;
  void emptied(bool destroyed) override;
  void received(const queue::Cqe& cqe) override;
  void polled(const queue::Completion& completion, ibv_wc& wc) override;
  void modified(ibv_qp_state from, const ibv_qp_attr& attr) override;

 private:
  // Counts of everything from which the program could learn that a WR was delivered.
  struct News {
    uint32_t polled = 0;  // Receives from the peer's process.
    uint32_t psn = 0;     // The next that this QP expects.
  };

  // A send WR that is not yet retired.
  struct Posted : SendRecord {
    using SendRecord::SendRecord;

    Site site = 0;
    uint32_t peer_qpn = 0;
    bool exempt = false;               // It has had its finding, or has failed.
    std::optional<uint32_t> checksum;  // Empty if the buffers are not watched.
    News news;                         // At the post, as are the next two.
    Landings::Moment fetches = 0;
    Landings::Moment receives = 0;
    // The rest is for an RDMA READ or an atomic. Its checksum is that of the old bytes until the
    // device begins to write, and that of the result once the WR has finished.
    Landings::Ticket fetch = 0;
    bool watched = false;
    bool tried = false;
  };

  class SendUser;

  Posted* find(uint32_t count);
  void forget_posted();
  bool check_memory(const Posted& request);
  void show_target(const Posted& request);
  bool is_sampled(const Posted& request);
  std::optional<uint32_t> checksum_of(const Posted& request, bool posting);
  bool has_changed(const Posted& request);
  void compare_with_earlier(const Posted& request);
  void check_before_result(Posted& request);
  void check_retired(const Posted& request);
  void report_change(const Posted& request, const char* action);
  [[nodiscard]] News news_from(uint32_t peer_qpn) const;
  bool take_in_arrivals(const Posted& request);
  [[nodiscard]] bool was_written_to(const Posted& request) const;
  bool may_know_of_end(const Posted& request);
  void check_receive(const queue::Completion& completion);

  MemoryRules& rules_;
  Checker& checker_ = rules_.checker;
  verbs::Qp& qp_;
  std::deque<Posted> posted_;
  uint32_t retired_ = 0;
  uint32_t finished_ = 0;
  // It has posted an unsignaled RDMA READ or atomic, so it may watch buffers for their results.
  bool watches_memory_ = false;
  std::shared_ptr<ProcessView> peer_;  // Null unless the QP is connected within this host.
  uint64_t long_bytes_ = 0;
  uint32_t long_requests_ = 0;
  shm::HazardHint hint_{qp_.driver().shared.hazards, true};

  // Written under the receive CQ's lock.
  os::Relaxed<uint32_t> receives_polled_;
  // The PSN that the QP would expect if it had received nothing but sends.
  os::Relaxed<uint32_t> psn_of_sends_;
  os::Relaxed<uint32_t> mtu_{1};  // In bytes.
};

}  // namespace hv::check
