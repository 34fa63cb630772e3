#include "arguments.hpp"

#include <fmt/format.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <array>
#include <climits>
#include <filesystem>
#include <sstream>
#include <string_view>

#include "check/options.hpp"
#include "check/words.hpp"
#include "failure.hpp"
#include "profile_file.hpp"

namespace hv::cli {
namespace {

struct Subcommand {
  Action action;
  const char* name;
  const char* operands;
  const char* summary;
  const char* details;
};

constexpr const char* kColumns =
    "SQ and RQ are slots in use, of the queue's depth. UNSIG counts the requests\n"
    "after the last signaled one, whose slots no poll can free yet.";

constexpr std::array kSubcommands{
    Subcommand{Action::kRun, "run", " [--] CMD [ARG]...", "Run a program with the device",
               "CMD's children inherit the device. The exit status is CMD's, or 127 if CMD is\n"
               "not found, 126 if it cannot be run, and 125 if the libraries cannot be loaded.\n"
               "With --check, it is 66 if CMD's is 0 and there were errors."},
    Subcommand{Action::kEnv, "env", "", "Print shell exports with the same effect as run",
               "To give the device to every program that this shell starts:\n"
               "  eval \"$(hostverbs env)\""},
    Subcommand{Action::kPs, "ps", "", "List the processes that use the device, and their QPs",
               kColumns},
    Subcommand{Action::kTop, "top", "", "Show the same again and again, with rates", kColumns},
    Subcommand{Action::kDoctor, "doctor", "",
               "Show which fast paths work here, and how to get the rest",
               "The exit status is 1 if the device cannot work here, and 0 if it can."},
};

constexpr const char* kExample =
    "Example, in two terminals:\n"
    "  hostverbs run -- ib_write_lat\n"
    "  hostverbs run -- ib_write_lat 127.0.0.1\n\n"
    "'hostverbs COMMAND --help' lists a command's options.";

constexpr size_t kHelpColumn = 24;
constexpr size_t kHelpWidth = 80;

// CLI11 indents an option's help, but does not fold it.
std::string folded(const std::string& text) {
  std::istringstream words(text);
  std::string result;
  size_t line_start = 0;
  for (std::string word; words >> word; result += word) {
    if (result.empty()) continue;
    const bool full = kHelpColumn + result.size() - line_start + word.size() >= kHelpWidth;
    result += full ? '\n' : ' ';
    if (full) line_start = result.size();
  }
  return result;
}

class Formatter : public CLI::Formatter {
 public:
  Formatter() { column_width(kHelpColumn); }

  // CLI11 shows a flag's own value as in "--chaos{random}".
  std::string make_option_name(const CLI::Option* option, bool positional) const override {
    const std::string name = CLI::Formatter::make_option_name(option, positional);
    return name.ends_with('}') ? name.substr(0, name.find('{')) + "[=SEED]" : name;
  }

