// Workers are killed and stopped at random moments, and the others must neither hang, crash nor see
// wrong data. STRESS_KILLS makes the run longer, and STRESS_SEED changes its choices.
#include <gtest/gtest.h>
#include <unistd.h>

#include "promises/proc.hpp"
#include "stress/worker.hpp"
#include "support/process.hpp"

namespace hv::test {
namespace {

uint32_t number_from(const char* variable, uint32_t otherwise) {
  const char* text = getenv(variable);
  return text != nullptr ? static_cast<uint32_t>(std::stoul(text)) : otherwise;
}

// The first worker is never killed, so whatever its peers leave behind adds up in it.
class Stress : public testing::Test {
 protected:
  void start(uint32_t index) {
    processes_[index].emplace().call(
        [board = board_.get(), index, seed = static_cast<uint32_t>(dice_())] {
          const auto made = std::make_shared<Worker>(*board, index, seed);
          keep_alive(made);
          worker = made.get();
        });
  }

  void kill(uint32_t index) {
    board_->desks[index].dead = true;
    processes_[index]->kill();
  }

  void await(const std::string& what, auto condition) {
    const bool happened = eventually([&] { return board_->failed || condition(); });
    if (board_->failed || HasFailure()) throw std::runtime_error("a worker has failed");
    if (!happened) throw std::runtime_error("no end of waiting for " + what);
  }

  void await_growth(const std::string& what, const std::atomic<uint64_t>& count) {
    await(what, [&, enough = count + 2] { return count >= enough; });
  }

  void await_traffic_between_all() {
    for (uint32_t from = 0; from < kWorkers; ++from) {
      for (uint32_t to = 0; to < kWorkers; ++to) {
        if (from == to || board_->desks[from].dead || board_->desks[to].dead) continue;
        await_growth("traffic from " + std::to_string(from) + " to " + std::to_string(to),
                     board_->desks[from].ends[to].successes);
      }
    }
  }

  // A stopped process may hold up what revokes, but never polling or posting.
  void stop(uint32_t stopped) {
    processes_[stopped]->stop();
    for (uint32_t index = 0; index < kWorkers; ++index) {
      if (index == stopped) continue;
      for (const auto& turns : board_->desks[index].turns) await_growth("a busy thread", turns);
    }
    // Peers take its payloads over after a millisecond, and leave it behind after ten.
    std::this_thread::sleep_for(std::chrono::microseconds(dice_() % 20'000));
  }

  void kill_and_replace_one() {
    std::this_thread::sleep_for(std::chrono::microseconds(dice_() % 5000));
    const auto victim = static_cast<uint32_t>(1 + dice_() % (kWorkers - 1));
    const auto stopped = static_cast<uint32_t>(dice_() % (2 * kWorkers));
    if (stopped < kWorkers) stop(stopped);
    kill(victim);
    if (stopped < kWorkers) processes_[stopped]->resume();
    if (dice_() % 4 == 0) await_mourning(victim);
    start(victim);
    // Otherwise the next death may come while connections are being made.
    if (dice_() % 4 != 0) await_traffic_between_all();
  }

  void await_mourning(uint32_t victim) {
    for (const Board::Desk& desk : board_->desks) {
      await("a death to show", [&] { return desk.dead || !desk.ends[victim].sending; });
    }
    await_traffic_between_all();
  }

  // How many memfds and descriptors the first worker has.
  std::pair<size_t, size_t> holdings() const {
    return {memfds_of(processes_[0]->pid()).size(), descriptors_of(processes_[0]->pid()).size()};
  }

  std::pair<size_t, size_t> holdings_when_alone() {
    for (uint32_t index = 1; index < kWorkers; ++index) {
      kill(index);
      await_mourning(index);
      // A peer that dies halfway through connecting leaves the worker an idle QP in RTS, which
      // rightly keeps the UDP port open. A new epoch makes the worker reset that QP.
      ++board_->epoch(0, index);
    }
    // The worker keeps its own segment, and its page of link states.
    await("the segments of the dead to go", [&] { return holdings().first == 2; });
    return holdings();
  }

  static inline Worker* worker;  // In a worker's process.

  std::minstd_rand dice_{number_from("STRESS_SEED", 1)};
  Shared<Board> board_;
  std::array<std::optional<Process>, kWorkers> processes_;
};

TEST_F(Stress, SurvivorsOfKillsAndStopsKeepWorking) {
  for (uint32_t index = 0; index < kWorkers; ++index) start(index);
  await_traffic_between_all();
  // Registering and forking open a few descriptors for a moment, which only raises this.
  const size_t descriptors = holdings_when_alone().second;
  for (uint32_t index = 1; index < kWorkers; ++index) start(index);

  const uint32_t kills = number_from("STRESS_KILLS", on_the_wire() ? 4 : 15);
  for (uint32_t done = 0; done < kills; ++done) kill_and_replace_one();

  // No receive has been lost to a sender that died.
  Process& first = *processes_[0];
  first.call([] { worker->forget_receives(); });
  await("every receive to be used",
        [&] { return first.call([] { return worker->used_every_receive(); }); });

  holdings_when_alone();
  await("descriptors to be closed", [&] { return holdings().second <= descriptors; });
  const uint64_t counter = first.call([] { return worker->counter(); });
  EXPECT_GE(counter, board_->desks[0].adds_completed);
  EXPECT_LE(counter, board_->desks[0].adds_posted);
}

}  // namespace
}  // namespace hv::test
