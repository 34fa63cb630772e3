// count_instructions [--list] counts the instructions of a warm RC message of 8 bytes, between two
// processes and into a buffer from malloc. It fails if the four calls' medians exceed the budget.
// A call is counted from the library's entry to its return, with all that it calls in user space.
// --list also prints the instructions of each median call.
#include <fmt/format.h>

#include <cstring>
#include <numeric>
#include <string_view>

#include "bench/node.hpp"
#include "listing.hpp"
#include "tracer.hpp"

namespace hv::test {
namespace {

using bench::Node;

constexpr size_t kBudget = 700;
constexpr uint32_t kBytes = 8;
constexpr uint64_t kWarmUp = 5000;
// Over two laps of the CQ, so that the mean includes work that is done only now and then.
constexpr uint64_t kCounted = 129;

enum Call : size_t { kPostSend, kSenderPoll, kReceiverPoll, kPostRecv, kEmptyPoll };
constexpr std::array kCallNames{"ibv_post_send", "ibv_poll_cq, sender", "ibv_poll_cq, receiver",
                                "ibv_post_recv"};

// Shared by the sender, the receiver and the tracer.
struct Board {
  std::array<std::atomic<uint32_t>, 2> qps;
  // Even while the receiver waits, odd while the sender does. One side runs at a time, so the path
  // through the library does not depend on the scheduler.
  std::atomic<uint64_t> turn;
  std::atomic<Call> traced;
  std::atomic<bool> receiver_ready;
};

class Side {
 public:
  Side(Board& board, size_t index) : board_(board), index_(index) {
    bench::require(let_parent_trace(), "PTRACE_TRACEME");
    board.qps[index] = qp_->qp_num;
    Node::connect(qp_, bench::await(board.qps[1 - index]));
  }

  void send_all() {
    bench::await(board_.receiver_ready);
    take_turns([&] {
      std::memcpy(buffer_.get(), &message_, kBytes);
      ibv_send_wr wr{
          .sg_list = &sge_, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
      ibv_send_wr* bad = nullptr;
      begin();
      const int error = ibv_post_send(qp_, &wr, &bad);
      end(kPostSend);
      bench::succeeded(error, "ibv_post_send");
      poll(kSenderPoll);
    });
  }

  void receive_all() {
    for (uint32_t i = 0; i < Node::kDepth; ++i) post_receive();
    board_.receiver_ready = true;
    take_turns([&] {
      poll(kReceiverPoll);
      if (std::memcmp(buffer_.get(), &message_, kBytes) != 0) {
        throw std::runtime_error("the message did not arrive intact");
      }
      post_receive();
    });
  }

 private:
  void take_turns(auto work) {
    for (; message_ < kWarmUp + kCounted; ++message_) {
      while (board_.turn % 2 != index_) std::this_thread::sleep_for(std::chrono::microseconds(1));
      work();
      ++board_.turn;
    }
    pause();  // The tracer ends both sides, so that neither sees the other's death.
  }

  void begin() const {
    if (message_ >= kWarmUp) begin_trace();
  }

  void end(Call call) {
    board_.traced = call;
    end_trace();
  }

  void post_receive() {
    ibv_recv_wr wr{.sg_list = &sge_, .num_sge = 1};
    ibv_recv_wr* bad = nullptr;
    begin();
    const int error = ibv_post_recv(qp_, &wr, &bad);
    end(kPostRecv);
    bench::succeeded(error, "ibv_post_recv");
  }

  void poll(Call call) {
    ibv_wc wc{};
    for (int found = 0; found == 0;) {
      begin();
      found = ibv_poll_cq(qp_->send_cq, 1, &wc);
      end(found == 0 ? kEmptyPoll : call);
      bench::require(found >= 0, "ibv_poll_cq");
    }
    if (wc.status != IBV_WC_SUCCESS) throw std::runtime_error(ibv_wc_status_str(wc.status));
  }

  Board& board_;
  size_t index_;
  uint64_t message_ = 0;
  Node node_;
  ibv_qp* qp_ = node_.make_qp();
  std::unique_ptr<char[]> buffer_ = std::make_unique<char[]>(kBytes);
  ibv_sge sge_{reinterpret_cast<uintptr_t>(buffer_.get()), kBytes,
               node_.messages({buffer_.get(), kBytes})->lkey};
};

using Traces = std::array<std::vector<Trace>, kEmptyPoll + 1>;

size_t length_of(const Trace& trace) { return trace.addresses.size(); }

// Each call's traces come sorted by length.
Traces trace_messages() {
  const auto board = bench::map_shared<Board>();
  const bench::Child sender([&] { Side(*board, 0).send_all(); });
  const bench::Child receiver([&] { Side(*board, 1).receive_all(); });
  Traces traces;
  while (traces[kPostRecv].size() < kCounted) {
    trace_next([&](Trace trace) { traces[board->traced].push_back(std::move(trace)); });
  }
  for (std::vector<Trace>& of_call : traces) std::ranges::sort(of_call, {}, length_of);
  return traces;
}

// Returns the sum of the medians.
size_t print_counts(const Traces& traces) {
  constexpr const char* kLine = "{:<24}{:>8}{:>8}{:>8}{:>8}{:>14}\n";
  fmt::print(kLine, "Instructions", "median", "least", "mean", "most", "system calls");
  size_t sum = 0;
  for (size_t call = 0; call < kCallNames.size(); ++call) {
    const std::vector<Trace>& all = traces[call];
    const Trace& median = all[kCounted / 2];
    const size_t total =
        std::transform_reduce(all.begin(), all.end(), size_t{0}, std::plus(), length_of);
    fmt::print(kLine, kCallNames[call], length_of(median), length_of(all.front()), total / kCounted,
               length_of(all.back()), median.system_calls);
    sum += length_of(median);
  }
  fmt::print("{:<24}{:>8}, of at most {}\n", "Sum", sum, kBudget);
  if (!traces[kEmptyPoll].empty()) {
    fmt::print("Not counted: {} polls that found nothing.\n", traces[kEmptyPoll].size());
  }
  return sum;
}

void print_listings(const Traces& traces) {
  Listing listing;
  for (size_t call = 0; call < kCallNames.size(); ++call) {
    fmt::print("{}\n", kCallNames[call]);
    listing.print(traces[call][kCounted / 2].addresses);
    fmt::print("\n");
  }
}

}  // namespace
}  // namespace hv::test

int main(int argc, char** argv) try {
  using namespace hv::test;
  const bool list = argc == 2 && std::string_view(argv[1]) == "--list";
  if (argc > 1 && !list) throw std::invalid_argument("usage: count_instructions [--list]");
  if (!may_trace()) return kSkipped;
  const Traces traces = trace_messages();
  if (list) print_listings(traces);
  return print_counts(traces) <= kBudget ? 0 : 1;
} catch (const std::exception& error) {
  fmt::print(stderr, "count_instructions: {}\n", error.what());
  return 2;
}
