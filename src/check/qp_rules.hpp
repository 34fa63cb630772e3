// The rules about one QP. qp_rules.cpp follows its WRs and states, and failures.cpp explains the
// WRs that are refused, fail or wait.
#pragma once

#include <deque>

#include "check/checker.hpp"
#include "check/request.hpp"
#include "verbs/qp.hpp"

namespace hv::check {

// Remembers each send WR from its post until it is retired, with the stack of the post. The members
// say which lock guards them.
class QpRules final : public verbs::QpObserver {
 public:
  QpRules(Checker& checker, verbs::Qp& qp);
  ~QpRules() override;

  void posting(const ibv_send_wr& wr, uint32_t count) override;
  void waits(uint32_t count, const Outcome& outcome) override;
  void dropped(uint32_t count, const Fault& fault) override;
  void finished(uint32_t count, const Outcome& outcome) override;
  void send_refused(const ibv_send_wr& wr, int error, const Fault& fault) override;
  void discarded(const queue::Completion& completion) override;
  void discarded_receives(uint32_t count) override { lost_receives_ += count; }
  void emptied(bool destroyed) override;
  void received(const queue::Cqe& cqe) override;
  void polled(const queue::Completion& completion, ibv_wc& wc) override;
  void modified(ibv_qp_state from, const ibv_qp_attr& attr) override;
  void event_fetched(ibv_event_type event) override;
  void rejected(const ibv_send_wr& wr, const Fault& fault) override;

 private:
  struct Posted : SendRecord {
    using SendRecord::SendRecord;

    Site site = 0;
    uint32_t peer_qpn = 0;
    bool signaled = false;
    os::Instant waiting_since = os::kNever;
    bool found_no_receive = false;
    bool is_overdue = false;  // Its endless wait has been reported.
    Hang hang;
  };
  // What became of a request that did not simply succeed.
  enum class Ending { kFailed, kWaited, kWaitsForEver };

  // The WR with this count, or null if it has been retired.
  Posted* find(uint32_t count);
  Detail describe(const Posted& request, const char* label = "request");
  static std::string title(const SendRecord& request);

  void check_fence(Posted& request);
  void check_read_burst(const Posted& request);
  void check_srq_receives(Site site);

  Fault look_closer(const Posted& request, const Fault& fault, ProcessView* peer);
  [[nodiscard]] Rule rule_for(const Fault& fault, ibv_wc_status status, const ProcessView* peer,
                              uint32_t peer_qpn) const;
  Hang report_failure(const Posted& request, const Outcome& outcome, Ending ending,
                      const std::string& result);
  void describe_connection(Finding& finding, Rule rule, const ProcessView* peer, uint32_t peer_qpn);
  void add_remedy(Finding& finding, const Fault& fault, const ProcessView* peer) const;
  void report_full_queue(Site site, const Fault& fault);
  void check_receive(const queue::Completion& completion);

  Checker& checker_;
  Reporter& reporter_;
  verbs::Qp& qp_;
  const Site created_;
  std::array<decltype(Checker::feeders)::iterator, 2> feeding_;

  // Guarded by the send lock.
  std::deque<Posted> posted_;  // The WRs that are not yet retired, oldest first.
  uint32_t retired_ = 0;
  uint32_t finished_ = 0;
  uint32_t fetches_ = 0;  // How many of posted_ are reads or atomics.
  std::shared_ptr<ProcessView> peer_;
  uint32_t first_psn_ = 0;
  bool has_connected_ = false;  // The QP has reached RTR since its last reset.
  bool has_worked_ = false;     // A WR has succeeded, so the peer was once there.
  // What the reset or destruction that is under way has discarded so far.
  uint32_t purged_sends_ = 0;
  uint32_t purged_receives_ = 0;
  uint32_t lost_receives_ = 0;  // Those that no message has used.

  // Written under the receive CQ's lock.
  os::Relaxed<uint32_t> receives_;
  os::Relaxed<uint32_t> receives_polled_;
  os::Relaxed<bool> last_wqe_fetched_;
};

}  // namespace hv::check
