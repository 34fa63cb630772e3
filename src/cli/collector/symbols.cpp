#include "symbols.hpp"

#include <cxxabi.h>
#include <dwarf.h>
#include <elfutils/libdwfl.h>

#include <cstring>
#include <sstream>

#include "check/finding.hpp"

namespace hv::cli {
namespace {

constexpr size_t kMaxOpenModules = 64;

std::string demangled(const char* name) {
  if (!name) return {};
  // A symbol table may append a version, as in "fi_getinfo@@FABRIC_1.9".
  const std::string plain(name, std::strcspn(name, "@"));
  // A C function may be called "f", which would be read as a type.
  const bool mangled = plain.starts_with("_Z");
  const std::unique_ptr<char, decltype(&free)> text(
      mangled ? abi::__cxa_demangle(plain.c_str(), nullptr, nullptr, nullptr) : nullptr, &free);
  return text ? text.get() : plain;
}

// Adds the inlined calls that hold `address`, the innermost first. dwarf_getscopes() would miss
// those within the members of a local class, such as a lambda.
bool find_inlined(Dwarf_Die scope, Dwarf_Addr address, std::vector<Dwarf_Die>& calls) {
  bool found = false;
  Dwarf_Die child;
  for (int end = dwarf_child(&scope, &child); end == 0 && !found;
       end = dwarf_siblingof(&child, &child)) {
    found = find_inlined(child, address, calls);
  }
  if (dwarf_tag(&scope) != DW_TAG_inlined_subroutine) return found;
  if (!found && dwarf_haspc(&scope, address) != 1) return false;
  calls.push_back(scope);
  return true;
}

Dwarf_Word number_of(Dwarf_Die& entry, unsigned name) {
  Dwarf_Attribute attribute;
  Dwarf_Word number = 0;
  dwarf_formudata(dwarf_attr(&entry, name, &attribute), &number);
  return number;
}

std::string function_of(Dwarf_Die& call) {
  Dwarf_Attribute attribute;
  const char* name = dwarf_formstring(dwarf_attr_integrate(&call, DW_AT_linkage_name, &attribute));
  return demangled(name ? name : dwarf_diename(&call));
}

std::vector<Frame> look_up(Dwfl_Module* module, Frame frame) {
  if (!module) return {frame};
  // Not by dwfl_module_addrdie(), which needs an index that clang leaves out.
  Dwarf_Addr bias = 0;
  Dwarf_Die* unit = dwfl_module_nextcu(module, nullptr, &bias);
  while (unit && dwarf_haspc(unit, frame.offset - bias) != 1) {
    unit = dwfl_module_nextcu(module, unit, &bias);
  }

  std::vector<Frame> frames;
  const auto set_file = [&](const char* file) { frame.file = file ? file : ""; };
  if (Dwarf_Line* line = unit ? dwarf_getsrc_die(unit, frame.offset - bias) : nullptr) {
    int number = 0;
    dwarf_lineno(line, &number);
    frame.line = number;
    set_file(dwarf_linesrc(line, nullptr, nullptr));
    Dwarf_Files* files = nullptr;
    dwarf_getsrcfiles(unit, &files, nullptr);
    std::vector<Dwarf_Die> calls;
    find_inlined(*unit, frame.offset - bias, calls);
    for (Dwarf_Die& call : calls) {
      frame.function = function_of(call);
      frames.push_back(frame);
      set_file(dwarf_filesrc(files, number_of(call, DW_AT_call_file), nullptr, nullptr));
      frame.line = number_of(call, DW_AT_call_line);
    }
  }
  // Take the nearest symbol only if it covers the address: in a stripped file it may be another's.
  GElf_Off within = 0;
  GElf_Sym symbol{};
  const char* name =
      dwfl_module_addrinfo(module, frame.offset, &within, &symbol, nullptr, nullptr, nullptr);
  frame.function = within < symbol.st_size ? demangled(name) : "";
  frames.push_back(frame);
  return frames;
}

}  // namespace

Symbols::Module& Symbols::module_at(const std::string& path) {
  static constexpr Dwfl_Callbacks kCallbacks{.find_debuginfo = dwfl_standard_find_debuginfo};
  if (const auto found = modules_.find(path); found != modules_.end()) return found->second;
  if (modules_.size() == kMaxOpenModules) modules_.clear();
  Module& module = modules_[path];
  module.session = {dwfl_begin(&kCallbacks), dwfl_end};
  if (!module.session) return module;
  module.handle = dwfl_report_elf(module.session.get(), path.c_str(), path.c_str(), -1, 0, true);
  dwfl_report_end(module.session.get(), nullptr, nullptr);
  return module;
}

std::vector<Frame> Symbols::frames_of(const std::string& stack,
                                      bool (*is_skipped)(const std::string& module)) {
  std::vector<Frame> frames;
  for (size_t start = 0, end = 0; (end = stack.find(check::kFrameEnd, start)) != std::string::npos;
       start = end + check::kFrameEnd.size()) {
    Frame raw{};
    std::istringstream text(stack.substr(start, end - start));
    std::getline((text >> std::hex >> raw.offset).ignore(), raw.module, '\0');
    if (is_skipped && !frames.empty() && is_skipped(raw.module)) {
      frames.push_back(raw);
      continue;
    }
    Module& module = module_at(raw.module);
    std::vector<Frame>& found = module.known[raw.offset];
    if (found.empty()) found = look_up(module.handle, raw);
    frames.insert(frames.end(), found.begin(), found.end());
  }
  return frames;
}

}  // namespace hv::cli