  std::string make_usage(const CLI::App* app, std::string /*name*/) const override {
    for (const Subcommand& entry : kSubcommands) {
      if (app->get_name() != entry.name) continue;
      return fmt::format("Usage: hostverbs {} [OPTION]...{}\n", entry.name, entry.operands);
    }
    return "Usage: hostverbs COMMAND [OPTION]...\n";
  }
};

using Form = Setting::Form;

void accept(const Setting& setting, std::string value, Variables& given) {
  std::string& variable = given[setting.variable];
  try {
    if (setting.form == Form::kProfile) value = profile_text(value);
    if (setting.form == Form::kList && !variable.empty()) value = variable + "," + value;
    Settings alone;
    setting.apply(alone, value);
    check::Options::review(alone);
  } catch (const BadSetting& error) {
    throw Failure(Exit::kUsage, fmt::format("{}: {}", setting.option, error.what()));
  }
  // The program may change its directory.
  const bool is_path = setting.form == Form::kPath && !value.empty();
  variable = is_path ? std::filesystem::absolute(value).string() : value;
}

void add_setting(CLI::App& app, const Setting& setting, Variables& given) {
  const std::string help = folded(fmt::format("{} [{}]", setting.help, setting.variable));
  if (!setting.value_name) {
    app.add_flag_function(
        setting.option, [&](int64_t on) { accept(setting, on > 0 ? "1" : "0", given); }, help);
    return;
  }
  // As a flag, an option takes a value only after '=', and never the program's name for one.
  CLI::Option* option = setting.form == Form::kOptional
                            ? app.add_flag(std::string(setting.option) + "{random}", help)
                            : app.add_option(setting.option, help)->type_name(setting.value_name);
  option->take_all()->each([&](const std::string& value) { accept(setting, value, given); });
}

bool needs_option(std::span<char*> words, std::string_view option) {
  return std::ranges::any_of(words, [&](std::string_view word) {
    return word.starts_with(option) || word.starts_with("-h") || word.starts_with("--help");
  });
}

void add_options(CLI::App& app, Action action, std::span<char*> words, Arguments& arguments) {
  if (action == Action::kPs) {
    app.add_flag("--json", arguments.json, "Print a JSON array, with an object for each process");
  } else if (action == Action::kTop) {
    app.add_option("--interval", arguments.interval, "Seconds between two views (default: 1)")
        ->option_text("S")
        ->check(CLI::Range(0.01, 3600.0));
    app.add_option("--count", arguments.count, "End after N views (default: at Ctrl-C)")
        ->option_text("N")
        ->check(CLI::Range(1, INT_MAX));
  } else {
    for (const Setting& setting : all_settings()) {
      if (needs_option(words, setting.option)) add_setting(app, setting, arguments.settings);
    }
  }
}

[[noreturn]] void refuse(const CLI::App& app, std::string_view problem) {
  const std::string name = app.get_parent() != nullptr ? " " + app.get_name() : "";
  throw Failure(Exit::kUsage, fmt::format("{}; see 'hostverbs{} --help'", problem, name));
}

// CLI11 says "--memory: 1 required map|copy|share missing".
std::string reworded(const CLI::ParseError& error) {
  const std::string text = error.what();
  return text.ends_with(" missing") ? text.substr(0, text.find(':')) + " needs a value" : text;
}

// Words that `app` did not recognise, of which the first must not look like an option.
std::vector<std::string> operands_of(const CLI::App& app) {
  std::vector<std::string> words = app.remaining();
  if (!words.empty() && words[0].starts_with('-')) {
    refuse(app, fmt::format("unknown option {:?}", words[0]));
  }
  return words;
}

const CLI::App& chosen_subcommand(const CLI::App& app) {
  if (const auto words = operands_of(app); !words.empty()) {
    refuse(app, fmt::format("unknown command {:?}", words[0]));
  }
  if (app.get_subcommands().empty()) refuse(app, "missing command");
  return *app.get_subcommands().front();
}

}  // namespace

Arguments parse_arguments(std::span<char*> argv) {
  Arguments arguments;
  CLI::App app("hostverbs: an RDMA device in user space, for unmodified verbs programs",
               "hostverbs");
  app.formatter(std::make_shared<Formatter>());
  app.set_version_flag("--version", "hostverbs " HOSTVERBS_VERSION, "Print the version and exit");
  app.footer(kExample)->require_subcommand(0, 1)->prefix_command();

  // The program's words are taken from argv, as CLI11 gives meanings to some, such as "[a,b]".
  const auto separator = std::ranges::find(argv, std::string_view("--"));
  // Building the whole parser would delay the program by a millisecond, so it gets only the parts
  // that these words need.
  const bool runs = argv.size() > 1 && argv[1] == std::string_view("run");
  for (const Subcommand& entry : kSubcommands) {
    if (runs && entry.action != Action::kRun) continue;
    CLI::App* subcommand = app.add_subcommand(entry.name, entry.summary);
    subcommand->group("Commands")->footer(entry.details);
    subcommand->callback([&] { arguments.action = entry.action; });
    add_options(*subcommand, entry.action, {argv.begin(), separator}, arguments);
  }

  try {
    app.parse(static_cast<int>(separator - argv.begin()), argv.data());
  } catch (const CLI::Success& answer) {
    app.exit(answer);
    return {};
  } catch (const CLI::ParseError& error) {
    refuse(app.get_subcommands().empty() ? app : *app.get_subcommands().front(), reworded(error));
  }

  const CLI::App& subcommand = chosen_subcommand(app);
  auto first = separator - std::ssize(operands_of(subcommand));
  if (first == separator && separator != argv.end()) ++first;
  arguments.command = {first, argv.end()};

  if (first != argv.end() && first[-1] == std::string_view("--chaos") &&
      check::number_in<uint64_t>(*first)) {
    refuse(subcommand, fmt::format("write the seed as --chaos={}", *first));
  }
  if (arguments.action == Action::kRun) {
    if (arguments.command.empty()) refuse(subcommand, "missing the program to run");
  } else if (!arguments.command.empty()) {
    refuse(subcommand, fmt::format("unexpected argument {:?}", std::string_view(*first)));
  }
  return arguments;
}

}  // namespace hv::cli
