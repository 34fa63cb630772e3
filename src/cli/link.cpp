#include "link.hpp"

#include <deque>

#include "check/names.hpp"
#include "failure.hpp"
#include "json.hpp"
#include "link_words.hpp"
#include "runs.hpp"
#include "table.hpp"

namespace hv::cli {
namespace {

// A device of a run. The Run outlives it.
struct RunPort {
  const Run* run;
  fabric::PortRecord* record;
};

os::Address address_in(const std::string& text) {
  const std::optional<os::Address> address = os::Address::parse(normalized(text));
  if (!address || address->is_unspecified() || address->is_multicast())
    throw BadSetting(os::format("{:?} is not the IP address of a device", text));
  return *address;
}

// No address here means the default device of another network namespace, or one on its loopback.
bool can_be_named(const RunPort& port) {
  return port.run->is_near ||
         !(port.record->has_every_address() || port.record->address.is_loopback());
}

// The default device has the addresses that the host's interfaces have, not all of 127.0.0.0/8.
bool has_address(const RunPort& port, const os::Address& address) {
  if (!port.record->has_every_address()) return port.record->address == address;
  return std::ranges::count(os::assigned_addresses(), address, &os::InterfaceAddress::address) > 0;
}

std::vector<RunPort> ports_of(const std::vector<Run>& runs) {
  std::vector<RunPort> ports;
  for (const Run& run : runs) {
    for (fabric::PortRecord& record : run.page->ports()) ports.push_back({&run, &record});
  }
  std::erase_if(ports, [](const RunPort& port) { return !can_be_named(port); });
  return ports;
}

// The devices that an address means here: those of the near runs, or else that of one other run,
// such as a cluster seen from outside.
std::vector<RunPort> ports_at(const std::vector<Run>& runs, const os::Address& address) {
  std::vector<RunPort> ports = ports_of(runs);
  std::erase_if(ports, [&](const RunPort& port) { return !has_address(port, address); });
  const auto is_far = [](const RunPort& port) { return !port.run->is_near; };
  if (!std::ranges::all_of(ports, is_far)) {
    std::erase_if(ports, is_far);
  } else if (ports.size() > 1) {
    throw BadSetting(
        os::format("{} runs in other network namespaces have {}; type the command inside the one "
                   "that is meant",
                   ports.size(), address.text()));
  }
  return ports;
}

[[noreturn]] void refuse_unknown(const os::Address& address) {
  throw BadSetting(os::format(
      "no device of this user's runs has the address {}; 'hostverbs link' lists the devices",
      address.text()));
}

// A peer may be a real host, of which we know nothing. But all devices on this host are known, and
// so are all in a cluster, which is a run with devices that are not this host's.
void check_peer(const std::vector<Run>& runs, const Run& run, const os::Address& peer) {
  const std::vector<os::InterfaceAddress> host = os::assigned_addresses();
  const bool is_cluster = std::ranges::any_of(run.page->ports(), [&](const auto& port) {
    return !port.has_every_address() && !os::find_address(host, port.address);
  });
  const bool is_known = std::ranges::any_of(
      ports_of(runs), [&](const RunPort& port) { return has_address(port, peer); });
  if (!is_known && (is_cluster || os::find_address(host, peer))) refuse_unknown(peer);
}

// One change of the links, in every run concerned.
class LinkEdit {
 public:
  LinkEdit(const std::vector<Run>& runs, const LinkWords& words) : runs_(runs), words_(words) {
    for (const Run& run : runs) locks_.emplace_back(run.page);
  }

  void apply_to_port(const os::Address& address) {
    const std::vector<RunPort> ports = ports_at(runs_, address);
    std::vector<fabric::SharedImpairment*> settings;
    for (const auto& [run, record] : ports) {
      changed_.insert(run);
      settings.push_back(&record->impairment);
      const bool down = words_.clear ? false : words_.down.value_or(record->is_down());
      if (down != record->is_down()) record->flaps.add();
    }
    apply_to(settings);
    if (words_.clear) clear_pairs_of(ports);
  }

  // A pair's settings are kept by the runs that have its first address, and by no others, so that
  // only one end applies them. The first is the one that was typed first when the pair was set.
  void apply_to_pair(os::Address address, os::Address peer) {
    if (is_set(peer, address)) std::swap(address, peer);
    std::vector<fabric::SharedImpairment*> settings;
    for (const RunPort& port : ports_at(runs_, address)) {
      fabric::PairRecord* pair = port.run->page->add_pair(address, peer);
      if (!pair) {
        throw BadSetting(
            os::format("a run can have settings for at most {} pairs", fabric::Page::kMaxPairs));
      }
      changed_.insert(port.run);
      settings.push_back(&pair->impairment);
    }
    apply_to(settings);
  }

  void finish() {
    for (const Run* run : changed_) run->page->publish();
    locks_.clear();
    announce_changes(changed_);
  }

 private:
  [[nodiscard]] bool is_set(const os::Address& address, const os::Address& peer) const {
    return std::ranges::any_of(ports_at(runs_, address), [&](const RunPort& port) {
      const fabric::PairRecord* pair = port.run->page->find_pair(address, peer);
      return pair && pair->impairment.load().any();
    });
  }

