#include "transport/roce/steering.hpp"

#include <linux/filter.h>
#include <sys/socket.h>

#include <cstring>

#include "transport/roce/udp_socket.hpp"
#include "verbs/management.hpp"

namespace hv::roce {
namespace {

// A discovery ends after this long without an answer. A stopped process is added to the BPF program
// when it answers later.
constexpr os::Duration kSilence = std::chrono::milliseconds(20);
constexpr os::Duration kTimePerPair = std::chrono::microseconds(250);
// After a departure, the first repeat of the discovery, and the time after which none is planned.
constexpr os::Duration kFirstRepeat = std::chrono::milliseconds(50);
constexpr os::Duration kRepeatsEnd = std::chrono::seconds(2);
// How far beyond the highest known index to probe. The kernel gives a probe for an unused index to
// any socket, so each process counts with the lowest index that it answers.
constexpr unsigned kProbesAhead = 4;
// Where the search for our own index ends, since our socket may be full and drop the probe.
constexpr unsigned kFarthestSearch = 256;
constexpr uint32_t kMadOffset = kBthSize + 8;  // After the DETH.

}  // namespace

std::optional<Probe> Probe::in(Bytes bytes) {
  Probe probe;
  if (bytes.size() != sizeof probe) return std::nullopt;
  std::memcpy(static_cast<void*>(&probe), bytes.data(), sizeof probe);
  return probe.mark == kMark ? std::optional(probe) : std::nullopt;
}

uint32_t addressee(const Packet& packet) {
  return packet.qpn == verbs::kManagementQpn ? verbs::receiver_of(packet.payload)
                                             : block_of(packet.qpn);
}

// A process that does not answer keeps its earlier index, unless another has answered there. It may
// be stopped, or its full socket may have dropped the probe.
Steering::Indexes Steering::known_indexes() const {
  std::set<uint16_t> answered;
  for (const auto& [block, index] : indexes_) answered.insert(index);
  Indexes known = indexes_;
  for (const auto& [block, index] : earlier_) {
    if (!answered.contains(index)) known.try_emplace(block, index);
  }
  return known;
}

void Steering::attach(int fd) const {
  using verbs::MadLayout;
  constexpr uint16_t kLoad = BPF_LD | BPF_W | BPF_ABS;
  constexpr uint16_t kLoadHalf = BPF_LD | BPF_H | BPF_ABS;
  constexpr uint16_t kIfEqual = BPF_JMP | BPF_JEQ | BPF_K;
  constexpr uint16_t kShift = BPF_ALU | BPF_RSH | BPF_K;
  const Indexes indexes = known_indexes();
  // The number of sockets comes from the highest index, since a stopped process has an index but
  // does not answer.
  uint32_t sockets = indexes.empty() ? kProbesAhead : 0;
  for (const auto& [block, index] : indexes) sockets = std::max<uint32_t>(sockets, index + 1);
  const sock_filter load_random{kLoad, 0, 0, static_cast<uint32_t>(SKF_AD_OFF + SKF_AD_RANDOM)};
  const sock_filter to_index{BPF_ALU | BPF_MOD | BPF_K, 0, 0, sockets};
  // The same choice as addressee(). Jumps count the instructions that they skip.
  std::vector<sock_filter> program{
      {kLoadHalf, 0, 0, 0},
      {kIfEqual, 0, 2, Probe::kMark},
      {kLoadHalf, 0, 0, offsetof(Probe, index)},
      {BPF_RET | BPF_A},
      {kLoad, 0, 0, 4},
      {BPF_ALU | BPF_AND | BPF_K, 0, 0, kQpnMask},
      {kIfEqual, 2, 0, verbs::kManagementQpn},
      {kShift, 0, 0, kQpIndexBits},
      {BPF_JMP | BPF_JA, 0, 0, 12},
      {BPF_LDX | BPF_IMM, 0, 0, 1},  // X, which starts as 0, says that this is a MAD.
      {kLoadHalf, 0, 0, kMadOffset + MadLayout::kAttribute},
      {kIfEqual, 1, 0, MadLayout::kReq},
      {kIfEqual, 0, 3, MadLayout::kSidrReq},
      // Any process can pass a CM request on. The choice is random, so that a retransmit gets past
      // a stopped process.
      load_random,
      to_index,
      {BPF_RET | BPF_A},
      {kIfEqual, 0, 2, MadLayout::kSidrRep},
      {kLoad, 0, 0, kMadOffset + MadLayout::kFirstId},
      {BPF_JMP | BPF_JA, 0, 0, 1},
      {kLoad, 0, 0, kMadOffset + MadLayout::kSecondId},
      {kShift, 0, 0, MadLayout::kSerialBits},
  };
  for (const auto& [block, index] : indexes) {
    program.push_back({kIfEqual, 0, 1, block});
    program.push_back({BPF_RET | BPF_K, 0, 0, index});
  }
  // A MAD for an unknown block goes at random too. For other packets, whose order matters, the
  // kernel picks by flow.
  program.insert(program.end(), {{BPF_MISC | BPF_TXA},
                                 {kIfEqual, 0, 1, 0},
                                 {BPF_RET | BPF_K, 0, 0, UINT32_MAX},
                                 load_random,
                                 to_index,
                                 {BPF_RET | BPF_A}});
  sock_fprog whole;
  std::memset(&whole, 0, sizeof whole);  // Valgrind checks the padding too.
  whole.len = static_cast<uint16_t>(program.size());
  whole.filter = program.data();
  // If a sandbox refuses the program, forwarding does the whole job.
  setsockopt(fd, SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &whole, sizeof whole);
}

void Steering::probe_up_to(UdpSocket& socket, uint32_t own_block, unsigned end) {
  for (; probes_ < end; ++probes_) {
    const Probe probe{.index = htobe16(static_cast<uint16_t>(probes_)),
                      .asker = static_cast<uint16_t>(own_block),
                      .discovery = discovery_};
    socket.send(socket.address(), 0, std::as_bytes(std::span(&probe, 1)), sizeof probe);
  }
}

// The least time between two discoveries. Every process may be running one, so the work grows with
// the square of their number. Their partial BPF programs misdirect packets, and each stray packet
// would otherwise start the next discovery.
os::Duration Steering::interval() const {
  const auto others = static_cast<int64_t>(sharers.size());
  return std::max(kSilence, others * others * kTimePerPair);
}

bool Steering::unsettled() const { return counting_ || (wanted_ && interval() == kSilence); }

void Steering::note_departure(uint32_t block, os::Instant now) {
  indexes_.erase(block);
  earlier_.erase(block);
  departed_ = now;
  repeat_at_ = now + kFirstRepeat;
}

os::Instant Steering::attend(UdpSocket& socket, uint32_t own_block, os::Instant now) {
  if (now >= repeat_at_) {
    wanted_ = true;
    repeat_at_ = now - departed_ < kRepeatsEnd ? now + (now - departed_) : os::kNever;
  }
  if (counting_ && now < heard_ + kSilence) return heard_ + kSilence;
  if (counting_) stalled_ = true;
  if (counting_ && !indexes_.contains(own_block) && probes_ < kFarthestSearch) {
    // Our socket may lie behind those of stopped processes that we have never heard of.
    heard_ = now;
    probe_up_to(socket, own_block, 2 * probes_);
    return heard_ + kSilence;
  }
  if (std::exchange(counting_, false)) attach(socket.fd());
  if (!wanted_) return repeat_at_;
  if (const os::Instant next = started_ + interval(); now < next) return next;
  wanted_ = false;
  counting_ = true;
  started_ = heard_ = now;
  ++discovery_;
  earlier_ = known_indexes();
  indexes_.clear();
  probes_ = answers_ = 0;
  // Each known process gets its probe at once, so that stopped ones hide none behind them.
  probe_up_to(socket, own_block, static_cast<unsigned>(sharers.size()) + kProbesAhead);
  return heard_ + kSilence;
}

void Steering::hear(UdpSocket& socket, uint32_t own_block, uint32_t block, uint16_t discovery,
                    uint16_t index) {
  if (block != own_block) sharers.insert(block);
  if (discovery != discovery_ || index >= probes_) return;
  heard_ = os::Clock::now();
  const auto [known, added] = indexes_.try_emplace(block, index);
  known->second = std::min(known->second, index);
  if (added) probe_up_to(socket, own_block, index + 1 + kProbesAhead);
  if (++answers_ == probes_) counting_ = false;
  if (!counting_) attach(socket.fd());
}

}  // namespace hv::roce
