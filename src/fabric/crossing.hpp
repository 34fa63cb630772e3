// What happens to traffic on its way from one address to another, on every link.
#pragma once

#include "base/fault.hpp"
#include "fabric/page.hpp"

namespace hv::fabric {

// The sum of the settings that the traffic meets: those of the sender's port, of the receiver's
// port, and of the two addresses as a pair. A Crossing is a snapshot for one thread, and must not
// outlive the mappings of its pages.
class Crossing {
 public:
  // Without a page, the end's settings are left out: that end applies them itself, or has none.
  struct End {
    Page* page;
    const os::Address& address;
  };

  Crossing() = default;
  // If both ends are the same port, as for two processes on one device, its settings count once.
  Crossing(const End& sender, const End& receiver);

  [[nodiscard]] bool any() const { return blocked || takes_time() || drop > 0; }
  [[nodiscard]] bool takes_time() const { return delay != os::Duration() || rate != 0; }
  // Draws whether the next packet is lost by chance.
  [[nodiscard]] bool loses_packet() const { return drop > 0 && draw() < drop; }

  // Takes a turn at each rate limit, and returns when the last byte has been sent. `back` is for
  // bytes that go from the receiver to the sender.
  [[nodiscard]] os::Instant book(os::Instant ready, uint64_t bytes, bool back = false) const;
  // When the bytes that have been booked so far will have been sent.
  [[nodiscard]] os::Instant free_at() const;

  Fault blocked;  // Why nothing gets across, if nothing does.
  os::Duration delay{};
  uint64_t rate = 0;  // The lowest limit, or 0.
  double drop = 0;

 private:
  struct Limit {
    SharedImpairment* shared;
    Direction forth;
    Direction back;
  };

  static double draw();
  // Adds the settings of one kind that the two ends have. Either may be null.
  void add(SharedImpairment* senders, SharedImpairment* receivers, bool same);
  void add(const Limit& limit);

  std::array<Limit, 4> limits_{};
  size_t limit_count_ = 0;
};

constexpr Fault kCutLink{Reason::kLinkFault, "has cut the link"};
constexpr Fault kLossyLink{Reason::kLinkFault, "makes the link drop packets"};
constexpr Fault kSlowLink{Reason::kLinkFault, "has set a delay that outlasts the QP's retries"};
constexpr Fault kOwnPortDown{Reason::kPortDown, "this device's port"};
constexpr Fault kPeerPortDown{Reason::kPortDown, "the peer's port"};

}  // namespace hv::fabric
