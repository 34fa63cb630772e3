// The rules on the memory behind an MR: whether the bytes that a WR names are still the program's.
#pragma once

#include "check/checker.hpp"
#include "check/landings.hpp"

namespace hv::check {

// Watches one open device. It gives each QP a BufferRules, and holds what those share. Thread-safe.
class MemoryRules final : public verbs::Observer {
 public:
  // The WR that uses some bytes. The functions are called only for a new finding.
  struct User {
    Site site;
    std::function<Detail()> detail;
  };

  explicit MemoryRules(Checker& owner) : checker(owner) {}

  std::unique_ptr<verbs::QpObserver> observe(verbs::Qp& qp) override;
  void deregistering(const mr::Region& region) override;
  void posting(const ibv_recv_wr& wr, uint16_t& mark) override;

  // Reports bytes whose pages `owner` has unmapped. True if there are any.
  bool check_pages(ProcessView& owner, const ibv_sge& bytes, const User& user);

  Checker& checker;
  Landings fetches;   // The local buffers of RDMA READs and atomics.
  Landings receives;  // The bytes that messages have filled.
  // How many receives have been polled, by the block of their sender's QP number. Relaxed: these
  // are only counts.
  std::array<std::atomic<uint32_t>, block_of(kQpnMask) + 1> polled_from{};
};

}  // namespace hv::check
