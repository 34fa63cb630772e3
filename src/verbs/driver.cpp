#include "verbs/driver.hpp"

#include "verbs/context.hpp"
#include "verbs/mw.hpp"

namespace hv::verbs {
namespace {

shm::SegmentHeader& lay_out(const os::Segment& segment, const Settings& settings) {
  shm::SegmentHeader& shared = *segment.view().at<shm::SegmentHeader>(0);
  std::construct_at(&shared.alive);
  shared.identity.pid = getpid();
  shared.identity.memory = settings.memory;
  shared.identity.layout = shm::kLayoutVersion;
  return shared;
}

}  // namespace

Driver::Driver(const Settings& settings, const Profile& chosen)
    : profile(chosen),
      port(settings, profile),
      segment(sizeof(shm::SegmentHeader)),
      shared(lay_out(segment, settings)),
      loop(control, shared.alive),
      regions(revocation, loop.thread_id(), shared.keys, shared.exports, settings.memory) {}

void Driver::attach(Management& manager) {
  management = &manager;
  for (const auto& observer : observers) management = &observer->intercept(*management);
}

void Driver::announce(ibv_event_type event) {
  for (Context* context : contexts) {
    context->events.push(context->port_events, {{.port_num = kPort}, event});
  }
}

}  // namespace hv::verbs
