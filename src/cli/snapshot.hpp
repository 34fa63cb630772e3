// What the segments of this host's processes show. It needs no help from them, so they may be hung
// or stopped.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/settings.hpp"

namespace hv::cli {

struct Fill {
  uint32_t used;
  uint32_t depth;
};

struct QpSnapshot {
  uint32_t number;
  std::string type;
  std::string state;
  std::optional<uint32_t> peer_qpn;
  std::string peer_address;  // These three are empty while there is none.
  std::string link;
  std::string memory;
  Fill sends;
  uint32_t unsignaled;
  Fill receives;
  uint32_t srq;       // Its handle, or 0.
  uint32_t requests;  // Posted since the last reset. It wraps.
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
  std::vector<std::pair<const char*, uint64_t>> packets;  // Those received, and dropped by cause.
  std::vector<QpSnapshot> qps;
  pid_t run;         // The `hostverbs run` that it came from, or 0.
  std::string host;  // Empty outside a cluster.
};

// In the order of their ids; only those whose descriptors this user may look at.
std::vector<ProcessSnapshot> snapshot_processes(std::optional<pid_t> run = {});

}  // namespace hv::cli
