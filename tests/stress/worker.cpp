// A worker's life, and all that it does beside its traffic.
#include "stress/worker.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <utility>

namespace hv::test {
namespace {

// Requests then need only a key.
constexpr unsigned kFromZero = kFullAccess | IBV_ACCESS_ZERO_BASED;
constexpr uint32_t kPoison = 0xdead;

Memory any_memory(std::minstd_rand& dice) { return dice() % 2 ? Memory::kPages : Memory::kHeap; }

}  // namespace

template <class Turn>
std::jthread Worker::repeat(Turn turn) {
  return std::jthread([this, turn](const std::stop_token& stop) mutable {
    try {
      while (!stop.stop_requested()) turn();
    } catch (const std::exception& error) {
      fail(error.what());
    }
  });
}

Worker::Worker(Board& board, uint32_t self, uint32_t seed)
    : board_(board),
      self_(self),
      dice_(seed),
      recv_area_(size_t{kReceives} * kLongest, any_memory(dice_)),
      endpoint_({.send_depth = 2 * kOperations,
                 .srq_depth = kReceives,
                 .bytes = size_t{2} * kWorkers * kOperations * kLongest,
                 .memory = any_memory(dice_),
                 .timeout = 13}),
      recv_area_region_(register_memory(endpoint_.pd, recv_area_.all(), IBV_ACCESS_LOCAL_WRITE)),
      recv_area_for_peers_(register_memory(endpoint_.pd, recv_area_.all(),
                                           IBV_ACCESS_REMOTE_READ | IBV_ACCESS_ZERO_BASED)),
      counter_region_(register_memory(endpoint_.pd, counter_.all(), kFromZero)) {
  while (endpoint_.links.size() < kWorkers) endpoint_.add_qp();
  for (uint32_t index = 0; index < kReceives; ++index) receive_into(index);
  replace_window();
  desk().counter_key = counter_region_->rkey;
  desk().recv_area_key = recv_area_for_peers_->rkey;
  // Some workers get only messages that fit in a CQE.
  desk().longest_message = dice_() % 3 == 0 ? 32 : kLongest;
  for (uint32_t peer = 0; peer < kWorkers; ++peer) {
    desk().ends[peer].sending = false;
    ++board_.epoch(self_, peer);
  }
  desk().dead = false;

  for (auto& turns : desk().turns) {
    threads_.push_back(repeat([this, &turns, dice = Dice(dice_()), latest = Latest{}]() mutable {
      bool busy = false;
      for (uint32_t peer = 0; peer < kWorkers; ++peer) busy |= post(peer, dice);
      if (poll(latest) == 0 && !busy) std::this_thread::sleep_for(std::chrono::microseconds(50));
      ++turns;
    }));
  }
  threads_.push_back(repeat([this] { churn(); }));
}

Worker::~Worker() {
  while (!threads_.empty()) threads_.pop_back();
  endpoint_.links.clear();
}

void Worker::fail(const std::string& what) const {
  fprintf(stderr, "worker %u: %s\n", self_, what.c_str());
  board_.failed = true;
  _exit(1);
}

void Worker::churn() {
  for (uint32_t peer = 0; peer < kWorkers; ++peer) {
    if (peer != self_) tend(peer);
  }
  take_channel_event();
  const auto choice = dice_() % 64;
  const uint32_t peer = dice_() % kWorkers;
  if (choice < 2) {
    replace_window();
  } else if (choice < 6) {
    // A second region over bytes that are in use.
    const Buffer& buffer = choice == 2 ? recv_area_ : endpoint_.buffer;
    const size_t offset = dice_() % buffer.size();
    register_memory(endpoint_.pd, buffer.part(offset, 1 + dice_() % (buffer.size() - offset)));
  } else if (choice == 6) {
    fork_and_scribble();
  } else if (choice == 7 && !board_.desks[peer].dead) {  // A death must show by itself.
    ++board_.epoch(self_, peer);
  }
  std::this_thread::sleep_for(std::chrono::microseconds(dice_() % 500));
}

// Takes the steps towards a connection that need no waiting for the peer.
void Worker::tend(uint32_t peer) {
  Connection& connection = connections_[peer];
  Board::End& ours = desk().ends[peer];
  const Board::End& theirs = board_.desks[peer].ends[self_];
  const uint32_t epoch = board_.epoch(self_, peer);
  if (connection.epoch != epoch) {
    disconnect(peer);
    connection.epoch = epoch;
    ours.offer = uint64_t{epoch} << 32 | endpoint_.qp(peer)->qp_num;
  }
  if (const uint64_t offer = theirs.offer; offer >> 32 == epoch && ours.ready != epoch) {
    // Packets of an earlier epoch may still be on their way.
    const uint32_t psn = epoch * 0x9e3779 & 0xffffff;
    const Card remote{endpoint_.card(peer).gid, static_cast<uint32_t>(offer), psn};
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
      Transition step = endpoint_.transition(state, remote, peer);
      step.attributes.sq_psn = psn;
      require_zero(step.apply(endpoint_.qp(peer)), "ibv_modify_qp");
    }
    ours.ready = epoch;
  }
  if (ours.ready == epoch && theirs.ready == epoch) ours.sending = true;
}

