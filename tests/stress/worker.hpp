// One process of the stress test. It has an RC QP to each other worker, all on one CQ and one SRQ.
// Some threads send, write, read and add, and check every completion. Another reconnects, resets
// QPs, registers memory and forks. A fault ends the process, with a line on stderr.
#pragma once

#include <mutex>
#include <random>

#include "stress/board.hpp"
#include "support/endpoint.hpp"

namespace hv::test {

class Worker {
 public:
  Worker(Board& board, uint32_t self, uint32_t seed);
  ~Worker();

  [[nodiscard]] uint64_t counter() const { return counter_.word(0); }
  // Whether each receive buffer has had a message since forget_receives().
  [[nodiscard]] bool used_every_receive() const { return ~used_receives_ == 0; }
  void forget_receives() { used_receives_ = 0; }

 private:
  using Dice = std::minstd_rand;

  static constexpr uint32_t kOperations = 4;  // Under way on one QP.
  static constexpr uint32_t kReceives = 32;
  static constexpr uint32_t kLongest = 12 << 10;

  struct Operation {
    std::atomic<bool> busy;  // Hands the rest from the posting thread to the polling one, and back.
    uint32_t epoch;
    uint32_t length;
    uint32_t pattern;
  };

  struct Connection {
    std::mutex posting;  // Guards the QP while its End is `sending`.
    uint32_t epoch = 0;
    uint32_t messages = 0;
    bool last_wqe_reached = false;
    std::array<Operation, kOperations> operations{};
  };

  // Threads poll in turns, so each can only check that what it sees ascends.
  struct Latest {
    using Place = std::pair<uint32_t, uint64_t>;  // An epoch, and a number that grows in it.
    std::array<Place, kWorkers> message;
    std::array<Place, kWorkers> sum;
  };

  // Memory that the others write and read.
  struct Window {
    std::unique_ptr<Buffer> buffer;
    Owned<ibv_mr> region;
  };

  template <class Turn>
  std::jthread repeat(Turn turn);
  [[noreturn]] void fail(const std::string& what) const;

  // traffic.cpp
  bool post(uint32_t peer, Dice& dice);
  int poll(Latest& latest);
  void check_message(const ibv_wc& wc, Latest& latest);
  void check_operation(const ibv_wc& wc, Latest& latest);
  void receive_into(uint64_t index);
  void take_channel_event();

  // worker.cpp
  void churn();
  void tend(uint32_t peer);
  void disconnect(uint32_t peer);
  void take_async_events();
  void replace_window();
  void fork_and_scribble();

  Board::Desk& desk() const { return board_.desks[self_]; }

  Board& board_;
  uint32_t self_;
  Dice dice_;  // These two are the churning thread's.
  Latest drained_{};
  Buffer recv_area_;
  Buffer counter_{8};
  Endpoint endpoint_;  // Its buffer holds what operations send and fetch.
  Owned<ibv_mr> recv_area_region_;
  Owned<ibv_mr> recv_area_for_peers_;
  Owned<ibv_mr> counter_region_;
  Window window_;
  std::unique_ptr<Buffer> revoked_;
  std::array<Connection, kWorkers> connections_;
  std::atomic<uint32_t> used_receives_;  // A bit each.
  std::vector<std::jthread> threads_;
};

}  // namespace hv::test
