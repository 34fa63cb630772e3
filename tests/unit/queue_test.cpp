// The queues, one call at a time. tests/model interleaves the accesses inside the calls.
#include <algorithm>
#include <bit>
#include <deque>
#include <optional>

#include "property.hpp"
#include "queue/completion_ring.hpp"
#include "queue/receive_queue.hpp"
#include "queue/send_queue.hpp"

namespace hv::test {
namespace {

using queue::Completion;
using queue::CompletionRing;
using queue::CqRing;
using queue::Token;

// Mapping one for each case would take most of the time.
os::Segment& segment() {
  static os::Segment shared(os::kCacheLinePair);
  return shared;
}

template <class T>
T remove_any(std::vector<T>& from, Choices& choices) {
  const auto chosen = from.begin() + choices.below(from.size());
  T removed = *chosen;
  from.erase(chosen);
  return removed;
}

// A ring, its producers, and what it should hold. Entries are numbered from 1.
class RingModel {
 public:
  static constexpr Token kProducers = 4;

  explicit RingModel(uint32_t entries) : ring_({segment(), entries}, 1, false) {
    require_equal(ring_.size(), std::bit_ceil(entries));
  }

  [[nodiscard]] bool overrun() const { return ring_.overrun(); }
  [[nodiscard]] bool full() const { return held() >= ring_.size(); }
  [[nodiscard]] bool writing(Token token) const { return producers_[token].place.entry; }

  void claim(Token token) {
    const CqRing::Place place = CqRing(segment().view(), ring_.offset()).claim(token);
    if (!admitted(place.entry)) return;
    producers_[token].place = place;
    place.entry->cqe.imm_data = 0;  // Half written: nobody may read it yet.
  }

  void publish(Token token) {
    Producer& producer = producers_[token];
    producer.place.entry->cqe = {.imm_data = ++last_entry_, .src_qp = token};
    CqRing(segment().view(), ring_.offset()).publish(std::exchange(producer.place, {}));
    producer.published.push_back(last_entry_);
  }

  // The token then serves a new producer.
  void kill(Token token) {
    absorb(CompletionRing::kAll);
    ring_.forget(token);
    producers_[token].place = {};
    absorb(CompletionRing::kAll);
  }

  void push() {
    Completion* added = ring_.push();
    if (admitted(added != nullptr)) absorbed_.push_back(added->wr_id = ++last_entry_);
  }

  // Refuses the entry `dropped`, as a CQ does one whose QP is gone.
  void absorb(size_t most, uint32_t dropped = 0) {
    size_t moved = 0;
    ring_.absorb(most, [&](const queue::CqRingEntry& entry, Completion& completion) {
      std::deque<uint32_t>& published = producers_.at(entry.cqe.src_qp).published;
      require(!published.empty());
      require_equal(completion.wr_id = entry.cqe.imm_data, published.front());
      published.pop_front();
      ++moved;
      if (completion.wr_id != dropped) absorbed_.push_back(completion.wr_id);
      return completion.wr_id != dropped;
    });
    // An unfinished entry holds up no other.
    require(moved >= most || published() == 0);
    may_have_parked_ = std::max(may_have_parked_, unfinished());
    if (held() == 0) may_have_parked_ = 0;
    require_equal(ring_.count(), absorbed_.size());
  }
  void absorb_all_but_the_last() { absorb(CompletionRing::kAll, last_entry_); }

  void poll(size_t most) {
    if (ring_.idle()) return require_equal(absorbed_.size() + published(), 0);
    absorb(most);
    require_equal(ring_.count(), absorbed_.size());
    for (; most > 0 && !absorbed_.empty(); --most, absorbed_.pop_front()) {
      require_equal(ring_.peek(0).wr_id, absorbed_.front());
      ring_.drop_completion();
    }
    ring_.give_room();
  }

  void purge_multiples(uint32_t of) {
    ring_.purge([&](const Completion& completion) { return completion.wr_id % of == 0; });
    std::erase_if(absorbed_, [&](uint64_t entry) { return entry % of == 0; });
  }

  void resize(uint32_t entries) {
    const CqRing old(segment().view(), ring_.offset());
    ring_.close(true);
    require(old.closed());
    finish_writing();
    absorb(CompletionRing::kAll);
    if (ring_.count() > entries || overrun()) return ring_.close(false);
    CompletionRing::Storage storage(segment(), entries);
    ring_.resize(storage);
    require_equal(ring_.size(), std::bit_ceil(entries));
    require(old.closed() && !CqRing(segment().view(), ring_.offset()).closed());
  }

  void drain() {
    finish_writing();
    poll(CompletionRing::kAll);
    require(held() == 0 && ring_.idle());
    may_have_parked_ = 0;
  }

