// The REQs whose connections have ended. A duplicate REQ may wait for long in the socket of a slow
// process, and must not be taken for a new request.
#pragma once

#include <deque>
#include <set>

#include "os/clock.hpp"

namespace hv::cm {

// A bounded set of recent REQs, each identified by a `Name`. It reads no clock. The control mutex
// guards it.
template <class Name>
class PastRequests {
 public:
  void add(const Name& name, os::Instant now) {
    if (const auto [entry, added] = names_.insert(name); added)
      oldest_first_.push_back({entry, now});
    forget_old(now);
  }

  bool contains(const Name& name, os::Instant now) {
    forget_old(now);
    return names_.contains(name);
  }

 private:
  static constexpr size_t kMost = 4096;
  static constexpr os::Duration kKept = std::chrono::seconds(69);  // As long as a REQ is retried.

  void forget_old(os::Instant now) {
    while (!oldest_first_.empty() &&
           (oldest_first_.size() > kMost || oldest_first_.front().second + kKept < now)) {
      names_.erase(oldest_first_.front().first);
      oldest_first_.pop_front();
    }
  }

  std::set<Name> names_;
  std::deque<std::pair<typename std::set<Name>::iterator, os::Instant>> oldest_first_;
};

}  // namespace hv::cm
