#include "promises/controlled_peer.hpp"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/rseq.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <ctime>

namespace hv::test {
namespace {

uint32_t number_from(const char* variable) {
  const char* text = getenv(variable);
  return text != nullptr ? static_cast<uint32_t>(std::stoul(text)) : 1;
}

}  // namespace

std::mt19937 seeded_random() { return std::mt19937(number_from("STRESS_SEED")); }
uint32_t rounds(uint32_t usual) { return usual * number_from("STRESS_ROUNDS"); }

void signal_myself_in(int signal_number, long nanoseconds) {
  sigevent event{.sigev_signo = signal_number, .sigev_notify = SIGEV_SIGNAL};
  timer_t timer{};
  const itimerspec when{.it_value = {0, nanoseconds}};
  require_zero(timer_create(CLOCK_MONOTONIC, &event, &timer), "timer_create");
  require_zero(timer_settime(timer, 0, &when, nullptr), "timer_settime");
}

bool step(pid_t pid) {
  int status = 0;
  return ptrace(PTRACE_SINGLESTEP, pid, 0, 0) == 0 && waitpid(pid, &status, 0) == pid &&
         WIFSTOPPED(status);
}

bool may_trace() {
  Process child;
  const bool allowed = ptrace(PTRACE_SEIZE, child.pid(), 0, 0) == 0;
  child.kill();
  return allowed;
}

void at_many_instructions(uint32_t trials, const std::function<uint32_t(uint32_t)>& trial) {
  // A sanitizer's build takes far more, and a loop of load-linked and store-conditional never ends.
  constexpr uint32_t kMostSteps = 4000;
  const uint32_t length = trial(kMostSteps);
  const uint32_t stride = length / rounds(trials) + 1;
  std::mt19937 random = seeded_random();
  for (uint32_t first = 0; first < length && !testing::Test::HasFailure(); first += stride) {
    const uint32_t steps = first + static_cast<uint32_t>(random() % stride);
    SCOPED_TRACE("after " + std::to_string(steps) + " of " + std::to_string(length) + " steps");
    trial(steps);
  }
}

bool copies_are_restartable() {
#ifdef __x86_64__
  return __rseq_size != 0;
#else
  return false;
#endif
}

// Not a Shared, whose file a test that has changed its user could not remove.
PeerControls::PeerControls() {
  void* page = mmap(nullptr, kPage, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  require(page != MAP_FAILED, "mmap");
  words_.reset(new (page) Words{}, [](Words* words) { munmap(words, kPage); });
}

Apart::Apart(pid_t peer) {
  require_zero(sched_getaffinity(0, sizeof before_, &before_), "sched_getaffinity");
  if (CPU_COUNT(&before_) < 2) return;
  cpu_set_t ours;
  CPU_ZERO(&ours);
  CPU_SET(sched_getcpu(), &ours);
  cpu_set_t theirs;
  CPU_XOR(&theirs, &before_, &ours);
  // A test that has changed its user may not move its peer, and only reaches fewer paths for that.
  if (sched_setaffinity(peer, sizeof theirs, &theirs) == 0)
    sched_setaffinity(0, sizeof ours, &ours);
}

void ControlledPeer::start_polling() {
  apart_.emplace(pid());
  words_->quit = false;
  launch([words = words_.get()](Endpoint& e) {
    uint64_t received = 0;
    uint64_t next_id = 0;
    std::array<ibv_wc, 4> wcs{};
    ibv_cq* cq = e.cq;
    for (const auto end = Clock::now() + 2 * kDeadline; !words->quit;) {
      const int count = ibv_poll_cq(cq, wcs.size(), wcs.data());
      for (int i = 0; i < count; ++i) {
        if (received++ == 0) next_id = wcs[i].wr_id;
        EXPECT_EQ(wcs[i], done(next_id++));
      }
      if (++words->polls % 4096 == 0 && Clock::now() > end) break;
      if (words->signal_number != 0)
        signal_myself_in(words->signal_number.exchange(0), words->signal_delay);
    }
    return received;
  });
  await_poll();
}

uint64_t ControlledPeer::stop_polling() {
  words_->quit = true;
  apart_.reset();
  return result<uint64_t>();
}

void ControlledPeer::await_poll() {
  if (!eventually([&, enough = words_->polls + 2] { return words_->polls >= enough; }))
    throw std::runtime_error("the peer's poll does not return");
}

void ControlledPeer::signal_in(int signal_number, long nanoseconds) {
  words_->signal_delay = nanoseconds;
  words_->signal_number = signal_number;
}

bool ControlledPeer::has_halted() const {
  siginfo_t info{};
  require_zero(waitid(P_PID, pid(), &info, WSTOPPED | WEXITED | WNOHANG | WNOWAIT), "waitid");
  return info.si_pid != 0;
}

uint32_t ControlledPeer::post_and_stop(const Request& request, uint32_t steps) {
  words_->posted = false;
  require(ptrace(PTRACE_SEIZE, pid(), 0, 0) == 0, "PTRACE_SEIZE");
  launch([request, words = words_.get()](Endpoint& e) {
    ibv_send_wr wr = e.work_request(request);
    ibv_sge sge = e.sge(request.offset, request.length);
    wr.sg_list = &sge;
    wr.num_sge = 1;
    ibv_send_wr* bad = nullptr;
    ibv_qp* qp = e.qp(request.qp);
    raise(SIGTRAP);
    const int error = ibv_post_send(qp, &wr, &bad);
    words->posted = true;
    require_zero(error, "ibv_post_send");
    return e.next().status;
  });
  // A tracer also hears of the SIGCONT of an earlier resume().
  for (int status = 0, stops = 0; status >> 8 != SIGTRAP; ++stops) {
    require(stops < 10 && (stops == 0 || ptrace(PTRACE_CONT, pid(), 0, 0) == 0) &&
                waitpid(pid(), &status, 0) == pid() && WIFSTOPPED(status),
            "awaiting the traced peer");
  }
  uint32_t taken = 0;
  for (; taken < steps && !words_->posted; ++taken) require(step(pid()), "PTRACE_SINGLESTEP");
  // The signal comes before the thread's next instruction, and stops the other threads too.
  require(tgkill(pid(), pid(), SIGSTOP) == 0 && ptrace(PTRACE_DETACH, pid(), 0, 0) == 0,
          "PTRACE_DETACH");
  await_stop();
  return taken;
}

const char* name_of(Activity activity) {
  return std::array{"Idle", "Polling", "Stopped", "Interrupted"}[static_cast<size_t>(activity)];
}

Occupied::Occupied(ControlledPeer& peer, Activity activity) : peer_(peer), activity_(activity) {
  if (activity == Activity::kStopped) peer.stop();
  if (activity == Activity::kPolling || activity == Activity::kInterrupted) peer.start_polling();
  if (activity != Activity::kInterrupted) return;
  interrupter_ = std::jthread([pid = peer.pid()](const std::stop_token& stop) {
    using std::chrono::microseconds;
    // A requester takes payloads over after a millisecond, so some stops end just then.
    static std::mt19937 random = seeded_random();
    while (!stop.stop_requested()) {
      std::this_thread::sleep_for(microseconds(random() % 400));
      kill(pid, SIGSTOP);
      std::this_thread::sleep_for(microseconds(random() % 2500));
      kill(pid, SIGCONT);
    }
  });
}

Occupied::~Occupied() {
  interrupter_ = {};
  peer_.resume();
}

void Occupied::finish(uint64_t messages) {
  interrupter_ = {};
  peer_.resume();
  const bool polls = activity_ == Activity::kPolling || activity_ == Activity::kInterrupted;
  const uint64_t polled = polls ? peer_.stop_polling() : 0;
  ASSERT_LE(polled, messages);
  peer_([left = messages - polled](Endpoint& e) {
    ibv_wc wc{};
    for (uint64_t i = 0; i < left; ++i) {
      const uint64_t before = wc.wr_id;
      wc = e.next();
      ASSERT_EQ(wc, done(i == 0 ? wc.wr_id : before + 1));
    }
    EXPECT_EQ(ibv_poll_cq(e.cq, 1, &wc), 0);
  });
}

}  // namespace hv::test
