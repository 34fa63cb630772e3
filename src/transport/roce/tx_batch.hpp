// Collects packets, so that many leave with one system call.
#pragma once

#include <deque>

#include "os/spin_lock.hpp"
#include "transport/roce/shaper.hpp"

namespace hv::roce {

// Packets of one size for one route. The RX lock guards the Receiver's batch, and a TxPool::Lease
// each of the others.
class TxBatch {
 public:
  explicit TxBatch(Shaper& shaper);

  // Starts a packet, and returns where its payload goes. A packet that is not committed is
  // discarded.
  std::byte* begin(const Route& route, const Packet& header, size_t payload);
  void commit();
  void add(const Route& route, const Packet& header) { begin(route, header, 0), commit(); }
  // Sends an ACK with the next packets if it fits their batch, and otherwise just before them.
  void piggyback(const Route& route, const Packet& ack) { ack_.emplace(route, ack); }
  void flush();
  // True if a socket has refused packets since the last flush().
  [[nodiscard]] bool has_lost() const { return lost_; }

 private:
  [[nodiscard]] bool has_room(const Route& route, size_t size) const;
  void send();

  Shaper& shaper_;
  os::Mapping buffer_;
  std::byte* const start_;
  Route route_;
  std::optional<std::pair<Route, Packet>> ack_;
  size_t size_ = 0;
  size_t segment_ = 0;
  size_t pending_ = 0;
  uint16_t count_ = 0;
  bool lost_ = false;
};

// The TX batches of the posting threads. Thread-safe: each batch has a lock.
class TxPool {
  struct PoolEntry {
    explicit PoolEntry(Shaper& shaper) : batch(shaper) {}

    TxBatch batch;
    os::SpinLock lock;  // Comes after a QP's send lock.
  };

 public:
  // Locks a free batch, and flushes it on destruction.
  class Lease {
   public:
    explicit Lease(TxPool& pool);
    ~Lease();
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    TxBatch& operator*() const { return slot_->batch; }
    TxBatch* operator->() const { return &slot_->batch; }

   private:
    PoolEntry* slot_ = nullptr;
  };

  explicit TxPool(Shaper& shaper);

 private:
  std::deque<PoolEntry> slots_;
};

}  // namespace hv::roce
