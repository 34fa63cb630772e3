#include "verbs/driver.hpp"

#include "os/process.hpp"
#include "verbs/context.hpp"
#include "verbs/mw.hpp"

namespace hv::verbs {
namespace {

shm::SegmentHeader& lay_out(const os::Segment& segment, const Settings& settings) {
  shm::SegmentHeader& shared = *segment.view().at<shm::SegmentHeader>(0);
  std::construct_at(&shared.alive);
  shared.identity.pid = getpid();
  shared.identity.run = os::run_pid();
  shared.identity.memory = settings.memory;
  shared.identity.layout = shm::kLayoutVersion;
  return shared;
}

}  // namespace

Driver::Driver(const Settings& settings, Profile chosen)
    : profile(std::move(chosen)),
      segment(sizeof(shm::SegmentHeader)),
      shared(lay_out(segment, settings)),
      loop(control, shared.alive),
      devices(settings, profile, loop, control),
      regions(revocation, loop.thread_id(), shared.keys, shared.exports, settings.memory,
              profile.same_keys),
      links(*this, settings) {
  for (const Device& device : devices) {
    std::ranges::copy(device.info.name, shared.device_names[device.info.index].begin());
  }
}

void Driver::attach(Management& manager) {
  management = connection_manager = &manager;
  for (const auto& observer : observers) management = &observer->intercept(*management);
}

}  // namespace hv::verbs
