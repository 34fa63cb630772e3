#include "listing.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

namespace hv::test {

Listing::Disassembly Listing::disassemble(const std::string& path) {
  // Through the environment, the path needs no quoting.
  setenv("LIBRARY", path.c_str(), 1);
  const char* command = R"(objdump -dC --no-show-raw-insn "$LIBRARY")";
  const auto close = [](FILE* pipe) { pclose(pipe); };
  // NOLINTNEXTLINE(bugprone-command-processor): the command is a constant.
  const std::unique_ptr<FILE, decltype(close)> output(popen(command, "r"));
  Disassembly disassembly;
  std::string function;
  std::array<char, 8192> line{};
  while (output && fgets(line.data(), line.size(), output.get())) {
    char* end = nullptr;
    const uintptr_t address = strtoull(line.data(), &end, 16);
    const std::string_view rest = end;
    if (rest.starts_with(" <")) function = rest.substr(2, rest.size() - 5);  // " <NAME>:\n"
    if (rest.starts_with(":\t")) {
      disassembly[address] = {function, std::string(rest.substr(2, rest.size() - 3))};
    }
  }
  return disassembly;
}

Listing::Instruction Listing::find(uintptr_t address) {
  Dl_info library{};
  if (dladdr(reinterpret_cast<void*>(address), &library) == 0) {
    return {"no library", fmt::format("{:8x}", address)};
  }
  const std::string path = library.dli_fname;
  if (!libraries_.contains(path)) libraries_[path] = disassemble(path);
  const uintptr_t offset = address - reinterpret_cast<uintptr_t>(library.dli_fbase);
  const Instruction& found = libraries_[path][offset];
  return {fmt::format("{}: {}", path.substr(path.rfind('/') + 1), found.function),
          fmt::format("{:8x}  {}", offset, found.text)};
}

void Listing::print(std::span<const uintptr_t> addresses) {
  std::vector<std::pair<std::string, size_t>> totals;
  std::string current;
  for (const uintptr_t address : addresses) {
    const Instruction instruction = find(address);
    if (instruction.function != current) fmt::print("  {}\n", current = instruction.function);
    fmt::print("    {}\n", instruction.text);
    auto total = std::ranges::find(totals, current, &decltype(totals)::value_type::first);
    if (total == totals.end()) total = totals.emplace(total, current, 0);
    ++total->second;
  }
  fmt::print("  By function:\n");
  for (const auto& [name, count] : totals) fmt::print("  = {:5}  {}\n", count, name);
}

}  // namespace hv::test
