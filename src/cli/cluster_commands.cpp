#include "cluster_commands.hpp"

#include "base/cluster_variables.hpp"
#include "become.hpp"
#include "check/finding.hpp"
#include "check/options.hpp"
#include "fabric/cluster/directory.hpp"
#include "fabric/cluster/topology.hpp"
#include "fabric/mapped_page.hpp"
#include "libraries.hpp"
#include "os/process.hpp"
#include "run.hpp"

namespace hv::cli {
namespace {

using cluster::Topology;

constexpr const char* kDeviceVariable = "HOSTVERBS_DEVICE";

void add_cluster_options(Arguments& arguments, Topology& topology, Variables& given) {
  arguments.add({"--hosts", "N", os::format("From 1 to {} (default: 2)", Topology::kMaxHosts),
                 [&](const std::string& value) {
                   topology.hosts = number_between(value, 1, Topology::kMaxHosts);
                 }});
  arguments.add({"--rails", "N",
                 os::format("Devices on each host, from 1 to {} (default: 1)", Topology::kMaxRails),
                 [&](const std::string& value) {
                   topology.rails = number_between(value, 1, Topology::kMaxRails);
                 }});
  add_setting_options(arguments, given);
  for (const char* option : {"--address", "--device"}) {
    arguments.withdraw(option, "a cluster gives each host one device for each of its --rails");
  }
}

// Each process puts its host's number in place of H, so the variable is right on every host. Some
// launchers copy the first host's whole environment to the others.
std::string device_list(Topology topology) {
  std::vector<std::string> devices;
  for (int rail = 1; rail <= topology.rails; ++rail) {
    devices.push_back(cluster::device_name(rail) + "=" + cluster::ip_address("H", rail));
  }
  return os::format("{}", fmt::join(devices, ","));
}

// One page lists all hosts' devices, so that `hostverbs link` can name any before it is opened.
void start_page(Topology topology) {
  const fabric::MappedPage page = fabric::MappedPage::create();
  for (int rail = 1; rail <= topology.rails; ++rail) {
    for (int host = 1; host <= topology.hosts; ++host) {
      page.add_port(cluster::device_name(rail),
                    os::Address::parse(cluster::ip_address(host, rail)).value());
    }
  }
  page.pass_on();
}

void join_host(const std::string& host) {
  const std::vector<std::string> hosts = cluster::host_names();
  if (hosts.empty()) {
    throw Failure(Exit::kUsage, "exec works only inside a cluster; see 'hostverbs cluster --help'");
  }
  if (!cluster::has_host(host)) {
    throw Failure(Exit::kUsage,
                  os::format("this cluster has no host {:?}; its last is {}", host, hosts.back()));
  }
  cluster::enter_host(host);
  for (const Setting& setting : all_settings()) unsetenv(setting.variable);
  set_variables(cluster::recorded_environment());
  set_variables(loader_variables());
}

}  // namespace

int cluster_main(Arguments& arguments) {
  Topology topology;
  Variables given;
  add_cluster_options(arguments, topology, given);
  const std::span<char*> command = arguments.parse_command();
  if (command.empty()) arguments.refuse("missing the program to run");

  // An enclosing run's addresses and collector do not exist in the cluster.
  for (const char* name : {"HOSTVERBS_ADDRESS", kDeviceVariable, check::kCollectorVariable}) {
    unsetenv(name);
  }
  const Settings settings = adopt_settings(given);
  const check::Options options(settings);
  if (options.profile.infiniband && topology.hosts > 1) {
    throw BadSetting("--like: InfiniBand has no RoCE packets, so it cannot connect hosts");
  }
  Settings of_a_host;
  for (int rail = 1; rail <= topology.rails; ++rail) {
    of_a_host.devices.push_back({cluster::device_name(rail)});
  }
  options.faults.require_devices(of_a_host);
  prepare_run(settings, given);
  start_page(topology);
  set_variables({{kDeviceVariable, device_list(topology)},
                 {kHostfileVariable, cluster::path_of("hostfile")},
                 {os::kRunVariable, "1"}});  // Init is the ancestor of all the cluster's processes.
  if (!settings.pcap.empty()) set_variables({{kClusterPcapVariable, settings.pcap}});

  std::vector<std::string> words{find_helper("hostverbs-cluster"), std::to_string(topology.hosts),
                                 std::to_string(topology.rails)};
  if (options.needs_collector()) {
    // Other hosts can reach a socket with a path, but not one with an abstract name.
    set_variables({{check::kCollectorVariable, cluster::path_of("findings")}});
    words.push_back(find_helper(check::kCollectorName));
  }
  words.insert(words.end(), command.begin(), command.end());
  become_helper(std::move(words));
}

int exec_main(Arguments& arguments) {
  const std::span<char*> words = arguments.parse_command();
  if (words.empty()) arguments.refuse("missing the host");
  const bool exact = words.size() > 1 && words[1] == std::string_view("--");
  const std::span<char*> command = words.subspan(exact ? 2 : 1);
  if (command.empty()) arguments.refuse("missing the program to run");

  join_host(normalized(words[0]));
  if (exact) become(command);
  // Launchers quote their words for a remote shell, since ssh joins the words and gives them to
  // one.
  become_helper({"/bin/sh", "-c", "--", os::format("{}", fmt::join(command, " "))});
}

}  // namespace hv::cli
