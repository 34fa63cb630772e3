// The messages that one process of a host sends another over their Unix socket, beside wake-ups.
#pragma once

#include <memory>
#include <span>

#include "base/outcome.hpp"
#include "os/address.hpp"

namespace hv::transport {

// The header of a message. The body follows it.
struct IpcMessage {
  enum class Kind : uint16_t {
    kMad,
    kPackets,    // From a peer that cannot share memory with us.
    kForwarded,  // A packet that came to the wrong socket of a shared port.
    kBounced,    // The start of a packet of ours, for which no port was open.
    kPlace,      // Where the sender's socket is among those of a shared port.
    kLeft,       // The sender has closed its UDP socket; or, with no source, has ended.
  };

  static constexpr size_t kLongestBody = 1 << 16;

  Kind kind = Kind::kMad;
  uint16_t segment = 0;  // The size of each packet but the last.
  uint16_t source_port = 0;
  uint16_t discovery = 0;
  uint16_t index = 0;
  uint16_t traffic_class = 0;
  os::Address source;
  os::Address destination;
};

class Peer;

// What the wire needs of the local link. Thread-safe.
class IpcSender {
 public:
  virtual ~IpcSender() = default;
  // Never waits, and may lose the message. False if nobody holds the block, or the holder's socket
  // is full.
  virtual bool post(uint32_t block, const IpcMessage& ipc, std::span<const std::byte> body) = 0;
  // The holder of a block, if we have mapped its segment. If that may still happen, `wait` says how
  // to wait.
  virtual std::shared_ptr<Peer> find_ready(uint32_t block, Outcome& wait) = 0;
};

}  // namespace hv::transport