 private:
  struct Producer {
    CqRing::Place place;
    std::deque<uint32_t> published;
  };

  // Checks the ring's answer to one more entry. Only a parked entry may go uncounted.
  bool admitted(bool answer) {
    require_equal(overrun(), !answer);
    require(answer ? held() < ring_.size() + may_have_parked_ : full());
    return answer;
  }

  void finish_writing() {
    for (Token token = 0; token < kProducers; ++token) {
      if (writing(token)) publish(token);
    }
  }

  [[nodiscard]] size_t unfinished() const {
    size_t sum = 0;
    for (Token token = 0; token < kProducers; ++token) sum += writing(token);
    return sum;
  }
  [[nodiscard]] size_t published() const {
    size_t sum = 0;
    for (const Producer& producer : producers_) sum += producer.published.size();
    return sum;
  }
  [[nodiscard]] size_t held() const { return unfinished() + published() + absorbed_.size(); }

  CompletionRing ring_;
  std::array<Producer, kProducers> producers_;
  std::deque<uint64_t> absorbed_;
  uint32_t last_entry_ = 0;
  size_t may_have_parked_ = 0;
};

// Seldom adds to a full ring, since an overrun ends the case.
void use_ring(RingModel& ring, Choices& choices, bool may_overrun) {
  while (choices.left() && !ring.overrun()) {
    const uint32_t action = choices.below(32);
    const bool may_add = !ring.full() || (may_overrun && choices.one_in(4));
    if (action < 18) {
      const Token token = choices.below(RingModel::kProducers);
      if (!ring.writing(token)) {
        if (may_add) ring.claim(token);
      } else if (token != 0 || choices.one_in(8)) {  // This one stays away for laps.
        ring.publish(token);
      }
    } else if (action < 20) {
      if (may_add) ring.push();
    } else if (action < 27) {
      ring.poll(1 + choices.below(3));
    } else if (action == 27) {
      ring.absorb(1 + choices.below(8));
    } else if (action == 28) {
      ring.absorb_all_but_the_last();
    } else if (action == 29) {
      ring.kill(choices.below(RingModel::kProducers));
    } else if (action == 30) {
      ring.purge_multiples(1 + choices.below(3));
    } else if (choices.one_in(2)) {
      ring.resize(1 + choices.below(12));
    }
  }
}

TEST(CompletionRing, GivesEachEntryOnceAndInOrder) {
  check_property([](Choices& choices) {
    RingModel ring(1 + choices.below(12));
    use_ring(ring, choices, true);
    ring.drain();
  });
}

TEST(CompletionRing, HoldsExactlyItsSizeWhateverWentBefore) {
  check_property([](Choices& choices) {
    RingModel ring(1 + choices.below(12));
    uint32_t pushes = choices.below(1 << 16);
    use_ring(ring, choices, false);
    ring.drain();
    for (; !ring.overrun(); pushes /= 2) {
      if (pushes % 2 == 1) {
        ring.push();
      } else {
        ring.claim(1);
        if (ring.writing(1)) ring.publish(1);
      }
    }
    ring.drain();  // The overrun has overwritten nothing.
  });
}

// A receive queue, its consumers, and where each receive should be. A wr_id gives its SGEs.
class ReceiveModel {
 public:
  ReceiveModel(uint32_t depth, uint32_t max_sge, bool exclusive)
      : queue_(segment(), {.depth = depth, .max_sge = max_sge, .exclusive = exclusive}),
        list_(segment().view(), queue_.offset()),
        consumers_(exclusive ? 1 : 3) {}

  [[nodiscard]] size_t consumers() const { return consumers_.size(); }

  void post() {
    const uint64_t wr_id = ++last_wr_id_;
    std::vector<ibv_sge> sges = sges_of(wr_id);
    const ibv_recv_wr wr{
        .wr_id = wr_id, .sg_list = sges.data(), .num_sge = static_cast<int>(sges.size())};
    const bool full = posted_.size() + taken_.size() + completed_.size() == queue_.shape().depth;
    require(queue_.check(wr).reason == (full ? Reason::kQueueFull : Reason::kNone));
    if (full) return;
    queue_.post(wr.wr_id, {wr.sg_list, static_cast<size_t>(wr.num_sge)});
    posted_.push_back(wr_id);
  }

