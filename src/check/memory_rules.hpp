// The rules on the memory behind an MR: whether the bytes that a WR names are still the program's.
#pragma once

#include "check/checker.hpp"
#include "check/heap_quarantine.hpp"
#include "check/landings.hpp"

namespace hv::check {

// Watches one open device. It gives each QP a BufferRules, and holds what those share. Each member
// is constant or thread-safe.
class MemoryRules final : public verbs::Observer {
 public:
  // The WR that uses some bytes. The functions are called only for a new finding.
  class User {
   public:
    explicit User(Site posted) : site(posted) {}
    // As in "RDMA WRITE of 8 bytes".
    [[nodiscard]] virtual std::string title() const = 0;
    [[nodiscard]] virtual Detail detail() const = 0;
    // Whether the device has written the bytes already.
    [[nodiscard]] virtual bool has_landed() const { return false; }

    const Site site;

   protected:
    ~User() = default;
  };

  // A receive WR. `length` is 0 until a message has filled it.
  class ReceiveUser final : public User {
   public:
    ReceiveUser(Reporter& reporter, Site posted, uint64_t wr_id, uint32_t length = 0)
        : User(posted), reporter_(reporter), wr_id_(wr_id), length_(length) {}
    [[nodiscard]] std::string title() const override;
    [[nodiscard]] Detail detail() const override;
    [[nodiscard]] bool has_landed() const override { return length_ != 0; }

   private:
    Reporter& reporter_;
    uint64_t wr_id_;
    uint32_t length_;
  };

  // Under chaos, freed blocks stay in quarantine even if the program asks for their size again.
  MemoryRules(Checker& owner, bool chaos);
  ~MemoryRules() override;

  std::unique_ptr<verbs::QpObserver> observe(verbs::Qp& qp) override;
  void registered(const mr::Region& region) override;
  void deregistering(const mr::Region& region) override;
  void posting(const ibv_recv_wr& wr, uint16_t& mark) override;
  void accessing(uint32_t qpn, ibv_wr_opcode opcode, const mr::Extent& extent,
                 uint32_t length) override;

  // Each of these reports what it finds wrong with the bytes, and then returns true.
  // At a post: the bytes, in this process or in a peer, are unmapped or freed.
  bool check_posted(ProcessView& owner, const ibv_sge& bytes, const User& user);
  // The bytes' pages are unmapped.
  bool check_pages(ProcessView& owner, const ibv_sge& bytes, const User& user);
  // The bytes have been freed since their post. That draws no finding if `may_know` says that the
  // program could have learnt by then that the device was done with them.
  bool check_retired(const ibv_sge& bytes, const User& user, const std::function<bool()>& may_know);
  // AddressSanitizer or valgrind says that the program does not own the bytes.
  bool check_addressable(const ibv_sge& bytes, const User& user);

  Checker& checker;
  Landings fetches;   // The local buffers of RDMA READs and atomics.
  Landings receives;  // The bytes that messages have filled.
  // How many receives have been polled, by the block of their sender's QP number. Relaxed: these
  // are only counts.
  std::array<std::atomic<uint32_t>, block_of(kQpnMask) + 1> polled_from{};

 private:
  class PeerUser;

  void report_freed(ProcessView& owner, const ProcessView::Bytes& bytes,
                    const FreeLog::Block& block, const User& user, bool after_post);
  bool check_addressable(const ProcessView::Bytes& bytes, const User& user);

  HeapQuarantine& quarantine_;
  const char* const tool_;  // As memory_tool() gives it.
};

}  // namespace hv::check
