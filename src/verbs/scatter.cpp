#include "verbs/scatter.hpp"

namespace hv::verbs {

[[gnu::noinline]] uint64_t Scatter::await_takeover(uint32_t qpn, shm::Consumption& progress) {
  const os::InLibrary in_library;
  const Revoked qp = Revoked::payloads(qpn);
  // Acquire: what the requester has placed. Pairs with PayloadLog::take_over().
  std::atomic<uint64_t>& shared = progress.guard.word;
  uint64_t word = shared.load(std::memory_order_acquire);
  while (word & shm::Consumption::kTakingOver) {
    // A flag that outlasts the grace period is that of a requester who has died, or is cancelled.
    if (driver_.hazards().await(qp, os::Clock::now() + std::chrono::milliseconds(1)).over)
      shared.compare_exchange_strong(word, word & ~shm::Consumption::kTakingOver);
    word = shared.load(std::memory_order_acquire);
  }
  return word;
}

[[gnu::noinline]] bool Scatter::place(const queue::CqRingEntry& entry, const queue::Cqe& cqe,
                                      const ibv_sge& first, uint32_t pd,
                                      shm::Consumption& progress) {
  if (!has_payload(cqe.flags) || try_place(entry, cqe.flags, cqe.byte_len, first, progress))
    return true;
  const std::byte* bytes = source_of(entry, cqe.flags, cqe.byte_len);
  if (!bytes || cqe.byte_len > first.length) return false;
  const ibv_sge buffer{first.addr, cqe.byte_len, first.lkey};
  const uint32_t qpn = driver_.block() << kQpIndexBits | index_of(cqe.qp_tag);
  const uint64_t number = progress.consumed.load(std::memory_order_relaxed) + 1;
  os::CopyGuard& guard = progress.guard;
  for (;;) {
    const uint64_t word = await_takeover(qpn, progress);
    if (shm::Consumption::placed(word) >= number) return true;
    epoch_ = shared_.load_epoch();
    buffer_ = {};
    // An ordinary payload is placed before its MR is deregistered or its pages change, so it needs
    // no live key. Only a straggler's payload can come later, so only it needs one. Seq_cst: pairs
    // with the count's changes in Revocation::place_payloads().
    const mr::KeyEntry* region = shared_.keys.find(buffer.lkey);
    const bool late = region && region->stragglers.load(std::memory_order_seq_cst) != 0;
    const mr::Use use{false, pd, IBV_ACCESS_LOCAL_WRITE | (late ? mr::KeyEntry::kLive : 0)};
    mr::Extent extent{};
    if (shared_.keys.resolve(buffer.lkey, use, buffer.addr, buffer.length, extent)) return false;
    if (late) {
      int error = 0;
      const auto write = [&] {
        error = driver_.regions.memory.write(extent, bytes, buffer.length);
      };
      if (guard.announce(word, write)) return error == 0;
    } else {
      buffer_ = mr::Translation::of(shared_.keys, buffer.lkey);
      if (guard.copy(word, extent.data(), bytes, buffer.length)) return true;
    }
  }
}

}  // namespace hv::verbs