  // Peeks; or takes what it saw at its last turn, which may be long gone.
  void consume(Token token) {
    std::optional<Peeked>& peeked = consumers_[token];
    if (!peeked) {
      queue::Receive receive{};
      require_equal(list_.peek(receive), !posted_.empty());
      if (posted_.empty()) return;
      const std::vector<ibv_sge> sges = sges_of(posted_.front());
      require_equal(receive.num_sge, sges.size());
      for (size_t i = 0; i < sges.size(); ++i) {
        require_equal(std::memcmp(&receive.sges[i], &sges[i], sizeof(ibv_sge)), 0);
      }
      peeked = {receive, takes_};
      return;
    }
    const bool first = peeked->takes == takes_;
    require_equal(list_.take(peeked->receive, token, qp_of(token)), first);
    if (first) {
      taken_.push_back({posted_.front(), peeked->receive.index(), token});
      posted_.pop_front();
      ++takes_;
    }
    peeked.reset();
  }

  void complete(Choices& choices) {
    if (taken_.empty()) return;
    const Taken taken = remove_any(taken_, choices);
    queue::ReceiveQueue::PostedWr* posted = queue_.find(taken.index);
    require(posted && posted->wr_id == taken.wr_id);
    queue_.complete(*posted);
    require(!queue_.find(taken.index) && !queue_.find(UINT16_MAX));
    completed_.push_back(taken.index);
  }

  void release(Choices& choices) {
    if (!completed_.empty()) queue_.release(remove_any(completed_, choices));
  }

  void kill(Token dead) {
    consumers_[dead].reset();
    queue_.repost([&](Token token, uint32_t qp) { return token == dead && qp == qp_of(dead); });
    if (queue_.shape().exclusive) return;
    for (const Taken& taken : taken_) {
      if (taken.token == dead) posted_.push_back(taken.wr_id);
    }
    std::erase_if(taken_, [&](const Taken& taken) { return taken.token == dead; });
  }

  void flush() {
    for (std::optional<Peeked>& peeked : consumers_) peeked.reset();
    for (; !taken_.empty(); taken_.pop_back()) posted_.push_front(taken_.back().wr_id);
    queue_.withdraw([&](uint16_t index, uint64_t wr_id) {
      require_equal(wr_id, posted_.at(0));
      posted_.pop_front();
      completed_.push_back(index);
    });
    require(posted_.empty());
  }

  // From the cursor, the links reach every descriptor that is posted or free, and then the spare.
  void check_links() const {
    std::vector<bool> seen(queue_.shape().depth + 1);
    for (const Taken& taken : taken_) seen.at(taken.index) = true;
    for (const uint16_t index : completed_) seen.at(index) = true;
    auto index = static_cast<uint16_t>(list_.header().cursor);
    for (size_t i = taken_.size() + completed_.size(); i < seen.size(); ++i) {
      require(!seen.at(index));
      seen[index] = true;
      index = list_.at(index).next;
    }
  }

 private:
  struct Peeked {
    queue::Receive receive;
    uint64_t takes;
  };
  struct Taken {
    uint64_t wr_id;
    uint16_t index;
    Token token;
  };

  // The highest indexes, so that no bit of the state's field goes untried.
  static uint32_t qp_of(Token token) { return (1 << 14) - 1 - token; }

  [[nodiscard]] std::vector<ibv_sge> sges_of(uint64_t wr_id) const {
    std::vector<ibv_sge> sges(wr_id % (queue_.shape().max_sge + 1));
    for (uint32_t i = 0; i < sges.size(); ++i) sges[i] = {wr_id << 32, i + 1, ~i};
    return sges;
  }

  queue::ReceiveQueue queue_;
  queue::ReceiveList list_;
  std::vector<std::optional<Peeked>> consumers_;
  std::deque<uint64_t> posted_;
  std::vector<Taken> taken_;  // Oldest first.
  std::vector<uint16_t> completed_;
  uint64_t last_wr_id_ = 0;
  uint64_t takes_ = 0;
};

void use_receives(Choices& choices, bool exclusive) {
  const uint32_t depth = choices.below(7);
  ReceiveModel receives(depth, 1 + choices.below(5), exclusive);
  while (choices.left()) {
    const uint32_t action = choices.below(32);
    if (action < 8) {
      receives.post();
    } else if (action < 20) {
      receives.consume(choices.below(receives.consumers()));
    } else if (action < 24) {
      receives.complete(choices);
    } else if (action < 29) {
      receives.release(choices);
    } else if (action < 31) {
      receives.kill(choices.below(receives.consumers()));
    } else {
      receives.flush();
    }
    receives.check_links();
  }
  receives.flush();
}

TEST(ReceiveQueue, GivesItsOneConsumerEachReceiveInOrder) {
  check_property([](Choices& choices) { use_receives(choices, true); });
}

TEST(ReceiveQueue, GivesEachReceiveToOneOfManyConsumers) {
  check_property([](Choices& choices) { use_receives(choices, false); });
}

// A send queue whose link is ready for so many more requests.
class SendModel {
 public:
  explicit SendModel(const ibv_qp_cap& cap) : cap_(cap), queue_(cap, false, shown_) {}

