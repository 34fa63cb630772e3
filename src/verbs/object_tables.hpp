// A process's verbs objects by their numbers, and the pools from which those numbers come.
#pragma once

#include <map>

#include "base/number_pool.hpp"
#include "os/mapping.hpp"
#include "os/queue_lock.hpp"
#include "os/spin_lock.hpp"
#include "queue/receive_queue.hpp"
#include "shm/qp_record.hpp"

namespace hv::verbs {

class Channel;
class Cq;
class Mw;
class Qp;
class Srq;

// What a poll needs of a CQE's QP, in one cache line. The lock of `recv_cq` guards it.
struct alignas(64) QpEntry {
  static constexpr uint32_t kNoTag = UINT32_MAX;

  os::Relaxed<Cq*> recv_cq;
  Qp* qp;
  uint32_t tag;  // Receive CQEs with any other tag are stale, and are dropped.
  uint32_t qpn;
  os::QueueLock* receive_lock;
  queue::ReceiveQueue* receives;
  shm::Consumption* consumption;
  shm::QpStatistics* statistics;
};

// The control mutex guards it, apart from the QpEntry array.
class ObjectTables {
 public:
  template <class T>
  using Table = std::map<uint32_t, T*>;

  // Null if the object has been destroyed, as it may be before a wake-up about it arrives.
  template <class T>
  static T* find(const Table<T>& table, uint32_t name) {
    const auto found = table.find(name);
    return found == table.end() ? nullptr : found->second;
  }

  [[nodiscard]] QpEntry& qp_entry(uint32_t qpn) const {
    return reinterpret_cast<QpEntry*>(qp_entries_.data())[index_of(qpn)];
  }

  NumberPool pd_handles{"max_pd", 1, kMaxPd};
  NumberPool ah_handles{"max_ah", 1, kMaxAh};
  NumberPool cq_handles{"max_cq", 1, kMaxCq};
  NumberPool srq_handles{"max_srq", 1, kMaxSrq};
  NumberPool qp_indexes{"max_qp", 0, kMaxQp - 1};
  uint32_t channels_made = 0;
  Table<Channel> channels;
  Table<Cq> cqs;
  Table<Srq> srqs;
  Table<Qp> qps;
  Table<Mw> windows;
  os::SpinLock binding;  // Guards which MR each memory window is bound to.

 private:
  os::Mapping qp_entries_ = os::Mapping::zeroed(sizeof(QpEntry) * kMaxQp);
};

// Keeps an object in its table while it lives. Make and destroy it under the control mutex.
template <class T>
class TableEntry {
 public:
  TableEntry(ObjectTables::Table<T>& table, uint32_t name, T* object)
      : table_(table), entry_(table.emplace(name, object).first) {}
  ~TableEntry() { table_.erase(entry_); }
  TableEntry(const TableEntry&) = delete;
  TableEntry& operator=(const TableEntry&) = delete;

 private:
  ObjectTables::Table<T>& table_;
  typename ObjectTables::Table<T>::iterator entry_;
};

}  // namespace hv::verbs
