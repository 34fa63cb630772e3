// Prints traces as assembly, function by function. It needs objdump.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>

namespace hv::test {

class Listing {
 public:
  // The addresses are those of this process's libraries. They are printed as addresses in the
  // library's file, which is what addr2line takes.
  void print(std::span<const uintptr_t> addresses);

 private:
  struct Instruction {
    std::string function;
    std::string text;
  };
  using Disassembly = std::map<uintptr_t, Instruction>;

  static Disassembly disassemble(const std::string& path);
  Instruction find(uintptr_t address);

  std::map<std::string, Disassembly> libraries_;
};

}  // namespace hv::test
