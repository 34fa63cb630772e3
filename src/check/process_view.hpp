// A process of this host, this one or a peer, as the checker sees it through its segment.
#pragma once

#include "check/finding.hpp"
#include "check/free_log.hpp"
#include "check/stacks.hpp"
#include "os/maps.hpp"
#include "shm/segment_header.hpp"
#include "verbs/peers.hpp"

namespace hv::check {

// Where a checked process made its objects, for its own findings and its peers'. It is in the
// segment. Each field has one writer at a time, and readers take no lock.
struct Journal {
  // The offset in `texts` of a call stack, which ends with a zero. Stores are releases that publish
  // the text, and pair with the acquire in ProcessView::stack().
  using Stack = std::atomic<uint32_t>;

  struct QpEntry {
    Stack created;
    Stack connected;
    Stack ready;                         // Where it was taken to RTS.
    std::atomic<uint8_t> max_rd_atomic;  // 0 before RTS.
    Stack reset;
    os::Relaxed<uint32_t> discarded_receives;  // By that reset.
    // The latest one-sided WR whose target checks its own memory, with the target's addresses.
    Stack posted;
    os::Relaxed<uintptr_t> target_begin;
    os::Relaxed<uintptr_t> target_end;
  };
  struct RegionEntry {
    Stack registered;
    os::Relaxed<Site> site;       // The same stack, as the owner names it.
    os::Relaxed<uint64_t> inode;  // If the region is within one mapping of a file.
  };
  struct Tombstone {
    os::Relaxed<uint32_t> lkey;
    os::Relaxed<uint32_t> rkey;
    os::Relaxed<uint64_t> iova;
    os::Relaxed<uint64_t> length;
    Stack registered;
    Stack deregistered;
  };

  std::array<QpEntry, kMaxQp> qps;
  std::array<RegionEntry, mr::kMaxRegions> regions;
  std::array<Tombstone, 4096> tombstones;  // The regions that were deregistered last.
  std::array<char, 8 << 20> texts;
  FreeLog frees;
};

// Reads one process's QPs, MRs, journal and mappings. Thread-safe: `looking_` guards `maps_` and
// `paid_until_`, and the rest is read from the segment with no lock.
class ProcessView {
 public:
  explicit ProcessView(verbs::MappedProcess process);

  [[nodiscard]] bool alive() const { return shared.alive.held(); }
  [[nodiscard]] shm::QpRecord& qp(uint32_t qpn) const { return shared.qps[index_of(qpn)]; }
  // Null if the process is not checked.
  [[nodiscard]] Journal* journal() const;
  [[nodiscard]] std::string stack(const Journal::Stack& stack) const;
  // The index of an MR in the key table and the journal. For a window, the index of its MR.
  [[nodiscard]] uint32_t region_index(const mr::KeyEntry& entry) const {
    const mr::KeyEntry* bound = entry.window ? shared.keys.find(entry.region) : nullptr;
    return static_cast<uint32_t>((bound ? bound : &entry) - shared.keys.entries.data());
  }

  // The live MR or window that has this lkey or rkey, or null.
  [[nodiscard]] const mr::KeyEntry* region(uint32_t key) const;
  [[nodiscard]] const Journal::Tombstone* tombstone(uint32_t key) const;

  // Registered bytes, by their addresses in this process.
  struct Bytes {
    // False if memory events show that the program has neither freed nor unmapped any of them.
    [[nodiscard]] bool may_be_gone() const {
      return region->cautions_for(addresses) &
             (mr::KeyEntry::kMayVanish | mr::KeyEntry::kIrregular);
    }

    const mr::KeyEntry* region;  // The MR, also for bytes that were named through a window.
    os::Range addresses;
  };
  // The part of `bytes` that is inside the MR or window of its key, unless that part is empty.
  [[nodiscard]] std::optional<Bytes> locate(const ibv_sge& bytes) const;
  // As FreeLog::find().
  [[nodiscard]] std::optional<FreeLog::Block> find_freed(os::Range addresses, uint64_t fates) const;

  // A page that an MR no longer has.
  struct Loss {
    uintptr_t address;
    const char* how;  // "unmapped" or "replaced".
  };
  // The first of `bytes`, which an SGE names by key and iova, whose page the MR has lost. This
  // reads the process's mappings only if memory events say that a page may be gone.
  std::optional<Loss> find_loss(const ibv_sge& bytes);
  // The same by addresses in the process. This always reads the mappings.
  std::optional<Loss> find_loss(const mr::KeyEntry& entry, os::Range addresses);
  bool has_lost(std::span<const ibv_sge> sges);

  // Adds the details of the live or deregistered MR that has this key, if there is one.
  void describe_region(std::vector<Detail>& details, uint32_t key) const;
  [[nodiscard]] Detail describe_qp(std::string label, uint32_t qpn) const;

  shm::SegmentHeader& shared;
  const pid_t pid;

 private:
  std::optional<Loss> look(const mr::KeyEntry& entry, os::Range addresses);

  verbs::MappedProcess process_;
  std::mutex looking_;
  std::optional<os::Maps> maps_;
  os::Instant paid_until_;
};

}  // namespace hv::check
