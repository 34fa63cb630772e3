#include "check/usage.hpp"

#include "verbs/qp.hpp"

namespace hv::check {
namespace {

// The QP's send lock guards `counted_bytes_`.
class QpUsageCounter final : public verbs::QpObserver {
 public:
  QpUsageCounter(Usage& usage, verbs::Qp& qp) : usage_(usage), qp_(qp) {}

  void finished(uint32_t /*count*/, const Outcome& outcome) override {
    if (!outcome.done()) return;
    const uint64_t sent = qp_.statistics().sent_bytes;
    count_up(usage_.requests);
    count_up(usage_.request_bytes, sent - std::exchange(counted_bytes_, sent));
  }

  void received(const queue::Cqe& cqe) override {
    if (cqe.status != IBV_WC_SUCCESS) return;
    count_up(usage_.receives);
    count_up(usage_.receive_bytes, cqe.byte_len);
  }

 private:
  Usage& usage_;
  verbs::Qp& qp_;
  uint64_t counted_bytes_ = 0;
};

class UsageCounter final : public verbs::Observer {
 public:
  explicit UsageCounter(Usage& usage) : usage_(usage) {}

  std::unique_ptr<verbs::QpObserver> observe(verbs::Qp& qp) override {
    return std::make_unique<QpUsageCounter>(usage_, qp);
  }

 private:
  Usage& usage_;
};

}  // namespace

std::unique_ptr<verbs::Observer> make_usage_counter(Usage& usage) {
  return std::make_unique<UsageCounter>(usage);
}

}  // namespace hv::check
