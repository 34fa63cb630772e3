// The command line: choosing a subcommand, and reading its options and operands with CLI11.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "check/words.hpp"
#include "os/format.hpp"

namespace hv::cli {

class Arguments;

// A row of the table in main.cpp. Help texts carry their own line breaks.
struct Subcommand {
  const char* name;
  const char* operands;  // What follows "[OPTION]..." in the usage line.
  const char* summary;
  const char* details;
  int (*main)(Arguments&);  // Declares its options, parses, and returns the exit status.
};

// Runs the subcommand that argv names, or answers --help or --version. Throws Failure.
int dispatch(std::span<const Subcommand> subcommands, std::span<char*> argv);

// The words after a subcommand's name. Declare each option, then call one of the parse functions.
// They throw Failure for a wrong command line, and exit after answering --help.
class Arguments {
 public:
  // Called for each use of an option. The option's name is put before a BadSetting's message.
  using Handler = std::function<void(const std::string& value)>;

  struct Option {
    std::string name;
    std::string value_name;  // In --help. Empty for a flag.
    std::string help;        // In lines of at most 56 columns. Empty hides the option.
    Handler handler;
    // If set, the option means this when it stands alone, and takes a value only after '='.
    const char* implied_value = nullptr;
  };

  // `words` is a tail of argv that begins with the subcommand's name.
  Arguments(const Subcommand& subcommand, std::span<char*> words)
      : subcommand_(subcommand), words_(words) {}

  void add(Option option) { options_.push_back(std::move(option)); }
  void add_flag(const char* name, const char* help, bool& given);
  // Takes a declared option out of --help, and refuses its use with `reason`.
  void withdraw(std::string_view name, const char* reason);

  // For a subcommand without operands.
  void parse();
  // Returns the operands, which may stand among the options.
  std::vector<std::string> parse_operands();
  // Returns the words from the first operand, or from after "--", untouched. They are a tail of
  // argv, so a null pointer follows them.
  std::span<char*> parse_command();

  // Throws a usage Failure that points to the subcommand's --help.
  [[noreturn]] void refuse(std::string_view problem) const;

 private:
  std::vector<std::string> parse_options(std::span<char*> words, bool stop_at_operand);

  const Subcommand& subcommand_;
  std::span<char*> words_;
  std::vector<Option> options_;
};

// Throws BadSetting unless `text` is a number in the closed range, which NaN never is.
template <class Number>
Number number_between(const std::string& text, Number least, Number most) {
  const auto number = check::number_in<Number>(normalized(text));
  if (number && *number >= least && *number <= most) return *number;
  throw BadSetting(os::format("{:?} is not a {}number from {} to {}", text,
                              std::is_integral_v<Number> ? "whole " : "", least, most));
}

}  // namespace hv::cli
