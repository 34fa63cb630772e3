#include "arguments.hpp"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <cstdlib>

#include "failure.hpp"

namespace hv::cli {
namespace {

constexpr const char* kExample =
    "Example, in two terminals:\n"
    "  hostverbs run -- ib_write_lat\n"
    "  hostverbs run -- ib_write_lat 127.0.0.1\n\n"
    "'hostverbs COMMAND --help' lists a command's options.";

// What CLI11 records for an option whose value is missing. No word of argv can hold a NUL.
constexpr std::string_view kNoValue("\0", 1);

// Writes usage lines and options as GNU programs do.
class HelpFormatter : public CLI::Formatter {
 public:
  explicit HelpFormatter(std::string usage) : usage_(std::move(usage)) { column_width(24); }

  std::string make_usage(const CLI::App* /*app*/, std::string /*name*/) const override {
    return os::format("Usage: hostverbs {}\n", usage_);
  }

  std::string make_option_name(const CLI::Option* option, bool positional) const override {
    if (option->get_fnames().empty()) return CLI::Formatter::make_option_name(option, positional);
    return option->get_name();
  }

  std::string make_option_opts(const CLI::Option* option) const override {
    const std::string& value_name = option->get_option_text();
    if (value_name.empty()) return "";
    return option->get_fnames().empty() ? " " + value_name : "[=" + value_name + "]";
  }

