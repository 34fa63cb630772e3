// Property tests that take all their decisions from one list of numbers. RapidCheck then needs only
// one generator, which compiles quickly, and it still shrinks a failure to a few steps.
//
// Every run tries the same cases. For others: RC_PARAMS="seed=7 max_success=10000 max_size=400".
#pragma once

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cstdlib>
#include <string>
#include <vector>

namespace hv::test {

class Choices {
 public:
  explicit Choices(const std::vector<uint16_t>& numbers) : numbers_(numbers) {}

  [[nodiscard]] bool left() const { return used_ < numbers_.size(); }
  // Gives 0 once the list has run out.
  uint32_t below(size_t bound) {
    return left() ? static_cast<uint32_t>(numbers_[used_++] % bound) : 0;
  }
  bool one_in(size_t times) { return below(times) == times - 1; }

 private:
  const std::vector<uint16_t>& numbers_;
  size_t used_ = 0;
};

// These throw, as RapidCheck needs, and cost less to compile than RC_ASSERT.
inline void require(bool holds, int line = __builtin_LINE()) {
  if (!holds) RC_FAIL("line " + std::to_string(line));
}

inline void require_equal(uint64_t seen, uint64_t expected, int line = __builtin_LINE()) {
  if (seen == expected) return;
  RC_FAIL("line " + std::to_string(line) + ": " + std::to_string(seen) + " instead of " +
          std::to_string(expected));
}

inline void check_property(void (*property)(Choices&)) {
  setenv("RC_PARAMS", "seed=1 max_success=1000 max_size=400", 0);
  const auto numbers = rc::gen::container<std::vector<uint16_t>>(
      rc::gen::resize(rc::kNominalSize, rc::gen::arbitrary<uint16_t>()));
  EXPECT_TRUE(rc::check([&] {
    const std::vector<uint16_t> drawn = *numbers;
    Choices choices(drawn);
    property(choices);
  }));
}

}  // namespace hv::test
