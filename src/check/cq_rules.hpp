// The rules about one CQ.
#pragma once

#include <fmt/format.h>

#include <set>

#include "check/checker.hpp"
#include "check/names.hpp"
#include "check/reasons.hpp"
#include "verbs/qp.hpp"

namespace hv::check {

class CqRules final : public verbs::CqObserver {
 public:
  CqRules(Checker& checker, verbs::Cq& cq) : checker_(checker), cq_(cq), created_(checker.here()) {}
  ~CqRules() override { checker_.sleep.forget(cq_); }

  void armed() override {
    left_ = cq_.visible();
    if (left_ > 0) checker_.sleep.leave_behind(cq_, left_);
  }

  void polled(int completions) override {
    if (left_ == 0) return;
    left_ = std::min(left_ - std::min<uint32_t>(left_, completions), cq_.count());
    if (left_ == 0) checker_.sleep.forget(cq_);
  }

  void overran() override {
    if (std::exchange(overrun_told_, true)) return;
    checker_.reporter.report({Rule::kCqOverrun, created_, kFault},
                             [this] { return describe_overrun(); });
  }

 private:
  static constexpr Fault kFault{Reason::kCqOverrun, "a CQ"};

  Finding describe_overrun() {
    constexpr size_t kListed = 8;
    Finding finding{"",
                    {checker_.reporter.detail(
                        "cq", fmt::format("CQ {}, {}", cq_.handle, describe_process(getpid())),
                        "created", created_)}};
    uint64_t total = 0;
    std::set<const ibv_srq*> shared_queues;
    const auto add = [&](const verbs::Qp& qp, const char* queue, uint32_t depth) {
      total += depth;
      if (finding.details.size() > kListed) return;
      finding.details.push_back(
          {"queue", fmt::format("{} of QP {:#x}, depth {}", queue, qp.number(), depth)});
    };
    const std::lock_guard held(checker_.mutex);
    for (auto [feeder, end] = checker_.feeders.equal_range(&cq_); feeder != end; ++feeder) {
      verbs::Qp& qp = *feeder->second;
      if (&qp.send_cq() == &cq_) add(qp, "send queue", qp.cap().max_send_wr);
      if (&qp.recv_cq() != &cq_) continue;
      if (const auto* srq = static_cast<verbs::Srq*>(qp.base()->srq); !srq) {
        add(qp, "receive queue", qp.cap().max_recv_wr);
      } else if (shared_queues.insert(srq).second) {
        add(qp, "SRQ", srq->receives.shape().depth);
      }
    }
    finding.message = fmt::format("a CQ of size {} has overrun; the queues that feed it hold {}",
                                  cq_.cqe, counted(total, "request"));
    finding.details.push_back(
        {"result", "IBV_EVENT_CQ_ERR; completions are lost, and its QPs go to error"});
    add_help(finding, kFault);
    return finding;
  }

  Checker& checker_;
  verbs::Cq& cq_;
  const Site created_;
  uint32_t left_ = 0;  // Of the completions that it held when it was armed.
  bool overrun_told_ = false;
};

}  // namespace hv::check