 private:
  std::string usage_;
};

[[noreturn]] void refuse_usage(std::string_view command, std::string_view problem) {
  throw Failure(Exit::kUsage, os::format("{}; see '{} --help'", problem, command));
}

// Returns the words that are not options of `app`.
std::vector<std::string> parse_with(CLI::App& app, std::span<char*> words) {
  try {
    app.parse(static_cast<int>(words.size()), words.data());
  } catch (const CLI::Success& answer) {
    app.exit(answer);
    flush_output();
    std::exit(0);  // NOLINT(concurrency-mt-unsafe): the command has no other thread yet.
  } catch (const CLI::ParseError& error) {
    refuse_usage(app.get_name(), check::printable(error.what()));
  }
  return app.remaining();
}

CLI::Option* declare(CLI::App& app, const Arguments::Option& option) {
  // CLI11 gives a required value the next word, even if that is an option. An optional value it
  // takes only from a word that is none.
  CLI::Option* declared =
      option.implied_value != nullptr
          ? app.add_flag(os::format("{}{{{}}}", option.name, option.implied_value), option.help)
          : app.add_option(option.name)->expected(0, 1)->default_str(std::string(kNoValue));
  if (option.help.empty()) declared->group("");
  return declared->description(option.help)->option_text(option.value_name)->take_all();
}

// Declaring every option would delay each program that `run` starts by a millisecond.
bool may_need(std::span<char*> words, std::string_view option) {
  return std::ranges::any_of(words, [&](std::string_view word) {
    return word.starts_with(option) || word.starts_with("-h") || word.starts_with("--help");
  });
}

// The words before "--". CLI11 never sees the others, as it gives meanings to some.
std::span<char*> before_separator(std::span<char*> words) {
  return {words.begin(), std::ranges::find(words, std::string_view("--"))};
}

}  // namespace

int dispatch(std::span<const Subcommand> subcommands, std::span<char*> argv) {
  for (const Subcommand& subcommand : subcommands) {
    if (argv.size() < 2 || argv[1] != std::string_view(subcommand.name)) continue;
    Arguments arguments(subcommand, argv.subspan(1));
    return subcommand.main(arguments);
  }

  CLI::App app("hostverbs: an RDMA device in user space, for unmodified verbs programs",
               "hostverbs");
  app.formatter(std::make_shared<HelpFormatter>("COMMAND [OPTION]..."));
  app.set_version_flag("--version", "hostverbs " HOSTVERBS_VERSION, "Print the version and exit");
  app.footer(kExample)->prefix_command();
  for (const Subcommand& subcommand : subcommands) {
    app.add_subcommand(subcommand.name, subcommand.summary)->group("Commands");
  }
  // Only the first word is left to explain, since it names no subcommand.
  const auto unknown = parse_with(app, before_separator(argv.first(argv.size() < 2 ? 1 : 2)));
  if (unknown.empty()) refuse_usage("hostverbs", "missing command");
  const char* kind = unknown[0].starts_with('-') ? "option" : "command";
  refuse_usage("hostverbs", os::format("unknown {} {:?}", kind, unknown[0]));
}

void Arguments::add_flag(const char* name, const char* help, bool& given) {
  const auto set = [&given](const std::string& value) {
    if (value != "1") throw BadSetting(os::format("takes no value, but got {:?}", value));
    given = true;
  };
  add({name, "", help, set, "1"});
}

void Arguments::withdraw(std::string_view name, const char* reason) {
  for (Option& option : options_) {
    if (option.name != name) continue;
    option.help.clear();
    option.handler = [reason](const std::string& /*value*/) { throw BadSetting(reason); };
  }
}

void Arguments::parse() {
  const std::vector<std::string> operands = parse_operands();
  if (!operands.empty()) refuse(os::format("unexpected argument {:?}", operands[0]));
}

std::vector<std::string> Arguments::parse_operands() {
  const std::span<char*> head = before_separator(words_);
  std::vector<std::string> operands = parse_options(head, false);
  if (head.size() < words_.size()) {
    const std::span<char*> tail = words_.subspan(head.size() + 1);
    operands.insert(operands.end(), tail.begin(), tail.end());
  }
  return operands;
}

std::span<char*> Arguments::parse_command() {
  const std::span<char*> head = before_separator(words_);
  const size_t operands = parse_options(head, true).size();
  if (operands == 0) return words_.subspan(std::min(head.size() + 1, words_.size()));

  const size_t first = head.size() - operands;
  for (const Option& option : options_) {
    const bool takes_value = option.implied_value != nullptr && !option.value_name.empty();
    if (takes_value && words_[first - 1] == option.name &&
        check::number_in<uint64_t>(words_[first])) {
      refuse(os::format("write the {} as {}={}", normalized(option.value_name), option.name,
                        words_[first]));
    }
  }
  return words_.subspan(first);
}

void Arguments::refuse(std::string_view problem) const {
  refuse_usage(os::format("hostverbs {}", subcommand_.name), problem);
}

// Calls the handlers, and returns the operands among `words`.
std::vector<std::string> Arguments::parse_options(std::span<char*> words, bool stop_at_operand) {
  CLI::App app(subcommand_.summary, os::format("hostverbs {}", subcommand_.name));
  app.formatter(std::make_shared<HelpFormatter>(
      os::format("{} [OPTION]...{}", subcommand_.name, subcommand_.operands)));
  app.footer(subcommand_.details)->allow_extras()->prefix_command(stop_at_operand);
  std::vector<std::pair<const Option*, const CLI::Option*>> declared;
  for (const Option& option : options_) {
    if (may_need(words, option.name)) declared.emplace_back(&option, declare(app, option));
  }

  std::vector<std::string> operands = parse_with(app, words);
  for (const std::string& word : operands) {
    if (word.starts_with('-')) refuse(os::format("unknown option {:?}", word));
    if (stop_at_operand) break;
  }

  const auto own_words = stop_at_operand ? words.first(words.size() - operands.size()) : words;
  for (const auto& [option, uses] : declared) {
    // After "--pcap=", as from an unset shell variable, CLI11 takes the program for the file.
    if (std::ranges::count(own_words, option->name + "=") != 0 ||
        std::ranges::count(uses->results(), kNoValue) != 0) {
      refuse(option->name + " needs a value");
    }
    try {
      for (const std::string& value : uses->results()) option->handler(value);
    } catch (const BadSetting& error) {
      throw Failure(Exit::kUsage, os::format("{}: {}", option->name, error.what()));
    }
  }
  return operands;
}

}  // namespace hv::cli
