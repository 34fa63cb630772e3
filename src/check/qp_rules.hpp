// The rules about one QP. qp_rules.cpp has those of requests that work, and failures.cpp explains
// those that do not.
#pragma once

#include <deque>

#include "check/checker.hpp"
#include "check/request.hpp"
#include "verbs/qp.hpp"

namespace hv::check {

class QpRules final : public verbs::QpObserver {
 public:
  QpRules(Checker& checker, verbs::Qp& qp);
  ~QpRules() override;

  void posting(const ibv_send_wr& wr, uint32_t count) override;
  void waits(uint32_t count, const Outcome& outcome) override;
  void dropped(uint32_t count, const Fault& fault) override;
  void finished(uint32_t count, const Outcome& outcome) override;
  void send_refused(const ibv_send_wr& wr, int error, const Fault& fault) override;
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
  };

  Posted* find(uint32_t count);
  Detail describe(const Posted& request, const char* label = "request");
  static std::string title(const SendRecord& request);

  void check_fence(Posted& request);
  void check_path(const ibv_qp_attr& attr, Site site);

  Fault look_closer(const Posted& request, const Fault& fault, ProcessView* peer);
  [[nodiscard]] Rule rule_for(const Fault& fault, ibv_wc_status status, const ProcessView* peer,
                              uint32_t peer_qpn) const;
  void report_failure(const Posted& request, const Outcome& outcome, std::string result,
                      bool mild = false);
  void report_full_queue(Site site, const Fault& fault);
  void check_receive(const queue::Completion& completion);
  void report_refused_write(const queue::Cqe& cqe, Site site,
                            const std::function<Detail()>& receive);

  Checker& checker_;
  Reporter& reporter_;
  verbs::Qp& qp_;
  const Site created_;
  std::array<decltype(Checker::feeders)::iterator, 2> feeding_;

  // Guarded by the send lock.
  std::deque<Posted> posted_;  // Until they are retired.
  uint32_t retired_ = 0;
  uint32_t finished_ = 0;
  uint32_t fetches_ = 0;  // Among posted_.
  std::shared_ptr<ProcessView> peer_;
  uint32_t first_psn_ = 0;
  bool has_worked_ = false;

  // Written under the receive CQ's lock.
  os::Relaxed<uint32_t> receives_;
  os::Relaxed<uint32_t> receives_polled_;
  os::Relaxed<bool> last_wqe_fetched_;
};

}  // namespace hv::check
