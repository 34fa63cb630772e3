// QP 1, through which the connection manager exchanges management datagrams.
#pragma once

#include <array>
#include <cstddef>

#include "os/address.hpp"

namespace hv::device {

using Mad = std::array<std::byte, 256>;

// The other end of such an exchange.
struct Correspondent {
  uint32_t block = 0;  // Its block of QP numbers, if it is a process that the local link reaches.
  os::Address ours;
  os::Address theirs;
};

// Called by the background thread, under the control mutex.
class Management {
 public:
  virtual ~Management() = default;
  virtual void receive(const Correspondent& sender, const Mad& mad) = 0;
  // The process that held the block has gone, and all that it sent has been received.
  virtual void lose(uint32_t block) = 0;
};

}  // namespace hv::device
