// What scripts/fuzz tries. Each is false if the input breaks a rule that no sanitizer would notice.
#pragma once

#include <cstddef>
#include <span>

namespace hv::fuzz {

using Input = std::span<const std::byte>;

// A packet that decodes must survive being encoded again.
bool packet(Input input);
// Likewise a MAD, which a connection then receives in each of its states.
bool mad(Input input);
// Packets for real QPs, which may change no byte outside their regions.
bool responder(Input input);

}  // namespace hv::fuzz
