#include "os/guarded_copy.hpp"

#include <algorithm>
#include <bit>

#include "os/process.hpp"

namespace hv::os {

std::optional<uint64_t> CopyReceipt::read(pid_t stopped) const {
  // Acquire: the copy's bytes, and the bounds. Pairs with sign(), and with CopyGuard::store().
  const uint64_t seen = state.load(std::memory_order_acquire);
  if (!(seen & kInDoubt)) return seen / 2;
  const uint64_t after_store = end;
  // A thread that is elsewhere runs a signal's handler, or has gone on.
  const std::optional<uint64_t> counter = stopped_within(stopped, begin, after_store);
  if (!counter || state.load(std::memory_order_acquire) != seen) return std::nullopt;
  return *counter == after_store ? seen / 2 : 0;
}

template <class Store, class Landed>
bool CopyGuard::keep_trying(uint64_t expected, std::byte* to, const std::byte* from, size_t length,
                            Store store, Landed landed) {
  for (int fruitless = 0; fruitless < kMostAborts;) {
    const size_t before = length;
    if (try_copy(expected, to, from, length, store)) [[likely]]
      return true;
    fruitless = length == before ? fruitless + 1 : 0;
  }
  return announce(expected, [&] {
    const size_t body = length - std::min<size_t>(std::bit_floor(length), 8);
    std::memcpy(to, from, body);
    // Release: the body lands before the tail, for a program that polls the tail.
    std::atomic_thread_fence(std::memory_order_release);
    if (length - body == 8) {
      std::memcpy(to + body, from + body, 8);  // As one store.
    } else {
      std::copy_n(from + body, length - body, to + body);
    }
    landed();
  });
}

bool CopyGuard::copy(uint64_t expected, std::byte* to, const std::byte* from, size_t length) {
  return keep_trying(
      expected, to, from, length,
      [&](std::byte* at, auto tail) { return store(expected, at, tail); }, [] {});
}

bool CopyGuard::copy(uint64_t expected, std::byte* to, const std::byte* from, size_t length,
                     CopyReceipt& receipt, uint64_t number) {
  return keep_trying(
      expected, to, from, length,
      [&](std::byte* at, auto tail) { return store(expected, at, tail, receipt, number); },
      [&] { receipt.sign(number); });
}

}  // namespace hv::os