  void post(Choices& choices) {
    if (queue_.room() == 0) return;
    unsigned flags = 0;
    if (choices.one_in(2)) flags |= IBV_SEND_INLINE;
    if (choices.one_in(2)) flags |= IBV_SEND_SIGNALED;
    std::vector<ibv_sge> sges(choices.below(cap_.max_send_sge + 1));
    std::string buffer(cap_.max_inline_data, '\0');
    for (size_t i = 0; i < buffer.size(); ++i) buffer[i] = static_cast<char>(posted_ + i);
    // From the back, so that gathering differs from one copy.
    auto left = static_cast<uint32_t>(buffer.size());
    for (ibv_sge& sge : sges) {
      sge.length = choices.one_in(3) ? left : choices.below(left + 1);
      sge.addr = reinterpret_cast<uintptr_t>(buffer.data()) + (left -= sge.length);
    }
    const ibv_send_wr wr{.wr_id = ++posted_,
                         .sg_list = sges.data(),
                         .num_sge = static_cast<int>(sges.size()),
                         .opcode = IBV_WR_SEND,
                         .send_flags = flags};
    const bool direct = waiting_.empty();
    waiting_.push_back(content(wr));
    bool tried = false;
    queue_.post(wr, [&](const ibv_send_wr& running, uint32_t count) {
      tried = true;
      require(&running == &wr);
      return run(running, count);
    });
    require_equal(tried, direct);
    // Both are the caller's again.
    std::ranges::fill(buffer, '\0');
    std::ranges::fill(sges, ibv_sge{});
  }

  void allow(uint32_t requests) { ready_for_ = requests; }

  void ring() {
    queue_.ring([&](const ibv_send_wr& wr, uint32_t count) { return run(wr, count); });
    require(waiting_.empty() || ready_for_ == 0);
  }

  void poll() {
    if (completions_.empty()) return;
    queue_.retire(completions_.front().send_count);
    last_polled_ = completions_.front().wr_id;
    completions_.pop_front();
  }

  void reset() {
    queue_.clear();
    waiting_.clear();
    completions_.clear();
    last_polled_ = posted_;
  }

  void check_counts() const {
    require_equal(queue_.room(), cap_.max_send_wr - (posted_ - last_polled_));
    require_equal(shown_.posted - shown_.retired, posted_ - last_polled_);
    require_equal(queue_.waiting(), !waiting_.empty());
  }

 private:
  // The data of an inline request, and the SGEs of any other.
  static std::string content(const ibv_send_wr& wr) {
    std::string bytes;
    for (const ibv_sge& sge : std::span(wr.sg_list, wr.num_sge)) {
      if (wr.send_flags & IBV_SEND_INLINE) {
        bytes.append(reinterpret_cast<const char*>(sge.addr), sge.length);
      } else {
        bytes.append(reinterpret_cast<const char*>(&sge), sizeof sge);
      }
    }
    return bytes;
  }

  bool run(const ibv_send_wr& wr, uint32_t count) {
    require_equal(wr.wr_id, posted_ - waiting_.size() + 1);
    require(content(wr) == waiting_.at(0));
    if (ready_for_ == 0) return false;
    --ready_for_;
    waiting_.pop_front();
    if (wr.send_flags & IBV_SEND_SIGNALED) completions_.push_back({wr.wr_id, &shown_, count});
    return true;
  }

  ibv_qp_cap cap_;
  queue::SendCounters shown_;
  queue::SendQueue queue_;
  std::deque<std::string> waiting_;
  std::deque<Completion> completions_;
  uint64_t posted_ = 0;
  uint64_t last_polled_ = 0;
  uint32_t ready_for_ = 0;
};

TEST(SendQueue, RunsRequestsInOrderAndFreesSlotsOnlyWhenPolled) {
  check_property([](Choices& choices) {
    SendModel sends({.max_send_wr = choices.below(9),
                     .max_send_sge = 1 + choices.below(4),
                     .max_inline_data = choices.below(80)});
    while (choices.left()) {
      const uint32_t action = choices.below(32);
      if (action < 12) {
        sends.post(choices);
      } else if (action < 18) {
        sends.allow(choices.below(5));
      } else if (action < 23) {
        sends.ring();
      } else if (action < 31) {
        sends.poll();
      } else {
        sends.reset();
      }
      sends.check_counts();
    }
  });
}

}  // namespace
}  // namespace hv::test
