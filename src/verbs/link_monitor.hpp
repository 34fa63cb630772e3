// A process's part in `hostverbs link`.
#pragma once

#include <map>

#include "fabric/crossing.hpp"
#include "fabric/mapped_page.hpp"
#include "os/event_loop.hpp"

namespace hv::verbs {

class Device;
class Driver;

// Holds the run's fabric::Page, and turns changes in it into port events. The data path needs
// nothing else of the monitor, since it reads the page itself. The control mutex guards it, but any
// thread may call the const methods.
class LinkMonitor {
 public:
  LinkMonitor(Driver& driver, const Settings& settings);

  [[nodiscard]] const fabric::MappedPage& page() const { return page_; }
  // What this process's own settings do to the traffic that it sends, and that it receives.
  [[nodiscard]] fabric::Crossing outbound(const os::Address& ours, const os::Address& theirs) const;
  [[nodiscard]] fabric::Crossing inbound(const os::Address& theirs, const os::Address& ours) const;

 private:
  // A device's record, and its `flaps` at the last look.
  struct FollowedPort {
    Device* device;
    const fabric::PortRecord* record;
    uint32_t flaps;
  };

  void open_pipe();
  void publish_interfaces();
  void retry_sends();
  void follow_page();
  void tell_observers(const FollowedPort& port, bool flapped);
  bool has_changed(const fabric::SharedImpairment& shared);

  Driver& driver_;
  const fabric::MappedPage page_;
  std::vector<FollowedPort> ports_;
  std::map<const fabric::SharedImpairment*, fabric::Impairment> told_;  // To the observers.
  os::Fd pipe_reader_;
  os::Fd pipe_writer_;  // Without a writer, the pipe would stay readable for ever.
  std::optional<os::EventLoop::Watch> watch_;
};

}  // namespace hv::verbs
