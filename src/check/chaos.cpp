#include "check/chaos.hpp"

#include <deque>

#include "check/late_rtus.hpp"
#include "check/request.hpp"
#include "verbs/qp.hpp"

namespace hv::check {
namespace {

using std::chrono::microseconds;

// The choices for one queue. Its first events are all late, so that a short test meets them. Later
// only some are, so that a long one ends.
class Pace {
 public:
  // The first `very_late` events outlast the time slices for which a busy machine holds up a peer.
  Pace(uint64_t seed, uint64_t object, uint64_t stream, uint64_t very_late = 0)
      : dice({seed, object, stream}), very_late_(very_late) {}

  bool next_is_late() { return ++events_ <= 256 || dice.one_in(16); }
  os::Duration next_delay(uint64_t least, uint64_t most) {
    const uint64_t delay = next_is_late() ? dice.between(least, most) : 0;
    return microseconds(events_ <= very_late_ ? 32 * delay : delay);
  }

  Dice dice;

 private:
  uint64_t very_late_;
  uint64_t events_ = 0;
};

// Holds back the completions of one queue. Its CQ's lock guards it.
struct CqeDelay {
  Pace pace;
  uint64_t least;  // Microseconds.
  uint64_t most;
  std::optional<os::Instant> opens;

  os::Instant next_opening(os::Instant now) {
    if (!opens) opens = now + pace.next_delay(least, most);
    return *opens;
  }
};

class QpChaos final : public verbs::QpObserver {
 public:
  QpChaos(verbs::Qp& qp, uint64_t seed, uint64_t number)
      // A send's completion comes after the reply that it caused, and after that reply's delays.
      : sends{{seed, number, 1, number <= 4 ? 4U : 0U}, 400, 800},
        receives{{seed, number, 2}, 0, 60},
        qp_(qp),
        requests_(seed, number, 0) {}

  static QpChaos& of(const verbs::Qp& qp) {
    const auto is_ours = [](const auto& observer) {
      return dynamic_cast<QpChaos*>(observer.get()) != nullptr;
    };
    return static_cast<QpChaos&>(**std::ranges::find_if(qp.observers, is_ours));
  }

  void posting(const ibv_send_wr& wr, uint32_t count) override {
    const os::Duration delay = requests_.next_delay(20, 120);
    Held& request = held_.emplace_back(
        Held{SendRecord(wr), delay > os::Duration() ? os::Clock::now() + delay : os::Instant()});
    first_ = count - static_cast<uint32_t>(held_.size()) + 1;
    if (!request.fenced && request.opcode < IBV_WR_RDMA_READ) overtake(wr, request);
  }

  void queued(ibv_send_wr& wr) override {
    Held& request = held_.back();
    if (request.early.empty()) return;
    *wr.sg_list = {reinterpret_cast<uintptr_t>(request.early.data()),
                   static_cast<uint32_t>(request.early.size())};
    wr.num_sge = 1;
    wr.send_flags |= IBV_SEND_INLINE;
  }

  Outcome admit(uint32_t count) override {
    os::Instant& due = held_.at(count - first_).due;
    // On a slow or busy machine the post itself may outlast the delay.
    const bool in_post = verbs::Call::current && verbs::Call::current->posts;
    if (due != os::Instant() && (in_post || os::Clock::now() < due)) return Outcome::busy();
    due = {};
    return {};
  }

  void finished(uint32_t, const Outcome& outcome) override {
    for (const Patch& patch : held_.front().patches) {
      if (outcome.done()) transfer(true, held_.front(), patch.offset, patch.bytes);
      kept_ -= patch.bytes.size();
    }
    kept_ -= held_.front().early.size();
    held_.pop_front();
    ++first_;
  }

  void emptied(bool) override {
    held_.clear();
    kept_ = 0;
    sends.opens = receives.opens = std::nullopt;
  }

