// The hostverbs command. To add a subcommand, write its main function and give it a row below.
#include <array>
#include <climits>
#include <optional>

#include "arguments.hpp"
#include "cluster_commands.hpp"
#include "doctor.hpp"
#include "failure.hpp"
#include "link.hpp"
#include "live_view.hpp"
#include "run.hpp"

namespace hv::cli {
namespace {

void add_run_option(Arguments& arguments, std::optional<pid_t>& run) {
  arguments.add({"--run", "PID",
                 "Show only the processes of the `hostverbs run` or\n`hostverbs cluster` that has "
                 "this process id",
                 [&run](const std::string& value) { run = number_between(value, 1, INT_MAX); }});
}

int ps_main(Arguments& arguments) {
  std::optional<pid_t> run;
  add_run_option(arguments, run);
  bool json = false;
  arguments.add_flag("--json", "Print a JSON array, with an object for each process", json);
  arguments.parse();
  show_processes(run, json);
  return 0;
}

int top_main(Arguments& arguments) {
  std::optional<pid_t> run;
  add_run_option(arguments, run);
  double interval = 1;
  std::optional<uint64_t> count;
  arguments.add(
      {"--interval", "S", "Seconds between two views (default: 1)",
       [&](const std::string& value) { interval = number_between(value, 0.01, 3600.0); }});
  arguments.add({"--count", "N", "End after N views (default: at Ctrl-C)",
                 [&](const std::string& value) { count = number_between(value, 1, INT_MAX); }});
  arguments.parse();
  watch_processes(run, interval, count);
  return 0;
}

int doctor_main(Arguments& arguments) {
  Variables given;
  add_setting_options(arguments, given);
  arguments.parse();
  return doctor(adopt_settings(given)) ? 0 : static_cast<int>(Exit::kUnusable);
}

constexpr const char* kColumns =
    "SQ and RQ are slots in use, of the queue's depth. UNSIG counts the requests\n"
    "after the last signaled one, whose slots no poll can free yet. WRITTEN and READ\n"
    "are the bytes of the peer's one-sided requests.";

constexpr std::array kSubcommands{
    Subcommand{"run", " [--] CMD [ARG]...", "Run a program with the device",
               "CMD's children inherit the device. The exit status is CMD's, or 127 if CMD is\n"
               "not found, 126 if it cannot be run, and 125 if the libraries cannot be loaded.\n"
               "With --check, it is 66 if CMD's is 0 and there were errors.",
               run_main},
    Subcommand{"env", "", "Print shell exports with the same effect as run",
               "To give the device to every program that this shell starts:\n"
               "  eval \"$(hostverbs env)\"",
               env_main},
    Subcommand{"cluster", " [--] CMD [ARG]...", "Run a program on node1 of a new cluster of hosts",
               "The hosts are node1 to nodeN, which $HOSTVERBS_HOSTFILE lists. On rail R, host H\n"
               "has the address 10.R.0.H. The cluster ends with CMD. The exit status is as for\n"
               "run, and 125 if the system refuses user namespaces. No root is needed.",
               cluster_main},
    Subcommand{"exec", " HOST [--] CMD [ARG]...", "Run a program on a host of this cluster",
               "After --, the words are the program and its arguments. Without it, they are\n"
               "joined and given to a shell, as by ssh, which suits a launcher:\n"
               "  mpirun --mca plm_rsh_agent \"hostverbs exec\" --hostfile $HOSTVERBS_HOSTFILE ...",
               exec_main},
    Subcommand{"ps", "", "List the processes that use the device, and their QPs", kColumns,
               ps_main},
    Subcommand{"top", "", "Keep showing the list of ps, with rates", kColumns, top_main},
    Subcommand{"link", " [ADDRESS [SETTING]...]", "List the devices' links, or impair one",
               "ADDRESS is that of a device in one of this user's runs. The settings are:\n"
               "  down, up      its port, which programs hear of by events\n"
               "  cut           lose all traffic, silently\n"
               "  delay=200us   in each direction; delay=0 removes it\n"
               "  rate=25Gbit   in each direction; rate=none removes it\n"
               "  drop=1%       of the packets\n"
               "  clear         remove all of these\n"
               "The command returns once the change holds. It lasts as long as the device's run.",
               link_main},
    Subcommand{"doctor", "", "Show which fast paths work here, and how to get the rest",
               "The exit status is 1 if the device cannot work here, and 0 if it can.",
               doctor_main},
};

}  // namespace
}  // namespace hv::cli

int main(int argc, char** argv) {
  using namespace hv::cli;
  return exit_status_of([&] { return dispatch(kSubcommands, {argv, static_cast<size_t>(argc)}); });
}
