// --check on an open device: what the rules of its QPs, CQs and MRs share.
#pragma once

#include "check/process_view.hpp"
#include "check/reporter.hpp"
#include "check/sleep_rules.hpp"
#include "verbs/driver.hpp"

namespace hv::check {

// Gives each QP and CQ its rules, and keeps the journal in which peers find this process's call
// stacks. `mutex` guards the members that follow it; the others are thread-safe.
class Checker final : public verbs::Observer {
 public:
  Checker(verbs::Driver& opened, Reporter& findings);

  std::unique_ptr<verbs::QpObserver> observe(verbs::Qp& qp) override;
  std::unique_ptr<verbs::CqObserver> observe(verbs::Cq& cq) override;
  void created(const verbs::Object& object) override;
  void registered(const mr::Region& region) override;
  void deregistering(const mr::Region& region) override;
  void posting(const ibv_recv_wr&, uint16_t& mark) override { mark = here(); }
  std::shared_ptr<void> sleeping_on(verbs::Channel& channel) override {
    return sleep.watch(channel);
  }

  // The program's call stack. Several observers ask during one verb, and it is looked up once.
  Site here() {
    verbs::Call* call = verbs::Call::current;
    if (!call) return reporter.stacks.here();
    return call->site != 0 ? call->site : call->site = reporter.stacks.here();
  }
  // Null unless the owner of that QP number is on this host, and shares its segment with us.
  std::shared_ptr<ProcessView> view_of(uint32_t qpn);
  // Stores the text of `site` in the journal, and points `stack` at it.
  void note(Journal::Stack& stack, Site site);

  verbs::Driver& driver;
  Reporter& reporter;
  ProcessView own;
  SleepRules sleep;

  // Guards the members below. No other lock is taken under it.
  std::mutex mutex;
  std::multimap<const verbs::Cq*, verbs::Qp*> feeders;

 private:
  os::Segment::Block journal_block_;
  Journal& journal_;
  std::map<uint32_t, std::weak_ptr<ProcessView>> views_;
  std::map<Site, uint32_t> noted_;
  uint32_t texts_used_ = 1;
  uint32_t tombstones_made_ = 0;
  uint64_t locked_bytes_ = 0;
};

}  // namespace hv::check