// Leaves a QP in RESET, and gets back every buffer that it had.
void Worker::disconnect(uint32_t peer) {
  Connection& connection = connections_[peer];
  {
    const std::lock_guard lock(connection.posting);
    desk().ends[peer].sending = false;
  }
  if (state_of(endpoint_.qp(peer)) == IBV_QPS_RESET) return;
  require_zero(set_state(endpoint_.qp(peer), IBV_QPS_ERR), "entering the error state");
  const bool flushed = eventually([&] {
    take_async_events();
    poll(drained_);
    return connection.last_wqe_reached &&
           std::ranges::none_of(connection.operations, &Operation::busy);
  });
  if (!flushed) fail(connection.last_wqe_reached ? "a request was not flushed" : "no last WQE");
  for (uint32_t polls = 0; polls < kReceives && poll(drained_) > 0;) ++polls;

  connection.last_wqe_reached = false;
  if (dice_() % 2) return require_zero(set_state(endpoint_.qp(peer), IBV_QPS_RESET), "resetting");
  ibv_qp_init_attr initial = endpoint_.qp_init_attributes();
  endpoint_.links[peer].qp = own(ibv_create_qp(endpoint_.pd, &initial), "ibv_create_qp");
}

void Worker::take_async_events() {
  while (readable(endpoint_.context->async_fd, {})) {
    const ibv_async_event event = next_event(endpoint_.context);
    if (event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED) {
      for (uint32_t peer = 0; peer < kWorkers; ++peer) {
        connections_[peer].last_wqe_reached |= event.element.qp == endpoint_.qp(peer);
      }
    } else if (event.event_type != IBV_EVENT_QP_ACCESS_ERR &&
               // A packet of an earlier epoch may arrive in RTR.
               (event.event_type != IBV_EVENT_COMM_EST || !on_the_wire())) {
      fail(ibv_event_type_str(event.event_type));
    }
  }
}

void Worker::replace_window() {
  if (revoked_ && !holds(revoked_->all(), kPoison)) fail("a write came after ibv_dereg_mr");
  auto buffer =
      std::make_unique<Buffer>(size_t{kWorkers} * kOperations * kLongest, any_memory(dice_));
  Owned<ibv_mr> region = register_memory(endpoint_.pd, buffer->all(), kFromZero);
  desk().window_key = region->rkey;
  window_.region = std::move(region);
  revoked_ = std::exchange(window_.buffer, std::move(buffer));
  if (revoked_) fill(revoked_->all(), kPoison);
}

// If the child shared any of this, the checks of the traffic would find its zeros.
void Worker::fork_and_scribble() {
  const pid_t child = fork();
  require(child >= 0, "fork");
  if (child == 0) {
    for (const Buffer* buffer : {&recv_area_, &counter_, &endpoint_.buffer, window_.buffer.get()}) {
      explicit_bzero(buffer->data(), buffer->size());
    }
    _exit(0);
  }
  int status = 0;
  require(waitpid(child, &status, 0) == child, "waitpid");
  if (status != 0) fail("a forked child ended with wait status " + std::to_string(status));
}

}  // namespace hv::test
