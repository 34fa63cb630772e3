#include "check/repost_chaos.hpp"

#include "check/chaos_log.hpp"
#include "check/dice.hpp"
#include "verbs/qp.hpp"

namespace hv::check {
namespace {

using namespace std::chrono_literals;

// Notices the receives that are posted again, and lingers after them. Its state is in atomics that
// order nothing: a lost update only costs one chance to linger.
class RepostChaos final : public verbs::Observer {
 public:
  RepostChaos(verbs::Driver& driver, Process& process) : driver_(driver), process_(process) {}

  std::unique_ptr<verbs::QpObserver> observe(verbs::Qp& qp) override {
    return std::make_unique<Receives>(*this, qp);
  }

  void posting(const ibv_recv_wr& wr, uint16_t&) override {
    if (wr.num_sge == 0 || polled_slot(wr.sg_list->addr) != wr.sg_list->addr) return;
    polled_slot(wr.sg_list->addr) = 0;
    awaited_ = wr.sg_list->addr;
  }

  void posted_receives() override {
    if (awaited_ == 0) return;
    const os::Instant end = os::Clock::now() + next_wait();
    while (awaited_ != 0 && os::Clock::now() < end) {
      std::this_thread::sleep_for(20us);
      if (const std::unique_lock control(driver_.control, std::try_to_lock); control)
        driver_.revocation.absorb_all();
    }
    if (awaited_ == 0) log_chaos(process_, ChaosAct::kEarlyFill, process_.reporter.stacks.here());
    awaited_ = 0;
  }

 private:
  // Tells RepostChaos which buffers one QP's messages fill. The receive CQ's lock guards it.
  class Receives final : public verbs::QpObserver {
   public:
    Receives(RepostChaos& chaos, verbs::Qp& qp) : chaos_(chaos), qp_(qp) {}

    void received(const queue::Cqe& cqe) override {
      if (chaos_.awaited_ != 0 && chaos_.awaited_ == buffer_of(cqe)) chaos_.awaited_ = 0;
    }
    void polled(const queue::Completion& completion, ibv_wc&) override {
      if (const uint64_t buffer = completion.is_receive() ? buffer_of(completion.cqe) : 0)
        chaos_.polled_slot(buffer) = buffer;
    }

   private:
    // The address of the first SGE, or 0 if the message has filled nothing.
    uint64_t buffer_of(const queue::Cqe& cqe) {
      if (cqe.status != IBV_WC_SUCCESS || cqe.opcode != IBV_WC_RECV || cqe.byte_len == 0) return 0;
      queue::Receive receive;
      qp_.rq.with_queue([&](const queue::ReceiveQueue& queue) { queue.recall(cqe.wqe, receive); });
      return receive.num_sge > 0 ? receive.sges.front().addr : 0;
    }

    RepostChaos& chaos_;
    verbs::Qp& qp_;
  };

  os::Relaxed<uint64_t>& polled_slot(uint64_t buffer) {
    return polled_[(buffer * 0x9e3779b97f4a7c15 >> 32) % polled_.size()];
  }

  // The first waits outlast a sender whose own completion chaos has made very late. Later ones are
  // short and then rare, so that a long test ends.
  os::Duration next_wait() {
    const uint64_t repost = reposts_;
    reposts_.add();
    if (repost < 2) return 40ms;
    return repost < 64 || Dice({process_.chaos_seed, repost}).one_in(64) ? 300us : 0us;
  }

  verbs::Driver& driver_;
  Process& process_;
  std::array<os::Relaxed<uint64_t>, 256> polled_;  // Buffers that the program has lately polled.
  os::Relaxed<uint64_t> awaited_;                  // The buffer that was posted again last, or 0.
  os::Relaxed<uint64_t> reposts_;
};

}  // namespace

std::unique_ptr<verbs::Observer> make_repost_chaos(verbs::Driver& driver, Process& process) {
  return std::make_unique<RepostChaos>(driver, process);
}

}  // namespace hv::check
