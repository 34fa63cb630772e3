// A peer that the test can keep polling, and stop at a random moment or at a chosen instruction.
#pragma once

#include <sched.h>

#include <atomic>
#include <functional>
#include <random>

#include "support/peer.hpp"

namespace hv::test {

inline constexpr auto kAdd = IBV_WR_ATOMIC_FETCH_AND_ADD;

// After so many from one thread a QP's locks are biased, and a short send takes its flattest path.
inline constexpr int kSendsUntilHot = 600;

// STRESS_SEED changes a test's choices, and STRESS_ROUNDS multiplies its rounds.
std::mt19937 seeded_random();
uint32_t rounds(uint32_t usual);

// The kernel sends the signal, so it finds this process at work however the cores are shared.
void signal_myself_in(int signal_number, long nanoseconds);

// Whether the traced child stopped again.
bool step(pid_t pid);
bool may_trace();

// Calls `trial(steps)`, which returns how many instructions it has stepped through: first with no
// limit, to learn their number, and then with about `trials` limits that are spread over it.
void at_many_instructions(uint32_t trials, const std::function<uint32_t(uint32_t steps)>& trial);

// Whether a target's copy can be called off (rseq). If not, a target that is stopped inside one
// holds up its requester.
bool copies_are_restartable();

// Keeps this thread on its processor, and a peer's main thread on the others. On one they would
// take turns, and no request would meet a poll.
class Apart {
 public:
  explicit Apart(pid_t peer);
  Apart(const Apart&) = delete;
  Apart& operator=(const Apart&) = delete;
  ~Apart() { sched_setaffinity(0, sizeof before_, &before_); }

 private:
  cpu_set_t before_{};
};

// The words that a ControlledPeer shares with the test. A base, so that it exists before the fork.
class PeerControls {
 protected:
  struct Words {
    std::atomic<bool> quit;
    std::atomic<bool> posted;
    std::atomic<int> signal_number;
    std::atomic<long> signal_delay;
    std::atomic<uint64_t> polls;
  };

  PeerControls();

  std::shared_ptr<Words> words_;
};

class ControlledPeer : private PeerControls, public Peer {
 public:
  using Peer::Peer;

  // Until stop_polling() the peer spins on its CQ, and takes no other call. Its receives must
  // succeed, with ids that rise by one. Returns how many it has polled.
  void start_polling();
  uint64_t stop_polling();
  // Returns once the peer has begun and ended another poll.
  void await_poll();
  // The polling peer gets the signal wherever it is by then.
  void signal_in(int signal_number, long nanoseconds);
  // True once it has stopped or died. await_stop() or await_kill() must still follow.
  bool has_halted() const;

  // Has the peer post the request, and leaves it stopped after that many instructions, or at the
  // end of ibv_post_send. Returns how many it ran. After resume(), result<ibv_wc_status>() is the
  // request's.
  uint32_t post_and_stop(const Request& request, uint32_t steps);

 private:
  std::optional<Apart> apart_;
};

// What a target does while requests arrive.
enum class Activity {
  kIdle,
  kPolling,
  kStopped,
  kInterrupted,  // It polls, and is stopped and resumed at random moments.
};

const char* name_of(Activity activity);

// Keeps a peer at an activity. It must have as many receives posted as messages will come.
class Occupied {
 public:
  Occupied(ControlledPeer& peer, Activity activity);
  Occupied(const Occupied&) = delete;
  Occupied& operator=(const Occupied&) = delete;
  ~Occupied();

  // Ends the activity, and has the peer poll what it has not yet of that many messages.
  void finish(uint64_t messages);

 private:
  ControlledPeer& peer_;
  Activity activity_;
  std::jthread interrupter_;
};

}  // namespace hv::test
