// Reads the QPs of this host's processes from their segments, through /proc. The processes take no
// part in that, so they may be hung or stopped.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/settings.hpp"

namespace hv::cli {

// How many of a queue's slots are in use.
struct Fill {
  uint32_t used;
  uint32_t depth;
};

struct QpSnapshot {
  uint32_t number;
  std::string type;
  std::string state;
  std::optional<uint32_t> peer_qpn;
  std::string peer_address;  // This, `link` and `memory` are empty until the QP has one.
  std::string link;
  std::string memory;
  Fill sends;
  uint32_t unsignaled;
  Fill receives;
  uint32_t srq;       // The SRQ's handle, or 0.
  uint32_t requests;  // Send WRs posted since the last reset, modulo 2^32.
  uint64_t sent_bytes;
  uint64_t received_bytes;
  uint64_t peer_written_bytes;
  uint64_t peer_read_bytes;
  uint64_t retries;
  uint64_t rnr_retries;
  uint64_t drops;
  uint64_t errors;
  std::string device;
};

struct ProcessSnapshot {
  pid_t pid;
  std::string name;
  bool stopped;
  MemoryMode memory;
  std::vector<std::pair<const char*, uint64_t>> packets;  // Received; and dropped, by cause.
  std::vector<QpSnapshot> qps;
  pid_t run;         // The `hostverbs run` that it came from, or 0.
  std::string host;  // Empty outside a cluster.
};

// The processes whose descriptors this user may open, in the order of their ids. `run` keeps only
// those of the run with that process id.
std::vector<ProcessSnapshot> snapshot_processes(std::optional<pid_t> run = {});

}  // namespace hv::cli