  void polled(const queue::Completion& completion, ibv_wc& wc) override {
    if (wc.status == IBV_WC_SUCCESS) return;
    Dice dice(
        {wc.wr_id, (completion.is_receive() ? receives : sends).pace.dice.between(0, UINT32_MAX)});
    const auto junk = [&](auto& field) {
      field = static_cast<std::decay_t<decltype(field)>>(field ^ dice.between(1, 255));
    };
    // Valid opcodes, but of the other queue, as a program would least expect.
    wc.opcode =
        static_cast<ibv_wc_opcode>(completion.is_receive() ? dice.between(0, IBV_WC_FETCH_ADD)
                                                           : IBV_WC_RECV + dice.between(0, 1));
    junk(wc.byte_len), junk(wc.imm_data), junk(wc.src_qp), junk(wc.wc_flags), junk(wc.pkey_index);
    junk(wc.slid), junk(wc.sl), junk(wc.dlid_path_bits);
  }

  CqeDelay sends;
  CqeDelay receives;

 private:
  // Part of what a read gives, as a later write has made it.
  struct Patch {
    uint64_t offset;
    std::vector<std::byte> bytes;
  };
  struct Held : SendRecord {
    os::Instant due;
    std::vector<std::byte> early;  // Its bytes, as they were before an earlier fetch changed them.
    std::vector<Patch> patches;
  };

  // Both links keep requests in order, so a send or write only gets the effects of having gone
  // first.
  void overtake(const ibv_send_wr& wr, Held& request) {
    constexpr uint64_t kMostKept = 32 << 20;
    size_t left = kLookBack;
    for (auto fetch = held_.rbegin() + 1; fetch != held_.rend() && left-- > 0; ++fetch) {
      if (is_fetch(fetch->opcode)) {
        if (kept_ + request.length > kMostKept) break;
        if (request.early.empty() && !request.shared_locally(*fetch).empty()) {
          request.early = bytes_of(wr, request, 0, request.length);
          kept_ += request.early.size();
        }
        if (const os::Range both = request.may_overtake(*fetch);
            !both.empty() && fetch->opcode == IBV_WR_RDMA_READ &&
            fetch->patches.size() < kLookBack) {
          fetch->patches.push_back(
              {both.begin - fetch->remote.addr,
               bytes_of(wr, request, both.begin - request.remote.addr, both.size())});
          kept_ += fetch->patches.back().bytes.size();
        }
      }
      if (fetch->fenced) break;
    }
    // It must be stored, to be changed.
    if (!request.early.empty())
      request.due = std::max(request.due, os::Clock::now() + microseconds(20));
  }

  // Empty if its keys do not allow them.
  std::vector<std::byte> bytes_of(const ibv_send_wr& wr, const Held& request, uint64_t offset,
                                  size_t size) {
    std::vector<std::byte> bytes;
    if (!queue::is_inline(wr)) {
      bytes.resize(size);
      return transfer(false, request, offset, bytes) ? bytes : std::vector<std::byte>();
    }
    for (const ibv_sge& sge : std::span(wr.sg_list, wr.num_sge)) {
      const auto* first = reinterpret_cast<const std::byte*>(sge.addr);
      bytes.insert(bytes.end(), first, first + sge.length);
    }
    return {bytes.begin() + static_cast<ptrdiff_t>(offset),
            bytes.begin() + static_cast<ptrdiff_t>(offset + size)};
  }

  // Between `bytes` and the request's buffers, from `offset` on.
  bool transfer(bool write, const SendRecord& request, uint64_t offset,
                std::span<const std::byte> bytes) {
    verbs::Driver& driver = qp_.driver();
    const shm::Hazard hazard(hint_, qp_.number(), 0);
    for (const ibv_sge& sge : request.buffers) {
      const uint64_t skipped = std::min<uint64_t>(offset, sge.length);
      const size_t size = std::min<size_t>(sge.length - skipped, bytes.size());
      offset -= skipped;
      mr::Extent extent{};
      if (size == 0) continue;
      if (driver.shared.keys.resolve(sge.lkey, {false, qp_.pd_number(), mr::KeyEntry::kLive},
                                     sge.addr + skipped, size, extent) ||
          (write ? driver.regions.memory.write(extent, bytes.data(), size)
                 : driver.regions.memory.read(extent, const_cast<std::byte*>(bytes.data()),
                                              size)) != 0) {
        return false;
      }
      bytes = bytes.subspan(size);
    }
    return true;
  }

