// Carries out an atomic on a target's memory, for either link.
#pragma once

#include "device/opcodes.hpp"
#include "device/shared.hpp"
#include "mr/system_copy.hpp"

namespace hv::transport {

struct Atomic {
  ibv_wr_opcode opcode;
  uint64_t compare_add;
  uint64_t swap;  // Also an atomic write's value.

  [[nodiscard]] uint64_t applied_to(uint64_t before) const {
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) return before + compare_add;
    return opcode == IBV_WR_ATOMIC_WRITE || before == compare_add ? swap : before;
  }
};

// Returns an errno: EBUSY if another requester holds the word for now, EINVAL for a damaged lock.
inline int execute_atomic(const device::Shared& own, device::Shared& target, pid_t process,
                          const mr::Extent& extent, const Atomic& atomic, uint64_t& before) {
  // Another requester may reach the same word by a read and a write, so all take this lock.
  auto& locks = target.locks.atomics;
  os::RobustMutex& mutex = locks[extent.address / 8 % locks.size()];
  if (!mutex.same_kind(own.locks.alive)) return EINVAL;
  for (os::Backoff backoff; !mutex.try_lock(); backoff.pause()) {
    if (!backoff.spinning()) return EBUSY;
  }
  const std::lock_guard held(mutex, std::adopt_lock);

  const auto bytes = [](uint64_t& word) { return reinterpret_cast<std::byte*>(&word); };
  if (const int error = mr::system_copy(process, false, extent.address, bytes(before), 8))
    return error;
  uint64_t after = atomic.applied_to(before);
  return after == before ? 0 : mr::system_copy(process, true, extent.address, bytes(after), 8);
}

}  // namespace hv::transport
