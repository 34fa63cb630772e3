#include "environment.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <sstream>
#include <system_error>

#include "libraries.hpp"
#include "os/format.hpp"

namespace hv::cli {
namespace {

std::string inherited(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// The new LD_PRELOAD. The user's entries stay in front, where a sanitizer's runtime or an allocator
// has to be. An entry with the file name of one of our libraries is dropped, because the loader
// would use it in place of ours. So in nested runs the innermost installation is used.
std::string preload_list() {
  const std::string runtime = HOSTVERBS_SANITIZER_RUNTIME;  // NOLINT(*-redundant-string-init)
  std::vector<std::string> entries;
  if (!runtime.empty()) entries.push_back(runtime);

  std::string list = inherited("LD_PRELOAD");
  std::ranges::replace(list, ' ', ':');
  std::istringstream stream(list);
  for (std::string entry; std::getline(stream, entry, ':');) {
    const std::string name = std::filesystem::path(entry).filename();
    const bool ours = entry == runtime || std::ranges::count(kLibraryNames, name) != 0;
    if (!entry.empty() && !ours) entries.push_back(entry);
  }

  for (const auto& path : find_libraries()) entries.push_back(path);
  return os::format("{}", fmt::join(entries, ":"));
}

// The new ASAN_OPTIONS. By default, a program built with GCC's ASan refuses to start if another
// library is preloaded before ASan's runtime.
std::string asan_options() {
  const std::string option = "verify_asan_link_order=0";
  std::string options = inherited("ASAN_OPTIONS");
  if (options.find(option) != std::string::npos) return options;
  return options.empty() ? option : options + ":" + option;
}

std::string shell_quoted(const std::string& text) {
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return quoted + "'";
}

}  // namespace

Variables loader_variables() {
  return {{"LD_PRELOAD", preload_list()}, {"ASAN_OPTIONS", asan_options()}};
}

void set_variables(const Variables& variables) {
  for (const auto& [name, value] : variables) {
    if (setenv(name.c_str(), value.c_str(), 1) != 0) {
      throw std::system_error(errno, std::generic_category(), "cannot set " + name);
    }
  }
}

std::string shell_exports(const Variables& variables) {
  std::string text;
  for (const auto& [name, value] : variables) {
    text += os::format("export {}={}\n", name, shell_quoted(value));
  }
  return text;
}

}  // namespace hv::cli