  verbs::Qp& qp_;
  // Guarded by the send lock.
  Pace requests_;
  std::deque<Held> held_;  // Those that are not finished.
  uint32_t first_ = 0;     // The count of the oldest.
  uint64_t kept_ = 0;      // The bytes that they have copied.
  shm::HazardHint hint_{qp_.driver().shared.hazards};
};

class CqChaos final : public verbs::CqObserver {
 public:
  CqChaos(verbs::Cq& cq, uint64_t seed, uint64_t number) : cq_(cq), pace_(seed, number, 3) {}

  [[nodiscard]] bool withholds() const override { return true; }
  [[nodiscard]] uint32_t withheld() const override { return cq_.count() - released_; }
  void release_all() override {
    while (withheld() > 0) release(0);
  }
  void removing(uint32_t place) override { released_ -= place < released_; }
  void event_due() override { look_again(os::Duration()); }
  // While the program may sleep, the background thread must release the withheld CQEs.
  void absorbed(bool polling) override {
    const os::Duration delay = release_due();
    if (!polling && cq_.armed() && withheld() > 0) look_again(delay);
  }

  // Lets completions slip in between the last poll and the arming, where they raise no event.
  void arming() override {
    std::unique_lock held(cq_.lock);
    const bool lingers = pace_.next_is_late() && !cq_.armed() && released_ == 0;
    wakes_early_ = pace_.dice.one_in(8);
    for (const os::Instant end = os::Clock::now() + microseconds(lingers ? 300 : 0); lingers;
         held.lock()) {
      cq_.absorb();
      if (withheld() > 0 || os::Clock::now() >= end) break;
      held.unlock();
      cq_.poll(0, nullptr);  // Moves requests and packets along.
      std::this_thread::yield();
    }
    if (lingers) release_all();
  }

 private:
  // Releases the CQEs whose delay is over, and returns the time until the next one's is.
  os::Duration release_due() {
    constexpr uint32_t kLookAhead = 64;
    const os::Instant now = os::Clock::now();
    while (withheld() > 0) {
      // A queue's completions share a gate, so the first of them wins.
      CqeDelay* first = nullptr;
      uint32_t place = 0;
      for (uint32_t i = 0; i < std::min(withheld(), kLookAhead); ++i) {
        const queue::Completion& completion = cq_.peek(released_ + i);
        const verbs::Qp& qp = *cq_.driver().objects.qp_entry(completion.cqe.qp_tag).qp;
        CqeDelay& delay =
            completion.is_receive() ? QpChaos::of(qp).receives : QpChaos::of(qp).sends;
        // An adapter has written a QP's flushes by the time that it is in error.
        if (qp.state() == IBV_QPS_ERR) delay.opens = os::Instant();
        if (!first || delay.next_opening(now) < *first->opens) first = &delay, place = i;
        delay.next_opening(now);
      }
      if (*first->opens > now) {
        if (cq_.armed() && std::exchange(wakes_early_, false))
          cq_.wake(cq_.peek(released_ + place).cqe);
        return *first->opens - now;
      }
      first->opens.reset();
      release(place);
    }
    return {};
  }

  // Moves a withheld CQE ahead of the other withheld ones, and lets the program see it.
  void release(uint32_t place) {
    cq_.promote(released_ + place, released_);
    cq_.wake(cq_.peek(released_++).cqe);
  }

  void look_again(os::Duration delay) {
    cq_.driver().background.defer({verbs::WakeUp::Kind::kCq, cq_.number()}, delay);
  }

  verbs::Cq& cq_;
  uint32_t released_ = 0;  // How many of the CQ's oldest CQEs the program may poll.
  Pace pace_;
  bool wakes_early_ = false;
};

class Chaos final : public verbs::Observer {
 public:
  explicit Chaos(Process& process) : process_(process) {}

  std::unique_ptr<verbs::QpObserver> observe(verbs::Qp& qp) override {
    return std::make_unique<QpChaos>(qp, process_.chaos_seed, ++process_.qps_made);
  }
  std::unique_ptr<verbs::CqObserver> observe(verbs::Cq& cq) override {
    return std::make_unique<CqChaos>(cq, process_.chaos_seed, ++process_.cqs_made);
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
