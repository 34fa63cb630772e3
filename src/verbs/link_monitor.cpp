#include "verbs/link_monitor.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include "verbs/driver.hpp"

namespace hv::verbs {

LinkMonitor::LinkMonitor(Driver& driver, const Settings& settings)
    : driver_(driver), page_(fabric::MappedPage::find_or_create()) {
  const std::lock_guard control(driver.control);
  const std::vector<fabric::PortRecord*> records = page_.add_ports(settings);
  open_pipe();
  publish_interfaces();
  driver.shared.links.page.store(page_.identity(), std::memory_order_seq_cst);
  const uint32_t version = page_->version();
  for (Device& device : driver.devices) {
    const fabric::PortRecord* record = records.at(device.info.index);
    ports_.push_back({&device, record, record->flaps});
    device.set_down(DownCause::kLinkCommand, ports_.back().flaps % 2 != 0);
  }
  driver.shared.links.followed.store(version, std::memory_order_release);
  watch_.emplace(driver.loop, pipe_reader_.get(), [this] { follow_page(); });
  driver.devices.on_interface_change = [this] { publish_interfaces(), retry_sends(); };
}

void LinkMonitor::open_pipe() {
  std::array<int, 2> ends{};
  os::checked(pipe2(ends.data(), O_NONBLOCK | O_CLOEXEC), "pipe2");
  pipe_reader_ = os::Fd::uninherited(ends[0]);
  pipe_writer_ = os::Fd::uninherited(ends[1]);
  // Every pipe's size counts against its user's limit (pipe(7)), and one page is the least.
  fcntl(ends[0], F_SETPIPE_SZ, 1);
  struct stat pipe {};
  os::checked(fstat(ends[0], &pipe), "fstat");
  driver_.shared.links.pipe_fd = ends[0];
  driver_.shared.links.pipe_inode = pipe.st_ino;
}

fabric::Crossing LinkMonitor::outbound(const os::Address& ours, const os::Address& theirs) const {
  fabric::Crossing crossing({&*page_, ours}, {nullptr, theirs});
  if (driver_.devices.is_down_at(ours)) crossing.blocked = fabric::kOwnPortDown;
  return crossing;
}

fabric::Crossing LinkMonitor::inbound(const os::Address& theirs, const os::Address& ours) const {
  fabric::Crossing crossing({nullptr, theirs}, {&*page_, ours});
  if (driver_.devices.is_down_at(ours)) crossing.blocked = fabric::kOwnPortDown;
  return crossing;
}

void LinkMonitor::publish_interfaces() {
  assert(os::is_held(driver_.control));
  shm::LinkStatus& status = driver_.shared.links;
  bool any_down = false;
  for (const Device& device : driver_.devices) {
    shm::LinkStatus::DeviceEntry& entry = status.devices.at(device.info.index);
    const bool down = device.is_down_for(DownCause::kInterface);
    entry.digest = device.digest();
    std::ranges::copy(std::bit_cast<std::array<uint64_t, 2>>(device.info.address),
                      entry.address.begin());
    entry.interface_down = down;
    any_down |= down;
  }
  status.any_interface_down = any_down;
  driver_.shared.advance_epoch();
}

// A WR that waits at a cut, here or in a peer, need not wait for its timer once the cut has healed.
void LinkMonitor::retry_sends() {
  if (driver_.has_transport()) driver_.background.defer({WakeUp::Kind::kEverything});
}

void LinkMonitor::follow_page() {
  assert(os::is_held(driver_.control));
  std::array<char, 256> bytes{};
  if (read(pipe_reader_.get(), bytes.data(), bytes.size()) <= 0) return;
  const uint32_t version = page_->version();
  for (FollowedPort& port : ports_) {
    const uint32_t flaps = port.record->flaps;
    const bool flapped = std::exchange(port.flaps, flaps) != flaps;
    const bool down = flaps % 2 != 0;
    // A process that was stopped during a whole flap still gets both events.
    if (flapped) port.device->set_down(DownCause::kLinkCommand, !down);
    port.device->set_down(DownCause::kLinkCommand, down);
    if (driver_.has_transport() && driver_.observers) tell_observers(port, flapped);
  }
  retry_sends();
  driver_.shared.links.followed.store(version, std::memory_order_release);
}

bool LinkMonitor::has_changed(const fabric::SharedImpairment& shared) {
  const fabric::Impairment now = shared.load();
  return std::exchange(told_[&shared], now) != now;
}

void LinkMonitor::tell_observers(const FollowedPort& port, bool flapped) {
  const auto tell = [&](std::optional<os::Address> peer, const fabric::SharedImpairment& shared) {
    driver_.observers.tell(&Observer::link_changed,
                           LinkChange{*port.device, peer, port.flaps % 2 != 0, shared.load()});
  };
  if (has_changed(port.record->impairment) || flapped) tell(std::nullopt, port.record->impairment);
  for (const fabric::PairRecord& pair : page_->pairs()) {
    const bool first = driver_.devices.with_gid(pair.address) == port.device;
    const bool second = driver_.devices.with_gid(pair.peer) == port.device;
    if ((first || second) && has_changed(pair.impairment))
      tell(first ? pair.peer : pair.address, pair.impairment);
  }
}

}  // namespace hv::verbs
