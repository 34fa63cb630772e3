// A QP as other processes see it, in its owner's segment.
#pragma once

#include <optional>
#include <string_view>

#include "base/fault.hpp"
#include "base/limits.hpp"
#include "os/guarded_copy.hpp"
#include "queue/send_queue.hpp"

namespace hv::shm {

// What `hostverbs ps` shows of a QP. Each counter has one writer at a time.
struct QpStatistics {
  enum class Link : uint8_t { kNone, kLocal, kSocket, kWire };
  // The ways to a peer's memory.
  enum Way : uint8_t { kMapped = 1, kRing = 2, kSystemCall = 4 };

  void reset() { std::construct_at(this); }
  void count_sent(ibv_wr_opcode opcode, uint64_t length) {
    if (opcode == IBV_WR_RDMA_READ) fetched_bytes.add(length);
    sent_bytes.add(length);
  }
  void note(Way way) { ways = static_cast<uint8_t>(ways | way); }

  os::Relaxed<uint64_t> sent_bytes;     // Of all WRs that succeeded.
  os::Relaxed<uint64_t> fetched_bytes;  // The part of that which RDMA READs brought here.
  os::Relaxed<uint64_t> received_bytes;
  os::Relaxed<uint64_t> retries;
  os::Relaxed<uint64_t> rnr_retries;
  os::Relaxed<uint64_t> dropped_sends;
  os::Relaxed<uint64_t> dropped_packets;
  os::Relaxed<uint64_t> send_errors;
  os::Relaxed<uint64_t> receive_errors;
  std::array<os::Relaxed<uint64_t>, 2> peer;  // An os::Address.
  os::Relaxed<uint32_t> send_depth;
  os::Relaxed<Link> link;
  os::Relaxed<uint8_t> ways;  // One bit for each Way that the QP's WRs have taken.
};

// A QP's state in the low three bits, and above them a generation, which each reset advances. The
// generation's low bits are the incarnation. Each incarnation has its own copy of the fields that a
// requester writes, so a straggler (shm/hazard.hpp) cannot harm the QP after a reset.
struct StateWord {
  static constexpr uint32_t kIncarnations = 1 << (16 - kQpIndexBits);

  [[nodiscard]] ibv_qp_state state() const { return static_cast<ibv_qp_state>(bits % 8); }
  [[nodiscard]] uint32_t generation() const { return bits / 8; }
  [[nodiscard]] uint32_t incarnation() const { return generation() % kIncarnations; }
  // Names the incarnation in CQEs, receive WQEs and the request ring.
  [[nodiscard]] uint16_t tag(uint32_t qpn) const {
    return static_cast<uint16_t>(incarnation() << kQpIndexBits | index_of(qpn));
  }
  [[nodiscard]] StateWord in(ibv_qp_state next) const { return {generation() * 8 + next}; }
  [[nodiscard]] StateWord next_generation() const { return {bits + 8}; }
  bool operator==(const StateWord&) const = default;

  uint32_t bits;
};

// The responder's state for one incarnation of a QP. Whoever plays the responder writes it.
struct Progress {
  os::Relaxed<uint64_t> produced;  // Receive CQEs. Only RC and UC count them.
  os::Relaxed<uint32_t> expected_psn;
  os::Relaxed<uint8_t> established;  // A request arrived in RTR.
  os::Relaxed<uint8_t> event;        // An ibv_event_type plus one, or 0.
};

// How many receive CQEs of one incarnation the owner has taken in, and so how many payloads it has
// placed.
//
// A requester whose next request overlaps a payload takes over from an owner that is stopped: it
// sets kTakingOver in the guard's word, places the payloads by system call, and leaves their number
// there. tests/model checks this protocol.
struct Consumption {
  // The word is, from the top: a count of payloads, a count of takeovers (7 bits), and this flag.
  // The owner clears the flag if it gives up on a requester, who then records nothing.
  static constexpr uint64_t kTakingOver = 1;
  static uint64_t placed(uint64_t word) { return word >> 8; }
  static uint64_t begun(uint64_t word) {
    return placed(word) << 8 | (word + 2) % 256 | kTakingOver;
  }
  static uint64_t ended(uint64_t word, uint64_t placed) {
    return placed << 8 | (word % 256 & ~kTakingOver);
  }

  os::CopyGuard guard;
  std::atomic<uint64_t> consumed;
};

// Why the responder last refused a request at a QP. A NAK or a CQE has no room for the details, so
// the checker reads them here. They are written before the NAK is sent or the CQE published.
struct LastNak {
  void note(const Fault& fault) {
    reason = fault.reason;
    seen = fault.seen;
    allowed = fault.allowed;
    const std::string_view text = fault.subject;
    for (size_t i = 0; i < subject.size(); ++i) subject[i] = i < text.size() ? text[i] : '\0';
  }

