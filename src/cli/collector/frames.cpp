#include "frames.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <cctype>

namespace hv::cli {
namespace {

bool matches_any(const std::string& text, std::initializer_list<const char*> patterns) {
  return std::ranges::any_of(
      patterns, [&](const char* pattern) { return fnmatch(pattern, text.c_str(), 0) == 0; });
}

bool is_runtime_module(const std::string& path) {
  return matches_any(base_name(path),
                     {"libc.so.6", "libstdc++.so*", "libc++*.so*", "libgcc_s.so*", "lib[at]san.so*",
                      "python", "python[0-9]*", "libpython*", "libffi*.so*", "_ctypes.*"});
}

bool is_runtime(const Frame& frame) {
  return is_runtime_module(frame.module) || matches_any(frame.file, {"*/include/c++/*"});
}

bool has_runtime_name(const Frame& frame) {
  return matches_any(short_name(frame.function),
                     {"std::*", "__gnu_cxx::*", "testing::internal::*", "testing::Test*::Run",
                      "testing::UnitTest::Run", "RUN_ALL_TESTS"});
}

bool is_word(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) || letter == '_';
}

// The length of an operator's name at the start of `text`, whose brackets pair with nothing. 0 if
// there is none.
size_t operator_length(std::string_view text) {
  constexpr std::string_view kKeyword = "operator";
  if (!text.starts_with(kKeyword)) return 0;
  if (text.substr(kKeyword.size()).starts_with("()")) return kKeyword.size() + 2;
  return std::min(text.find_first_not_of("<>=-[]", kKeyword.size()), text.size());
}

// Empty if the brackets do not pair.
std::string without_brackets(std::string_view name) {
  std::string kept;
  int depth = 0;
  for (size_t i = 0, length = 1; i < name.size() && depth >= 0; i += length) {
    const size_t of_operator =
        i == 0 || !is_word(name[i - 1]) ? operator_length(name.substr(i)) : 0;
    length = std::max<size_t>(of_operator, 1);
    if (name[i] == '<' || name[i] == '(' || name[i] == '[') {
      ++depth;
    } else if (name[i] == '>' || name[i] == ')' || name[i] == ']') {
      --depth;
    } else if (depth == 0) {
      kept += name.substr(i, length);
    }
  }
  return depth == 0 ? kept : "";
}

void erase_all(std::string& text, std::string_view part) {
  for (size_t at = 0; (at = text.find(part, at)) != std::string::npos;) text.erase(at, part.size());
}

}  // namespace

std::vector<Frame> own_frames(Symbols& symbols, const std::string& stack) {
  // Every stack ends in libc, whose debug information takes a tenth of a second to decompress.
  std::vector<Frame> frames = symbols.frames_of(stack, is_runtime_module);
  std::erase_if(frames, [](const Frame& frame) {
    return matches_any(frame.file, {"*/infiniband/verbs.h", "*/rdma/rdma_verbs.h"});
  });
  // The program's entry point, _start, lies below libc's frames.
  if (frames.size() > 2 && base_name(frames[frames.size() - 2].module) == "libc.so.6")
    frames.pop_back();

  std::vector<Frame> own;
  for (const Frame& frame : frames) {
    // Without debug information, the call may be from a lambda that was inlined into a std::
    // function.
    const bool may_hide_caller = &frame == frames.data() && frame.file.empty();
    if (!is_runtime(frame) && (may_hide_caller || !has_runtime_name(frame))) own.push_back(frame);
  }
  if (own.empty() && !frames.empty()) own.push_back(frames.front());
  return own;
}

std::string short_name(const std::string& function) {
  std::string name = function;
  erase_all(name, "(anonymous namespace)::");
  for (const char* qualifier : {" const", " volatile", " &&", " &"}) {
    const std::string after_parameters = std::string(")") + qualifier;
    for (size_t at = 0; (at = name.find(after_parameters, at)) != std::string::npos;)
      name.replace(at, after_parameters.size(), ")");
  }
  name = without_brackets(name);
  name.erase(name.find_last_not_of(' ') + 1);
  // A space ends the return type, unless it is within a name such as "operator new".
  if (const size_t space = name.rfind(' ', name.find("operator ")); space != std::string::npos)
    name.erase(0, space + 1);
  return name.empty() ? function : name;
}

std::string google_test_of(const std::vector<Frame>& frames) {
  constexpr std::string_view kBody = "_Test::TestBody";
  for (const Frame& frame : frames) {
    std::string name = short_name(frame.function);
    if (!name.ends_with(kBody)) continue;
    name.resize(name.size() - kBody.size());
    name.erase(0, name.rfind(':') + 1);
    // TEST(Suite, Name) makes the class Suite_Name_Test. With more underscores the cut is unknown.
    if (std::ranges::count(name, '_') == 1) std::ranges::replace(name, '_', '.');
    return name;
  }
  return {};
}

}  // namespace hv::cli
