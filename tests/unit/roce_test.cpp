// The packet codec against Soft-RoCE's packets, and the two RC engines on a simulated network.
#include <gtest/gtest.h>

#include <cstring>
#include <deque>
#include <map>
#include <random>

#include "support/capture.hpp"
#include "transport/roce/crc32.hpp"
#include "transport/roce/icrc.hpp"
#include "transport/roce/requester.hpp"
#include "transport/roce/sequencer.hpp"

namespace hv::roce {
namespace {

using namespace std::chrono_literals;

Flow flow_of(const test::Packet& packet) {
  const Bytes payload = test::udp_payload(packet);
  const bool v4 = (packet[0] >> 4) == std::byte{4};
  Flow flow{os::Address::from_v4(0), os::Address::from_v4(0)};
  std::memcpy(&flow.source.bytes[v4 ? 12 : 0], &packet[v4 ? 12 : 8], v4 ? 4 : 16);
  std::memcpy(&flow.destination.bytes[v4 ? 12 : 0], &packet[v4 ? 16 : 24], v4 ? 4 : 16);
  std::memcpy(&flow.source_port, payload.data() - 8, 2);
  flow.source_port = be16toh(flow.source_port);
  return flow;
}

std::vector<std::byte> bytes_of(const Packet& header, Bytes payload) {
  std::vector<std::byte> bytes(packet_size(header, payload.size()));
  std::ranges::copy(payload, encode(header, payload.size(), bytes.data()));
  return bytes;
}

TEST(Packets, OfSoftRoceDecodeAndEncodeToTheSameBytes) {
  const std::vector<test::Packet> all = test::all_captured();
  EXPECT_EQ(all.size(), 158U);
  for (const test::Packet& captured : all) {
    const Bytes bytes = test::udp_payload(captured);
    const std::optional<Packet> packet = decode(bytes);
    ASSERT_TRUE(packet);
    std::vector<std::byte> again = bytes_of(*packet, packet->payload);
    const auto id = static_cast<uint16_t>(int(captured[4]) << 8 | int(captured[5]));
    seal(flow_of(captured), id, again);
    EXPECT_TRUE(std::ranges::equal(again, bytes));
  }
}

TEST(Packets, OfXrcHaveTheSrqNumberRightBehindTheBth) {
  ibv_send_wr wr{.opcode = IBV_WR_RDMA_WRITE, .wr = {.rdma = {0x1112131415161718, 0x21222324}}};
  wr.qp_type.xrc.remote_srqn = 0xabcdef;
  const std::vector<std::byte> bytes = bytes_of(request_header(wr, IBV_QPT_XRC_SEND, 0), {});
  constexpr std::array<uint8_t, 6> kBehind{0, 0xab, 0xcd, 0xef, 0x11, 0x12};
  EXPECT_EQ(bytes.size(), kBthSize + 4 + 16 + kIcrcSize);
  EXPECT_EQ(bytes[0], std::byte{0xaa});
  EXPECT_EQ(std::memcmp(&bytes[kBthSize], kBehind.data(), kBehind.size()), 0);
}

TEST(Packets, HaveTheKeyToInvalidateInNetworkOrder) {
  const ibv_send_wr wr{.opcode = IBV_WR_SEND_WITH_INV, .invalidate_rkey = 0x01020304};
  const std::vector<std::byte> bytes = bytes_of(request_header(wr, IBV_QPT_RC, 0), {});
  EXPECT_EQ(bytes[0], std::byte{0x17});
  EXPECT_EQ(std::memcmp(&bytes[kBthSize], "\1\2\3\4", 4), 0);
}

TEST(Packets, AreIntactWhateverTheirIpIdButNotWithABitFlipped) {
  for (const test::Packet& captured : test::all_captured()) {
    const Bytes bytes = test::udp_payload(captured);
    EXPECT_TRUE(is_intact(flow_of(captured), 0, bytes));
    std::vector<std::byte> damaged(bytes.begin(), bytes.end());
    damaged[damaged.size() / 2] ^= std::byte{4};
    EXPECT_FALSE(is_intact(flow_of(captured), 0, damaged));
  }
}

TEST(Packets, HaveTheCrcOfItsDefinitionAtAnyLengthAndAlignment) {
  std::mt19937 random(1);
  std::vector<std::byte> bytes(kLongestPacket);
  for (std::byte& byte : bytes) byte = std::byte(random());
  for (size_t start = 0; start < 3; ++start) {
    const auto first = static_cast<uint32_t>(random());
    uint32_t state = ~first;
    for (size_t size = 0; start + size < bytes.size(); ++size) {
      ASSERT_EQ(crc32::extend(first, Bytes(bytes).subspan(start, size)), ~state) << size;
      state ^= static_cast<uint32_t>(bytes[start + size]);
      for (int bit = 0; bit < 8; ++bit) state = state >> 1 ^ (state % 2 ? 0xedb88320 : 0);
    }
  }
}

// What a byte of a request's data, or of the memory that it reads, must be.
std::byte pattern(uint64_t position) { return std::byte(position * 131 >> 3); }

// One connection. Request n has the address n << 32, so every effect shows whose it is.
class Simulation final : Requester::Host, Sequencer::Host {
 public:
  explicit Simulation(unsigned seed) : random_(seed) {
    for (uint64_t n = 0; n < sges_.size(); ++n) {
      constexpr std::array kOpcodes{IBV_WR_SEND,       IBV_WR_SEND_WITH_IMM,
                                    IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
                                    IBV_WR_RDMA_READ,  IBV_WR_ATOMIC_FETCH_AND_ADD};
      ibv_send_wr wr{n, nullptr, &sges_[n], 1, kOpcodes[random_() % kOpcodes.size()]};
      sges_[n].length = is_atomic(wr.opcode) ? 8 : below(below(40) == 0 ? 70'000 : 1200);
      wr.send_flags = below(8) == 0 ? IBV_SEND_FENCE : 0;
      wr.wr.rdma.remote_addr = n << 32;
      requests_.push_back(wr);
    }
  }

  // Returns whether every request succeeded.
  bool run() {
    for (int steps = 0; finished_ < requests_.size() && !failed_; ++steps) {
      check(steps < 2'000'000, "it never ends");
      if (posted_ < requests_.size() && (posted_ == finished_ || below(4) == 0)) {
        ++posted_;
      } else if (network_.empty() || requester_.due() < network_.begin()->first) {
        check(requester_.due() != os::kNever, "it waits for nothing");
        requester_.expire(now_ = std::max(now_, requester_.due()));
      } else {
        deliver();
      }
      requester_.push(now_, true);
    }
    while (!network_.empty()) deliver();
    return !failed_;
  }

  [[nodiscard]] unsigned loss() const { return loss_; }

 private:
  uint32_t below(uint32_t bound) { return static_cast<uint32_t>(random_() % bound); }
  static void check(bool holds, const char* otherwise) {
    if (!holds) throw std::logic_error(otherwise);
  }

  void send(const Packet& header, uint64_t position, uint32_t size) {
    std::vector<std::byte> data(size);
    for (std::byte& byte : data) byte = pattern(position++);
    for (uint32_t copies = below(100) < repeats_ ? 2 : 1; copies > 0; --copies) {
      const auto delay = 10us + (below(100) < delays_ ? below(6000) * 1us : 0us);
      if (below(100) >= loss_) network_.emplace(now_ + delay, bytes_of(header, data));
    }
  }

  void deliver() {
    const auto arrived = network_.extract(network_.begin());
    now_ = std::max(now_, arrived.key());
    const Packet packet = decode(arrived.mapped()).value();
    if (!packet.is_request()) return requester_.receive(packet, now_);
    sequencer_.receive(packet);
    if (sequencer_.take_delayed_ack() > 0) send(sequencer_.ack(), 0, 0);
  }

  static void check_data(Bytes bytes, uint64_t position) {
    for (const std::byte byte : bytes) check(byte == pattern(position++), "wrong data");
  }

  // The requester's side.

  void take_turn() override { requester_.push(now_, true); }

  const ibv_send_wr* request(uint32_t n) override {
    return finished_ + n < posted_ ? &requests_[finished_ + n] : nullptr;
  }

  void finish_oldest(const Outcome& outcome) override {
    check(!failed_, "a completion after the failure");
    failed_ = !outcome.done();
    if (failed_) return check(outcome.status == IBV_WC_RETRY_EXC_ERR, "a wrong status");
    const ibv_send_wr& wr = requests_[finished_++];
    check(executed_ >= finished_, "finished before it was executed");
    check(std::exchange(placed_, 0) == (is_answered(wr.opcode) ? wr.sg_list->length : 0),
          "a response is missing");
  }

  Outcome transmit(const Packet& header, const ibv_send_wr& wr, uint32_t offset,
                   uint32_t size) override {
    for (size_t n = finished_; n < wr.wr_id && (wr.send_flags & IBV_SEND_FENCE); ++n) {
      check(!is_answered(requests_[n].opcode), "it passed a fence");
    }
    send(header, wr.wr_id + offset, size);
    return {};
  }

  Outcome place(const ibv_send_wr& wr, uint32_t offset, Bytes bytes) override {
    check(wr.wr_id == finished_ && offset == placed_, "a response out of order");
    placed_ += static_cast<uint32_t>(bytes.size());
    if (wr.opcode == IBV_WR_RDMA_READ) {
      check_data(bytes, wr.wr_id + offset);
    } else {
      check(std::memcmp(bytes.data(), &wr.wr_id, 8) == 0, "another atomic's result");
    }
    return {};
  }

  // The responder's side. Every effect must be the next bytes of the next request.

  void take_effect(uint64_t address, size_t size, bool ends) {
    check(address == (uint64_t{executed_} << 32 | applied_), "not once, or not in order");
    applied_ += static_cast<uint32_t>(size);
    if (!ends || applied_ != sges_[executed_].length) return;
    ++executed_;
    applied_ = 0;
  }

  Outcome admit(const Packet& first) override {
    if (first.opcode == IBV_WR_RDMA_READ && first.psn == sequencer_.expected_psn()) {
      take_effect(first.address, first.length, true);
    }
    return {};
  }

  Outcome reject(const transport::Nak& nak) override { throw std::logic_error(nak.fault.subject); }

  Outcome take_receive() override {
    holds_receive_ |= below(5) > 0;
    return holds_receive_ ? Outcome{} : Outcome::not_ready(12);
  }

  Outcome fill_receive(uint32_t offset, Bytes bytes) override {
    check(is_send(requests_.at(executed_).opcode), "a send that nobody posted");
    return write(0, uint64_t{executed_} << 32 | offset, bytes);
  }

  Outcome write(uint32_t, uint64_t address, Bytes bytes) override {
    check_data(bytes, (address >> 32) + static_cast<uint32_t>(address));
    take_effect(address, bytes.size(), requests_.at(executed_).opcode == IBV_WR_RDMA_WRITE);
    return {};
  }

  Outcome complete(const Packet& last, uint32_t length) override {
    check(last.opcode == requests_.at(executed_).opcode && length == sges_[executed_].length &&
              std::exchange(holds_receive_, false),
          "a wrong receive");
    take_effect(uint64_t{executed_} << 32 | length, 0, true);
    return {};
  }

  Outcome execute(const Packet& packet, uint64_t& before) override {
    if (below(4) == 0) return Outcome::busy();
    before = executed_;
    take_effect(packet.address, 8, true);
    return {};
  }

  Outcome transmit(const Packet& header, uint32_t, uint64_t address, uint32_t size) override {
    send(header, (address >> 32) + static_cast<uint32_t>(address), size);
    return {};
  }

  std::mt19937 random_;
  const unsigned loss_ = below(4) == 0 ? 0 : below(31);  // These three are percentages.
  const unsigned repeats_ = below(20);
  const unsigned delays_ = below(20);
  // Half of the runs cross the PSNs' wrap.
  ibv_qp_attr attr_{.path_mtu = static_cast<ibv_mtu>(IBV_MTU_256 + below(3)),
                    .sq_psn = below(2) ? kPsnMask - below(60) : below(kPsnMask),
                    .max_rd_atomic = static_cast<uint8_t>(1 + below(kMaxRdAtomic)),
                    .timeout = 14,
                    .retry_cnt = static_cast<uint8_t>(below(8)),
                    .rnr_retry = 7};
  Congestion::BusyCount busy_{0};
  Congestion congestion_{busy_};
  Requester requester_{*this, congestion_, attr_};
  Sequencer sequencer_{*this, IBV_QPT_RC, static_cast<uint8_t>(attr_.path_mtu), attr_.sq_psn};
  os::Instant now_{1s};
  std::multimap<os::Instant, std::vector<std::byte>> network_;

  std::array<ibv_sge, 40> sges_{};
  std::vector<ibv_send_wr> requests_;
  size_t posted_ = 0;
  size_t finished_ = 0;
  uint32_t placed_ = 0;
  bool failed_ = false;
  size_t executed_ = 0;
  uint32_t applied_ = 0;
  bool holds_receive_ = false;
};

// For more: HOSTVERBS_SEEDS=10000.
TEST(Engines, ApplyEachRequestOnceAndInOrderOrFail) {
  const char* wanted = getenv("HOSTVERBS_SEEDS");
  const unsigned seeds = wanted ? std::stoi(wanted) : 150;
  unsigned failures = 0;
  for (unsigned seed = 0; seed < seeds; ++seed) {
    Simulation simulation(seed);
    bool succeeded = false;
    ASSERT_NO_THROW(succeeded = simulation.run()) << "seed " << seed;
    EXPECT_TRUE(succeeded || simulation.loss() > 0) << "seed " << seed;
    failures += !succeeded;
  }
  std::cout << failures << " of " << seeds << " QPs ran out of retries\n";
  EXPECT_LT(failures, seeds / 2);
}

}  // namespace
}  // namespace hv::roce
