#include "run.hpp"

#include <fcntl.h>

#include <algorithm>
#include <filesystem>

#include "become.hpp"
#include "check/finding.hpp"
#include "check/options.hpp"
#include "collector/suppressions.hpp"
#include "fabric/mapped_page.hpp"
#include "libraries.hpp"
#include "os/fd.hpp"
#include "os/process.hpp"
#include "profile_file.hpp"

namespace hv::cli {
namespace {

using Form = Setting::Form;

constexpr std::string_view kAddressVariable = "HOSTVERBS_ADDRESS";

// Checks one use of a setting's option, and records it in `given`. Throws BadSetting.
void accept(const Setting& setting, std::string value, Variables& given) {
  // An empty variable turns its setting off, which an unset shell variable must not do unnoticed.
  if (normalized(value).empty()) throw BadSetting("the value is empty");
  std::string& variable = given[setting.variable];
  if (setting.form == Form::kProfile) value = profile_text(value);
  if (setting.instead_of_repeating && !variable.empty())
    throw BadSetting(os::format("may be given only once; {}", setting.instead_of_repeating));
  const bool is_list = setting.form == Form::kList || setting.form == Form::kNames;
  if (is_list && !variable.empty()) value = variable + "," + value;
  Settings alone;
  setting.apply(alone, value);
  check::Options::review(alone);
  if (alone.address) require_host_address(*alone.address);
  for (const NamedDevice& device : alone.devices) require_host_address(device.address);
  // Paths become absolute, since the program may change its directory.
  variable = setting.form == Form::kPath ? std::filesystem::absolute(value).string() : value;
}

// The settings of the environment, in which `options` are set. An option that contradicts another
// setting is named as the user typed it.
Settings read_settings(const Variables& options) try {
  return Settings::from_environment(check::Options::review);
} catch (const BadVariable& bad) {
  if (!options.contains(bad.setting->variable)) throw;
  throw BadSetting(os::format("{}: {}", bad.setting->option, bad.cause.what()));
}

// Creates or empties a file that the program's processes append to.
void start_file(const char* option, const std::string& path, mode_t mode) {
  if (path.empty() || os::Fd(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, mode)))
    return;
  throw Failure(Exit::kUsage,
                os::format("{}: cannot write {:?}: {}", option, path, std::strerror(errno)));
}

// Replaces a file's name in HOSTVERBS_LIKE with its contents, since the library parses no TOML.
void read_inherited_profile(Variables& given) {
  constexpr const char* kName = "HOSTVERBS_LIKE";
  const char* value = std::getenv(kName);
  if (!value || given.contains(kName)) return;
  try {
    given[kName] = profile_text(value);
  } catch (const BadSetting& bad) {
    throw BadSetting(os::format("{}: {}", kName, bad.what()));
  }
}

// --address and --device each say what devices there are, so either replaces an inherited other.
void settle_devices(Variables& given) {
  const std::array<std::string, 2> names{std::string(kAddressVariable), "HOSTVERBS_DEVICE"};
  if (given.contains(names[0]) && given.contains(names[1])) {
    throw BadSetting("--address does not go with --device, which gives each device its address");
  }
  if (!given.contains(names[0]) && !given.contains(names[1])) return;
  for (const std::string& name : names) {
    if (std::getenv(name.c_str())) given.try_emplace(name);
  }
}

// Picks the chaos seed here, so that all of the program's processes use the same one.
void settle_seed(const check::Options& options, const Variables& given) {
  constexpr const char* kName = "HOSTVERBS_CHAOS";
  if (!options.chaos || (options.chaos_seed && !given.contains(kName))) return;
  const uint64_t seed = options.chaos_seed.value_or(check::random_seed());
  set_variables({{kName, std::to_string(seed)}});
  std::cerr << check::seed_message(seed);
}

// A run inside a checked run shares the outer collector, unless it has checker options of its own.
bool needs_collector(const check::Options& options, const Variables& given) {
  return options.needs_collector() &&
         (!std::getenv(check::kCollectorVariable) ||
          std::ranges::any_of(
              std::array{"CHECK", "REPORT", "ALLOW", "DENY", "SUPPRESS", "TRACE"},
              [&](const char* name) { return given.contains(std::string("HOSTVERBS_") + name); }));
}

[[noreturn]] void become_collector_of(std::span<char*> command) {
  std::vector<std::string> words{find_helper(check::kCollectorName)};
  words.insert(words.end(), command.begin(), command.end());
  become_helper(std::move(words));
}

// The outputs have different formats, and the last to be written would replace the others.
void require_distinct_files(const Settings& settings) {
  const std::array<std::pair<const char*, const std::string*>, 3> files{
      {{"--pcap", &settings.pcap}, {"--report", &settings.report}, {"--trace", &settings.trace}}};
  for (size_t i = 0; i < files.size(); ++i) {
    for (size_t j = 0; j < i; ++j) {
      const std::string& path = *files[i].second;
      if (path.empty() || path == "/dev/null" ||
          std::filesystem::path(path).lexically_normal() !=
              std::filesystem::path(*files[j].second).lexically_normal())
        continue;
      throw Failure(Exit::kUsage, os::format("{} and {} name the same file, {:?}", files[j].first,
                                             files[i].first, path));
    }
  }
}

void start_files(const Settings& settings, const Variables& given) {
  require_distinct_files(settings);
  if (given.contains("HOSTVERBS_PCAP")) start_file("--pcap", settings.pcap, 0600);
  if (given.contains("HOSTVERBS_REPORT")) start_file("--report", settings.report, 0666);
}

}  // namespace

