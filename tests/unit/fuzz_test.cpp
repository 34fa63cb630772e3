// A share of what scripts/fuzz does, which also keeps its targets building.
#include <gtest/gtest.h>

#include <random>

#include "fuzz/targets.hpp"
#include "support/capture.hpp"

namespace hv::fuzz {
namespace {

TEST(Fuzzing, FindsNothingAmongMutatedCaptures) {
  std::mt19937 random(1);
  const std::vector<test::Packet> all = test::all_captured();
  for (int round = 0; round < 3000; ++round) {
    const Input bytes = test::udp_payload(all[random() % all.size()]);
    std::vector<std::byte> input(bytes.begin(), bytes.end());
    for (unsigned n = random() % 4; n > 0; --n)
      input[random() % 40 % input.size()] = std::byte(random());
    EXPECT_TRUE(packet(input));
    EXPECT_TRUE(mad(Input(input).subspan(std::min<size_t>(input.size(), 20))));
    input.resize(std::min<size_t>(input.size(), 200));
    for (std::byte& byte : input) byte = std::byte(random() % 3 == 0 ? random() : 0);
    EXPECT_TRUE(responder(input));
  }
}

}  // namespace
}  // namespace hv::fuzz