  os::Relaxed<uint64_t> seen;
  os::Relaxed<uint64_t> allowed;
  // Of the range whose key was last refused.
  os::Relaxed<uint32_t> key;
  os::Relaxed<uint32_t> length;
  os::Relaxed<Reason> reason;
  std::array<os::Relaxed<char>, 23> subject;
};

// The bytes that a QP's peer has written and read with one-sided requests. Whoever executes such a
// request counts it, and a QP has one requester at a time.
struct PeerTraffic {
  void reset() { std::construct_at(this); }
  // An atomic counts as a write.
  void count(ibv_wr_opcode opcode, uint32_t length) {
    (opcode == IBV_WR_RDMA_READ ? read_bytes : written_bytes).add(length);
  }

  os::Relaxed<uint64_t> written_bytes;
  os::Relaxed<uint64_t> read_bytes;
  // The part of `written_bytes` that also has a receive CQE, and so counts as received too.
  os::Relaxed<uint64_t> written_with_immediate_bytes;
};

// A QP's state and attributes. No lock guards it across processes: a requester reads it under a
// hazard pointer.
struct QpRecord {
  // Seq_cst: after showing a hazard pointer, a requester either sees the owner's change of state
  // here, or the owner's grace period sees the hazard pointer.
  [[nodiscard]] StateWord load_word() const { return {word.load(std::memory_order_seq_cst)}; }
  [[nodiscard]] ibv_qp_state load_state() const { return load_word().state(); }
  // Seq_cst: publishes the fields that were written before, to load_word(). False, with `seen`
  // brought up to date, if the word has changed.
  bool change_state(StateWord& seen, ibv_qp_state next) {
    return word.compare_exchange_strong(seen.bits, seen.in(next).bits);
  }

  // Seq_cst: a requester sees the CQ's new ring, or the resize waits for its hazard pointer. Pairs
  // with the store in Qp::follow_cq().
  [[nodiscard]] uint32_t load_cq() const { return cq.load(std::memory_order_seq_cst); }
  [[nodiscard]] uint32_t expected_psn() const {
    return progress[load_word().incarnation()].expected_psn;
  }

  static bool can_receive(uint32_t now) { return now >= IBV_QPS_RTR && now <= IBV_QPS_SQE; }

  // Moves a QP that can receive to the error state, unless it has been reset since it was `seen`.
  // The owner raises `event`, if any, when it next attends to the QP.
  void fail(StateWord seen, std::optional<ibv_event_type> event) {
    StateWord now = load_word();
    const auto open = [&] {
      return can_receive(now.state()) && now.generation() == seen.generation();
    };
    if (open() && event) progress[now.incarnation()].event = static_cast<uint8_t>(*event + 1);
    while (open() && !change_state(now, IBV_QPS_ERR)) {
    }
  }

  // The QP's attributes, which the owner writes, and seldom. All zeros is a QP in RESET, or no QP.
  alignas(os::kCacheLinePair) std::atomic<uint32_t> word;  // A StateWord.
  os::Relaxed<uint32_t> type;
  os::Relaxed<uint32_t> pd;
  os::Relaxed<uint32_t> access;
  os::Relaxed<uint32_t> qkey;
  os::Relaxed<uint32_t> dest_qpn;
  os::Relaxed<uint32_t> receives;  // A queue::ReceiveHeader.
  std::atomic<uint32_t> cq;        // A queue::CqHeader.
  os::Relaxed<uint64_t> xrc_domain;
  // Digests of os::Address. The first is 0 unless the QP's device answers at one address alone.
  os::Relaxed<uint64_t> device;
  os::Relaxed<uint64_t> dest_device;  // Where a connected QP sends to.
  os::Relaxed<uint8_t> device_index;  // In SegmentHeader::device_names.
  os::Relaxed<uint8_t> mtu;
  os::Relaxed<uint8_t> min_rnr_timer;
  os::Relaxed<uint8_t> max_dest_rd_atomic;
  LastNak last_nak;  // A requester writes this, but only as the QP fails or drops a packet.

  // The requester writes this cache line pair.
  alignas(os::kCacheLinePair) std::array<Progress, StateWord::kIncarnations> progress;
  // A persistent flush, for the owner to make. It is pending while the two counts differ.
  os::Relaxed<uint32_t> flush_key;
  os::Relaxed<uint64_t> flush_address;
  os::Relaxed<uint64_t> flush_length;
  os::Relaxed<uint8_t> flush_level;
  std::atomic<uint32_t> flushes_asked;
  std::atomic<uint32_t> flushes_made;
  os::Relaxed<int32_t> flush_error;
  PeerTraffic peer_traffic;

  alignas(os::kCacheLinePair) queue::SendCounters sends;
  QpStatistics statistics;

  alignas(os::kCacheLinePair) std::array<Consumption, StateWord::kIncarnations> consumption;
};
static_assert(sizeof(QpRecord) == 4 * os::kCacheLinePair);

}  // namespace hv::shm
