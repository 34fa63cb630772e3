// The memfd that a process shares with the collector. What the process counts or records there
// costs no message, and survives a crash or SIGKILL.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace hv::check {

// How much the device was used. Requests and receives count once they have succeeded.
struct Usage {
  uint64_t processes = 0;  // That opened a device.
  uint64_t requests = 0;
  uint64_t request_bytes = 0;
  uint64_t receives = 0;
  uint64_t receive_bytes = 0;
};
inline constexpr std::array kUsageCounters{&Usage::processes, &Usage::requests,
                                           &Usage::request_bytes, &Usage::receives,
                                           &Usage::receive_bytes};

// The start of the memfd. The process changes it with count_up(), and the collector copies it out
// with pread, so no lock guards it.
struct alignas(64) Tally {
  static constexpr size_t kSlots = 1024;

  std::array<uint64_t, kSlots> repeats{};  // How often each finding occurred, by Finding::slot.
  Usage usage;
  uint64_t exited_well = 0;    // Nonzero once the process has called exit(0).
  uint64_t trace_records = 0;  // How many were begun. With --trace, a TraceRing follows the Tally.
};

// Returns the counter's former value. Relaxed: a counter orders no other data.
inline uint64_t count_up(uint64_t& counter, uint64_t amount = 1) {
  return std::atomic_ref(counter).fetch_add(amount, std::memory_order_relaxed);
}

}  // namespace hv::check