void add_setting_options(Arguments& arguments, Variables& given) {
  for (const Setting& setting : all_settings()) {
    const bool is_flag = setting.value_name == nullptr;
    const char* implied_value = setting.form == Form::kOptional ? "random" : nullptr;
    arguments.add({setting.option, is_flag ? "" : setting.value_name,
                   os::format("{}\n[{}]", setting.help, setting.variable),
                   [&](const std::string& value) { accept(setting, value, given); },
                   is_flag ? "1" : implied_value});
  }
}

Settings adopt_settings(Variables& given) {
  const Variables options = given;
  read_inherited_profile(given);
  settle_devices(given);
  set_variables(given);
  Settings settings = read_settings(options);
  const bool inherits_address = settings.address && !given.contains(std::string(kAddressVariable));
  if (inherits_address) settings.require_address(os::assigned_addresses());
  return settings;
}

void prepare_run(const Settings& settings, const Variables& given) {
  start_files(settings, given);
  if (given.contains("HOSTVERBS_TRACE")) start_file("--trace", settings.trace, 0666);
  set_variables(loader_variables());
  set_variables({{os::kRunVariable, std::to_string(getpid())}});
  settle_seed(check::Options(settings), given);
}

int run_main(Arguments& arguments) {
  Variables given;
  add_setting_options(arguments, given);
  const std::span<char*> command = arguments.parse_command();
  if (command.empty()) arguments.refuse("missing the program to run");

  const Settings settings = adopt_settings(given);
  const check::Options options(settings);
  options.faults.require_devices(settings);
  prepare_run(settings, given);
  fabric::start_run(settings);
  if (!needs_collector(options, given)) become(command);
  // An inherited trace file is the outer collector's to write.
  if (std::getenv(check::kCollectorVariable) && !settings.trace.empty() &&
      !given.contains("HOSTVERBS_TRACE")) {
    set_variables({{"HOSTVERBS_TRACE", os::format("{}.{}", settings.trace, getpid())}});
  }
  become_collector_of(command);
}

int env_main(Arguments& arguments) {
  Variables given;
  add_setting_options(arguments, given);
  arguments.parse();
  const Settings settings = adopt_settings(given);
  check::Options(settings).faults.require_devices(settings);
  // For `run` the collector checks the file, as a pipe can be read only once.
  const Suppressions checked(settings.suppress);
  start_files(settings, given);
  std::cout << shell_exports(loader_variables()) + shell_exports(given);
  return 0;
}

}  // namespace hv::cli