  // A run that was started after an earlier change lacks that change, and gets it now.
  void apply_to(const std::vector<fabric::SharedImpairment*>& settings) const {
    fabric::Impairment before;
    for (const fabric::SharedImpairment* one : settings) {
      if (!before.any()) before = one->load();
    }
    for (fabric::SharedImpairment* one : settings) one->store(words_.applied_to(before));
  }

  void clear_pairs_of(const std::vector<RunPort>& ports) {
    for (const Run& run : runs_) {
      if (!run.is_near && !changed_.contains(&run)) continue;
      for (fabric::PairRecord& pair : run.page->pairs()) {
        const auto is_an_end = [&](const RunPort& port) {
          return has_address(port, pair.address) || has_address(port, pair.peer);
        };
        if (!pair.impairment.load().any() || std::ranges::none_of(ports, is_an_end)) continue;
        pair.impairment.store({});
        changed_.insert(&run);
      }
    }
  }

  const std::vector<Run>& runs_;
  const LinkWords& words_;
  std::deque<fabric::MappedPage::Lock> locks_;  // Every command takes them in the same order.
  std::set<const Run*> changed_;
};

// A line of the list: a device, or the traffic between a device and one address.
struct LinkLine {
  std::string device;
  os::Address address;
  std::optional<os::Address> peer;
  std::string state;
  fabric::Impairment impairment;

  bool operator==(const LinkLine&) const = default;
};

// Runs that agree on a device share its line.
std::vector<LinkLine> lines_of(const std::vector<RunPort>& ports) {
  std::vector<LinkLine> lines;
  const auto add = [&](const LinkLine& line) {
    if (std::ranges::count(lines, line) == 0) lines.push_back(line);
  };
  for (const auto& [run, record] : ports) {
    LinkLine line{std::string(record->device_name()), record->address};
    if (record->has_every_address()) line.address = os::host_addresses().front().address;
    line.state = record->is_down()                             ? "down"
                 : run->interfaces_down.contains(line.address) ? "interface-down"
                                                               : "up";
    line.impairment = record->impairment.load();
    add(line);
    for (const fabric::PairRecord& pair : run->page->pairs()) {
      if (run->page->port_for(pair.address) != record || !pair.impairment.load().any()) continue;
      add({line.device, pair.address, pair.peer, line.state, pair.impairment.load()});
    }
  }
  std::ranges::stable_sort(lines, {},
                           [](const LinkLine& line) { return std::tie(line.address, line.peer); });
  return lines;
}

Json json_of(const LinkLine& line) {
  const fabric::Impairment& set = line.impairment;
  return {{"device", line.device},
          {"address", line.address.text()},
          {"to", line.peer ? Json(line.peer->text()) : Json()},
          {"state", line.state},
          {"cut", set.cut},
          {"delay_ns", set.delay.count()},
          {"bits_per_second", set.rate != 0 ? Json(set.rate) : Json()},
          {"drop", set.drop}};
}

void show(const std::vector<LinkLine>& lines, bool json) {
  if (json) {
    Json array = Json::array();
    for (const LinkLine& line : lines) array.push_back(json_of(line));
    std::cout << json_line(array);
    return;
  }
  if (lines.empty()) {
    std::cout << "No run of this user has a device.\n";
    return;
  }
  std::vector<Row> rows{{"DEVICE", "ADDRESS", "TO", "STATE", "SETTINGS"}};
  for (const LinkLine& line : lines) {
    rows.push_back({check::printable(line.device), line.address.text(),
                    line.peer ? line.peer->text() : "*", line.state,
                    line.impairment.any() ? line.impairment.text() : "-"});
  }
  for (const std::string& row : aligned(rows)) std::cout << row << '\n';
}

}  // namespace

int link_main(Arguments& arguments) {
  bool json = false;
  std::optional<os::Address> peer;
  arguments.add({"--to", "ADDRESS", "Change only the traffic with this address, both ways",
                 [&](const std::string& value) {
                   if (peer) throw BadSetting("may be given only once");
                   peer = address_in(value);
                 }});
  arguments.add_flag("--json", "Print a JSON array, with an object for each link", json);
  const std::vector<std::string> operands = arguments.parse_operands();
  if (peer && operands.size() < 2) arguments.refuse("--to needs an address and a setting");
  if (operands.empty()) {
    show(lines_of(ports_of(find_runs())), json);
    return 0;
  }

  const os::Address address = address_in(operands.front());
  const LinkWords words = LinkWords::parse(std::span(operands).subspan(1));
  if (peer && words.down) arguments.refuse("a port goes down or up as a whole; with --to, use cut");
  const std::vector<Run> runs = find_runs();
  const std::vector<RunPort> ports = ports_at(runs, address);
  if (ports.empty()) refuse_unknown(address);
  if (peer && !words.clear) check_peer(runs, *ports.front().run, *peer);
  if (operands.size() > 1) {
    LinkEdit change(runs, words);
    peer ? change.apply_to_pair(address, *peer) : change.apply_to_port(address);
    change.finish();
  }
  if (json || operands.size() == 1) show(lines_of(ports), json);
  return 0;
}

}  // namespace hv::cli
