// Stripes checksummed blocks over several rails, and survives the loss of any of them.
//
//   failover receive ADDRESS...   listens on each address, and checks what arrives
//   failover send ADDRESS...      sends to those addresses until its standard input ends
//
// Each rail has a thread and an RC connection. A block whose send fails goes back to a queue that
// all rails share, and the rail connects again. That block may have arrived even so, if only its
// ACK was lost, so the receiver drops duplicates.
//
// For brevity, each rail has one block in flight and one receive, and RNR retries pace the sender.
#include <rdma/rdma_verbs.h>

#include <algorithm>
#include <array>
#include <cinttypes>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string_view>
#include <thread>

namespace {

constexpr const char* kPort = "7471";

struct Block {
  // Both ends run the same program, so the standard library's hash will do.
  [[nodiscard]] uint64_t hash() const {
    return std::hash<std::string_view>()({reinterpret_cast<const char*>(&words), sizeof words}) ^
           (number * 2 + is_last);
  }

  uint64_t number;
  uint64_t is_last;
  uint64_t checksum;
  std::array<uint32_t, 16384> words;
};

using Endpoint = std::unique_ptr<rdma_cm_id, void (*)(rdma_cm_id*)>;
using Region = std::unique_ptr<ibv_mr, int (*)(ibv_mr*)>;

// The rails' threads may be waiting for a dead rail, so the process ends without joining them.
[[noreturn]] void finish(int status) { std::quick_exit(status); }

void require(bool passed, const char* step) {
  if (passed) return;
  std::perror(step);
  finish(1);
}

// Returns an empty endpoint on failure. The connection manager picks the device by the address.
Endpoint make_endpoint(const char* address, int flags) {
  const rdma_addrinfo hints{.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
  rdma_addrinfo* info = nullptr;
  require(rdma_getaddrinfo(address, kPort, &hints, &info) == 0, address);
  ibv_qp_init_attr attributes{.cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
  rdma_cm_id* id = nullptr;
  const int result = rdma_create_ep(&id, info, nullptr, &attributes);
  rdma_freeaddrinfo(info);
  return {result == 0 ? id : nullptr, rdma_destroy_ep};
}

Region register_block(const Endpoint& endpoint, Block& block) {
  Region region(rdma_reg_msgs(endpoint.get(), &block, sizeof block), ibv_dereg_mr);
  require(region != nullptr, "rdma_reg_msgs");
  return region;
}

// Hands out the blocks to send. `mutex_` guards all of it.
class Sender {
 public:
  void drive_rail(int rail, const char* address) {
    for (;; std::this_thread::sleep_for(std::chrono::milliseconds(100))) {
      const Endpoint endpoint = make_endpoint(address, 0);
      if (!endpoint) continue;
      uint8_t timeout = 14;  // 67 ms a try, so a dead rail shows after about half a second.
      rdma_set_option(endpoint.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1);
      if (rdma_connect(endpoint.get(), nullptr) == 0) send_until_failure(rail, endpoint);
    }
  }

  // Returns the number of blocks. The last one ends the receiver, so it waits for all the others.
  uint64_t close() {
    std::unique_lock held(mutex_);
    const auto all_acknowledged = [&] { return acknowledged_ == next_; };
    last_ = next_;
    changed_.wait(held, all_acknowledged);
    waiting_.push_back(next_++);
    changed_.notify_all();
    changed_.wait(held, all_acknowledged);
    return next_;
  }

 private:
  void send_until_failure(int rail, const Endpoint& endpoint) {
    const auto block = std::make_unique<Block>();
    const Region region = register_block(endpoint, *block);
    for (bool first = true;; first = false) {
      fill(*block);
      ibv_wc completion{.status = IBV_WC_GENERAL_ERR};
      if (rdma_post_send(endpoint.get(), nullptr, block.get(), sizeof(Block), region.get(), 0) ==
          0) {
        rdma_get_send_comp(endpoint.get(), &completion);
      }
      settle(block->number, completion.status == IBV_WC_SUCCESS);
      if (completion.status != IBV_WC_SUCCESS) {
        std::printf("rail %d is lost: %s\n", rail, ibv_wc_status_str(completion.status));
        return;
      }
      if (first) std::printf("rail %d carries data\n", rail);
    }
  }

  void fill(Block& block) {
    std::unique_lock held(mutex_);
    changed_.wait(held, [&] { return !waiting_.empty() || last_ == kOpen; });
    if (waiting_.empty()) waiting_.push_back(next_++);
    block.number = waiting_.front();
    block.is_last = block.number == last_;
    waiting_.pop_front();
    held.unlock();
    std::ranges::generate(block.words, std::minstd_rand(block.number + 1));
    block.checksum = block.hash();
  }

  void settle(uint64_t number, bool acknowledged) {
    const std::lock_guard held(mutex_);
    acknowledged_ += acknowledged;
    if (!acknowledged) waiting_.push_back(number);
    changed_.notify_all();
  }

  static constexpr uint64_t kOpen = UINT64_MAX;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<uint64_t> waiting_;  // Blocks to send before any new one.
  uint64_t next_ = 0;
  uint64_t last_ = kOpen;
  uint64_t acknowledged_ = 0;
};

// Checks that every block arrives intact. `mutex_` guards all of it.
class Receiver {
 public:
  void serve_rail(const char* address) {
    const Endpoint listener = make_endpoint(address, RAI_PASSIVE);
    require(listener && rdma_listen(listener.get(), 4) == 0, address);
    Endpoint endpoint(nullptr, rdma_destroy_ep);
    std::jthread reader;
    for (rdma_cm_id* id = nullptr;;) {
      require(rdma_get_request(listener.get(), &id) == 0, "rdma_get_request");
      // A receiver hears nothing of a dead rail. A new request shows that the old connection is
      // dead, and the error state flushes the receive that its reader is waiting for.
      if (endpoint) {
        ibv_qp_attr error{.qp_state = IBV_QPS_ERR};
        ibv_modify_qp(endpoint->qp, &error, IBV_QP_STATE);
        reader.join();
      }
      endpoint.reset(id);
      reader = std::jthread([&] { receive_until_failure(endpoint); });
    }
  }

  // Waits for the last block and all before it, and returns their number.
  uint64_t wait() {
    std::unique_lock held(mutex_);
    changed_.wait(held, [&] { return missing_ == total_; });
    return total_;
  }

 private:
  void receive_until_failure(const Endpoint& endpoint) {
    const auto block = std::make_unique<Block>();
    const Region region = register_block(endpoint, *block);
    const auto post = [&] {
      return rdma_post_recv(endpoint.get(), nullptr, block.get(), sizeof(Block), region.get()) == 0;
    };
    if (!post() || rdma_accept(endpoint.get(), nullptr) != 0) return;
    for (ibv_wc completion{}; rdma_get_recv_comp(endpoint.get(), &completion) == 1 &&
                              completion.status == IBV_WC_SUCCESS;) {
      check(*block);
      if (!post()) return;
    }
  }

  void check(const Block& block) {
    if (block.checksum != block.hash()) {
      std::fprintf(stderr, "block %" PRIu64 " is corrupt\n", block.number);
      finish(1);
    }
    const std::lock_guard held(mutex_);
    if (block.is_last != 0) total_ = block.number + 1;
    if (block.number >= missing_) early_.insert(block.number);
    while (early_.erase(missing_) != 0) ++missing_;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t missing_ = 0;      // The first block that has not arrived.
  std::set<uint64_t> early_;  // Later blocks that have.
  uint64_t total_ = UINT64_MAX;
};

}  // namespace

int main(int argc, char** argv) {
  const std::string_view role = argc > 2 ? argv[1] : "";
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  if (role == "send") {
    Sender sender;
    for (int i = 2; i < argc; ++i)
      std::thread(&Sender::drive_rail, &sender, i - 1, argv[i]).detach();
    while (std::getchar() != EOF) continue;
    std::printf("sent %" PRIu64 " blocks\n", sender.close());
    finish(0);
  }
  if (role == "receive") {
    Receiver receiver;
    for (int i = 2; i < argc; ++i) std::thread(&Receiver::serve_rail, &receiver, argv[i]).detach();
    std::printf("received %" PRIu64 " blocks, all intact\n", receiver.wait());
    finish(0);
  }
  std::fprintf(stderr, "usage: failover send|receive ADDRESS...\n");
  return 2;
}
