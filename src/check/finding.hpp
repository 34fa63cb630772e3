// A finding, as it travels from a program to the collector that shows it.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <string>
#include <vector>

namespace hv::check {

// The program that shows findings. It lies beside the libraries.
constexpr const char* kCollectorName = "hostverbs-check";
// Names the abstract socket on which `hostverbs run` collects findings.
constexpr const char* kCollectorVariable = "HOSTVERBS_COLLECTOR";
// What errors make of exit status 0.
constexpr int kErrorStatus = 66;

// How often each of a process's findings has occurred. It is in a memfd that comes with every
// finding, so repeats cost no message, and their number survives the process.
using Tally = std::array<std::atomic<uint64_t>, 1024>;

// No resolved path holds this, though it may hold any single character.
constexpr std::string_view kFrameEnd = "//";

struct Detail {
  std::string label;
  std::string text;
  std::string action;  // What happened at `stack`, such as "posted".
  std::string stack;   // For each frame: its offset in hexadecimal, a space, its file, kFrameEnd.
};

struct Finding {
  static constexpr size_t kLongest = 1 << 17;

  [[nodiscard]] std::string encode() const;
  static std::optional<Finding> decode(std::string_view bytes);

  std::string message;
  std::vector<Detail> details;  // The first has the finding's own stack.
  std::string rule;
  std::string level;
  std::string reason;    // Empty unless the device refused or failed something.
  std::string identity;  // The same for repeats, also in other processes.
  std::string pid;
  std::string process;
  std::string host;  // Empty outside a cluster.
  std::string slot;  // In the Tally.
};

}  // namespace hv::check
