// Finds one QP's completions in a long queue, so that destroying each of many QPs does not search
// all of it. It covers the oldest completions, and is filled only by a purge: posting and polling
// keep no account by QP. A purged completion stays in its place as a hole.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

namespace hv::queue {

// A place is an index from the front of the queue, and holes have places too. The CQ's lock guards
// it.
class PurgeIndex {
 public:
  // How many places the index covers.
  [[nodiscard]] uint32_t size() const { return static_cast<uint32_t>(purged_.size()) - passed_; }
  [[nodiscard]] uint32_t holes() const { return holes_; }
  // How many entries of the index stand for completions that have been polled or purged.
  [[nodiscard]] uint32_t waste() const { return passed_ + holes_; }
  [[nodiscard]] bool is_hole(uint32_t place) const {
    return place < size() && purged_[passed_ + place];
  }

  // Covers the next place, whose completion belongs to the QP with this index.
  void add(uint16_t qp) {
    entries_of_[qp].push_back(static_cast<uint32_t>(purged_.size()));
    purged_.push_back(false);
  }

  // Makes holes of a QP's completions, and calls `removed(place)` for each, oldest first.
  template <class Removed>
  void purge(uint16_t qp, Removed removed) {
    const auto node = entries_of_.extract(qp);
    if (!node) return;
    for (const uint32_t entry : node.mapped()) {
      if (entry < passed_) continue;
      purged_[entry] = true;
      ++holes_;
      removed(entry - passed_);
    }
  }

  // Called when the first place leaves the queue.
  void pass() { holes_ -= purged_[passed_++] ? 1 : 0; }

 private:
  std::unordered_map<uint16_t, std::vector<uint32_t>> entries_of_;
  std::vector<bool> purged_;  // By entry.
  uint32_t passed_ = 0;       // The entry of the first place.
  uint32_t holes_ = 0;
};

}  // namespace hv::queue
