// The shared memory in which one `hostverbs run` or `cluster` keeps the state of its links.
//
// `hostverbs link` writes the page, and the run's processes read it. A setting is kept only by the
// runs that have the device, and goes with them.
#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>

#include "base/counters.hpp"
#include "os/address.hpp"
#include "os/atomic.hpp"
#include "os/clock.hpp"

namespace hv::fabric {

// What has been done to a link. All zeros is nothing.
struct Impairment {
  [[nodiscard]] bool any() const { return cut || delay != os::Duration() || rate != 0 || drop > 0; }
  bool operator==(const Impairment&) const = default;
  // In the words of `hostverbs link`, as in "cut delay=200us". Empty if there is none.
  [[nodiscard]] std::string text() const;

  bool cut = false;
  os::Duration delay{};  // In each direction.
  uint64_t rate = 0;     // Bits per second in each direction, or 0 for no limit.
  double drop = 0;       // The chance that a packet is lost.
};

constexpr os::Duration kLongestDelay = std::chrono::seconds(60);
constexpr uint64_t kLowestRate = 1000;

// As seen from the device that a setting belongs to.
enum class Direction : uint8_t { kOut, kIn };

// An Impairment in the page. It needs no lock: each field means something alone.
class SharedImpairment {
 public:
  // Bounded, whatever the page holds.
  [[nodiscard]] Impairment load() const;
  void store(const Impairment& impairment);
  // Takes a turn on a link with a rate: `bytes` that are ready at `ready` follow all that has been
  // booked before. Returns when the last byte has been sent.
  os::Instant book(Direction direction, os::Instant ready, uint64_t bytes);
  [[nodiscard]] os::Instant free_at(Direction direction) const {
    return free_at_[static_cast<size_t>(direction)].load(std::memory_order_relaxed);
  }

 private:
  os::Relaxed<uint8_t> cut_;
  os::Relaxed<os::Duration> delay_;
  os::Relaxed<uint64_t> rate_;
  os::Relaxed<double> drop_;
  std::array<std::atomic<os::Instant>, 2> free_at_;  // By Direction. Relaxed: only a time.
};

// One device of the run. `name` and `address` never change.
struct alignas(os::kCacheLinePair) PortRecord {
  [[nodiscard]] std::string_view device_name() const;
  // True for the device that a run has without --device or --address, with all of the host's GIDs.
  [[nodiscard]] bool has_every_address() const { return address.is_unspecified(); }
  [[nodiscard]] bool is_down() const { return flaps % 2 != 0; }

  std::array<char, 64> name;
  os::Address address;
  // How often `hostverbs link` has taken the port down or up, so that a process which was stopped
  // meanwhile can tell.
  os::Relaxed<uint32_t> flaps;
  SharedImpairment impairment;
  // By Counter: what shm::collect_counts() has added. Relaxed: only counts.
  std::array<std::atomic<uint64_t>, kCounters> counters;
};

// The traffic between an address of the run and one other. The addresses never change.
struct PairRecord {
  os::Address address;
  os::Address peer;
  SharedImpairment impairment;
};

// Records are only ever added. A writer holds MappedPage::Lock, and readers need no lock. The page
// is never constructed: it starts as the file's zeros.
class Page {
 public:
  static constexpr uint32_t kMaxPorts = 4096;
  static constexpr uint32_t kMaxPairs = 4096;

  [[nodiscard]] std::span<PortRecord> ports();
  [[nodiscard]] std::span<PairRecord> pairs();
  // These three give null if there is no such record.
  PortRecord* find_port(const os::Address& address);
  // The device that sends from an address: the one with that address, or else the one with all.
  PortRecord* port_for(const os::Address& address);
  PairRecord* find_pair(const os::Address& address, const os::Address& peer);

  // False while no port is down and nothing is impaired. The data path then reads no record.
  // Sequentially consistent: pairs with publish(), so that a requester which has seen the epoch
  // that `hostverbs link` advances next also sees the records.
  [[nodiscard]] bool is_impaired() const { return impaired_.load(std::memory_order_seq_cst) != 0; }
  // The number of changes so far. Pairs with publish() likewise.
  [[nodiscard]] uint32_t version() const { return version_.load(std::memory_order_seq_cst); }

  // The rest are for a writer. These two find or add a record, and give null if the table is full.
  PortRecord* add_port(std::string_view name, const os::Address& address);
  PairRecord* add_pair(const os::Address& address, const os::Address& peer);
  // Ends a change of the records' settings.
  void publish();

 private:
  std::atomic<uint32_t> impaired_;
  std::atomic<uint32_t> version_;
  // Release and acquire: a record's constant fields are written before it is counted.
  std::atomic<uint32_t> port_count_;
  std::atomic<uint32_t> pair_count_;
  std::array<PortRecord, kMaxPorts> ports_;
  std::array<PairRecord, kMaxPairs> pairs_;
};

}  // namespace hv::fabric
