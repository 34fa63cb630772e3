// The rules about one CQ.
#pragma once

#include "check/checker.hpp"
#include "verbs/qp.hpp"

namespace hv::check {

// Reports an overrun, and completions that outlive their QP. It tells SleepRules how the CQ is
// armed and polled. The CQ's lock guards it.
class CqRules final : public verbs::CqObserver {
 public:
  CqRules(Checker& checker, verbs::Cq& cq);
  static CqRules& of(const verbs::Cq& cq);

  void polling() override;
  void polled(int completions) override;
  void armed() override;
  void overran() override;

  // A QP's reset or destruction has removed `count` of its CQEs from this CQ.
  void purged(uint32_t qpn, uint32_t count, bool destroyed, bool was_connected, Site site);

 private:
  struct Purge {
    uint32_t qpn;
    uint32_t count;
    bool destroyed;
    bool was_connected;
    Site site;
  };

  void set_leftovers(uint32_t count);
  void report_purge();
  Finding describe_overrun();

  Checker& checker_;
  verbs::Cq& cq_;
  const std::shared_ptr<SleepRules::WatchedCq> watched_;  // Null if the CQ has no channel.
  bool overrun_reported_ = false;
  Purge purge_{};
  os::Relaxed<bool> has_purge_;  // Since the last poll, which reads this before it takes the lock.
};

}  // namespace hv::check
