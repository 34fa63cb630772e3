// Whether a CQ is armed, in one shared word, so that exactly one process raises each event.
//
// A sender that has published a CQE changes the word from armed to firing, adds `bit` to the
// channel's eventfd, and changes the word to fired. A second sender that finds the word firing
// cannot know whether the first has been stopped or killed, so it wakes the CQ's owner. tests/model
// checks this protocol.
#pragma once

#include <cstdint>

namespace hv::queue {

enum class Arm : uint8_t { kNo, kSolicited, kAny, kFiring, kFired };

struct alignas(8) Arming {
  [[nodiscard]] bool armed() const { return state == Arm::kSolicited || state == Arm::kAny; }
  [[nodiscard]] bool wants(bool solicited) const {
    return state == Arm::kAny || (state == Arm::kSolicited && solicited);
  }
  // True if the CQE at this position of the ring had been taken in before the arming.
  [[nodiscard]] bool follows(uint32_t cqe_position) const {
    return static_cast<int32_t>(cqe_position - position) < 0;
  }
  [[nodiscard]] Arming in(Arm next) const { return {position, serial, bit, next}; }
  bool operator==(const Arming&) const = default;

  uint32_t position;  // The low bits of the first CQE's position that may raise the event.
  uint16_t serial;    // Tells apart two armings at one position.
  uint8_t bit;        // 0 if senders must leave the event to the owner's background thread.
  Arm state;
};

}  // namespace hv::queue
