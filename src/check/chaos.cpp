#include "check/chaos.hpp"

#include "check/cq_chaos.hpp"
#include "check/late_rtus.hpp"
#include "check/qp_chaos.hpp"

namespace hv::check {
namespace {

// Gives each QP and CQ its own chaos. The control mutex guards it.
class Chaos final : public verbs::Observer {
 public:
  explicit Chaos(Process& process) : process_(process) {}

  std::unique_ptr<verbs::QpObserver> observe(verbs::Qp& qp) override {
    return std::make_unique<QpChaos>(process_, qp, ++process_.qps_made);
  }
  std::unique_ptr<verbs::CqObserver> observe(verbs::Cq& cq) override {
    return std::make_unique<CqChaos>(process_, cq, ++process_.cqs_made);
  }

  verbs::Management& intercept(verbs::Management& next) override {
    return late_rtus_.emplace(next);
  }

 private:
  Process& process_;
  std::optional<LateRtus> late_rtus_;
};

}  // namespace

std::unique_ptr<verbs::Observer> make_chaos(Process& process) {
  return std::make_unique<Chaos>(process);
}

}  // namespace hv::check
