// The hostverbs command.
#include <fcntl.h>

#include <algorithm>

#include "arguments.hpp"
#include "become.hpp"
#include "check/finding.hpp"
#include "check/options.hpp"
#include "doctor.hpp"
#include "environment.hpp"
#include "libraries.hpp"
#include "live_view.hpp"
#include "os/fd.hpp"
#include "os/process.hpp"
#include "profile_file.hpp"

namespace hv::cli {
namespace {

// The processes append to it.
void start_file(const char* option, const std::string& path, mode_t mode) {
  if (path.empty() || os::Fd(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, mode)))
    return;
  throw Failure(Exit::kUsage,
                fmt::format("{}: cannot write {:?}: {}", option, path, std::strerror(errno)));
}

// The library reads no files.
void read_inherited_profile(Variables& given) {
  constexpr const char* kName = "HOSTVERBS_LIKE";
  const char* value = std::getenv(kName);
  if (!value || given.contains(kName)) return;
  try {
    given[kName] = profile_text(value);
  } catch (const BadSetting& bad) {
    throw BadSetting(fmt::format("{}: {}", kName, bad.what()));
  }
}

// All of the program's processes get the same.
void settle_seed(const check::Options& options, const Variables& given) {
  constexpr const char* kName = "HOSTVERBS_CHAOS";
  if (!options.chaos || (options.chaos_seed && !given.contains(kName))) return;
  const uint64_t seed = options.chaos_seed.value_or(check::random_seed());
  set_variables({{kName, std::to_string(seed)}});
  std::cerr << check::seed_message(seed);
}

// Within a checked run, another shares its collector, unless it has wishes of its own.
bool needs_collector(const check::Options& options, const Variables& given) {
  return options.check &&
         (!std::getenv(check::kCollectorVariable) ||
          std::ranges::any_of(
              std::array{"CHECK", "REPORT", "ALLOW", "DENY"},
              [&](const char* name) { return given.contains(std::string("HOSTVERBS_") + name); }));
}

[[noreturn]] void become_collector_of(std::span<char*> command) {
  std::string collector = find_libraries().front().replace_filename(check::kCollectorName);
  std::vector<char*> words{collector.data()};
  words.insert(words.end(), command.begin(), command.end());
  words.push_back(nullptr);
  execv(words[0], words.data());
  throw Failure(Exit::kInternal,
                fmt::format("cannot run {:?}: {}", collector, std::strerror(errno)));
}

int perform(Arguments arguments) {
  if (arguments.action == Action::kPs) show_processes(arguments.json);
  if (arguments.action == Action::kTop) watch_processes(arguments.interval, arguments.count);
  if (!arguments.takes_settings()) return 0;

  // A bad inherited variable is reported here, once, and not by each program that opens the device.
  Variables& given = arguments.settings;
  read_inherited_profile(given);
  set_variables(given);
  const auto settings = Settings::from_environment(check::Options::review);
  if (arguments.action == Action::kDoctor) {
    return doctor(settings) ? 0 : static_cast<int>(Exit::kUnusable);
  }

  if (given.contains("HOSTVERBS_PCAP")) start_file("--pcap", settings.pcap, 0600);
  if (given.contains("HOSTVERBS_REPORT")) start_file("--report", settings.report, 0666);
  if (arguments.action == Action::kEnv) {
    std::cout << shell_exports(loader_variables()) + shell_exports(given);
    return 0;
  }
  set_variables(loader_variables());
  set_variables({{os::kRunVariable, std::to_string(getpid())}});
  const check::Options options(settings);
  settle_seed(options, given);
  if (needs_collector(options, given)) become_collector_of(arguments.command);
  become(arguments.command);
}

}  // namespace
}  // namespace hv::cli

int main(int argc, char** argv) {
  using namespace hv::cli;
  return exit_status_of([&] {
    return perform(parse_arguments({argv, static_cast<size_t>(argc)}));
  });
}
