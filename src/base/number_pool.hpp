#pragma once

#include <cstdint>
#include <vector>

#include "base/fault.hpp"

namespace hv {

// Hands out the numbers from `first` to `last`, such as QP numbers and key indexes. A freed number
// is reused only after many others, so that a stale use fails, and does not reach a new object. Its
// owner's lock guards it.
class NumberPool {
 public:
  NumberPool(const char* limit_name, uint32_t first, uint32_t last)
      : limit_name_(limit_name), first_(first), count_(last - first + 1) {}

  uint32_t take() {
    if (resting_ <= kRest && next_.size() < count_) {
      next_.push_back(0);
      return first_ + static_cast<uint32_t>(next_.size() - 1);
    }
    if (resting_ == 0) refuse(ENOMEM, {Reason::kPastLimit, limit_name_, count_ + 1, count_});
    --resting_;
    const uint32_t index = oldest_;
    oldest_ = next_[index];
    return first_ + index;
  }

  void give_back(uint32_t number) noexcept {
    const uint32_t index = number - first_;
    (resting_++ == 0 ? oldest_ : next_[newest_]) = index;
    newest_ = index;
  }

 private:
  static constexpr uint32_t kRest = 1024;

  const char* limit_name_;
  uint32_t first_;
  uint32_t count_;
  std::vector<uint32_t> next_;  // Links the freed numbers, oldest first.
  uint32_t resting_ = 0;
  uint32_t oldest_ = 0;
  uint32_t newest_ = 0;
};

// A number that goes back to its pool when it is destroyed.
class PooledNumber {
 public:
  explicit PooledNumber(NumberPool& pool) : pool_(pool), number_(pool.take()) {}
  ~PooledNumber() { pool_.give_back(number_); }
  PooledNumber(const PooledNumber&) = delete;
  PooledNumber& operator=(const PooledNumber&) = delete;

  operator uint32_t() const { return number_; }

 private:
  NumberPool& pool_;
  uint32_t number_;
};

}  // namespace hv
