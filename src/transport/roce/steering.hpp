// Lets one user's processes share a UDP port with SO_REUSEPORT. A BPF program picks the socket from
// a packet's QP number.
//
// The program must name a socket by its index in the reuseport group. The kernel does not tell that
// index, and changes it when another socket closes. So a process that joins, sees another leave, or
// gets another's packet, runs a discovery: it sends a probe to each index, and the process that
// gets the probe answers. Until the discovery ends, stray packets are forwarded.
#pragma once

#include <map>
#include <set>

#include "transport/roce/packet.hpp"

namespace hv::roce {

class UdpSocket;

// The datagram of a discovery. It is no RoCE packet, and has nothing to do with a QP's probes.
struct Probe {
  static constexpr uint16_t kMark = 0xffff;  // No transport has this opcode.

  static std::optional<Probe> in(Bytes bytes);

  uint16_t mark = kMark;
  __be16 index = 0;
  uint16_t asker = 0;  // The block of the process that runs the discovery.
  uint16_t discovery = 0;
};

// The block of the process that a packet is for, or 0 if any process may take it.
uint32_t addressee(const Packet& packet);

// The discoveries and the BPF program of one socket. The control mutex guards it.
class Steering {
 public:
  void attach(int fd) const;
  void note_others() { wanted_ = true; }
  // Forgets a process that has left, and plans to repeat the discovery for some seconds, ever less
  // often. A process that dies closes its Unix sockets first, so a discovery may precede the move
  // of an index.
  void note_departure(uint32_t block, os::Instant now);

  // True from note_others() until a discovery has finished or timed out. Among many processes the
  // next discovery may be far off. This is then false, and forwarding does the job meanwhile.
  [[nodiscard]] bool unsettled() const;
  // True once a discovery has waited in vain for an answer, as it does for a stopped process.
  [[nodiscard]] bool has_stalled() const { return stalled_; }
  // Starts a discovery that is wanted, or ends one that has stalled. Returns when to call again.
  os::Instant attend(UdpSocket& socket, uint32_t own_block, os::Instant now);
  void hear(UdpSocket& socket, uint32_t own_block, uint32_t block, uint16_t discovery,
            uint16_t index);

  // The blocks of the other processes that are known to share the port.
  std::set<uint32_t> sharers;

 private:
  using Indexes = std::map<uint32_t, uint16_t>;  // By block.

  [[nodiscard]] Indexes known_indexes() const;
  [[nodiscard]] os::Duration interval() const;
  void probe_up_to(UdpSocket& socket, uint32_t own_block, unsigned end);

  Indexes indexes_;  // The answers to the latest discovery.
  Indexes earlier_;  // What was known when it began.
  bool wanted_ = false;
  bool counting_ = false;
  bool stalled_ = false;
  uint16_t discovery_ = 0;
  unsigned probes_ = 0;
  unsigned answers_ = 0;
  os::Instant departed_;
  os::Instant repeat_at_ = os::kNever;
  os::Instant started_;
  os::Instant heard_;
};

}  // namespace hv::roce
