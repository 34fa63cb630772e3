// Turns the addresses of a stack into functions, files and lines.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

struct Dwfl;
struct Dwfl_Module;

namespace hv::cli {

// `function` is empty without symbols, and `file` without debug information.
struct Frame {
  std::string function;
  std::string file;
  uint64_t line = 0;
  std::string module;
  uint64_t offset = 0;
};

// Reads ELF and DWARF with libdw, and remembers the frames of each address.
class Symbols {
 public:
  // `stack` is as in check::Detail. The innermost frame comes first, and inlined calls have frames.
  // A caller's frame in a module that `is_skipped` names gets only its module and offset.
  std::vector<Frame> frames_of(const std::string& stack,
                               bool (*is_skipped)(const std::string& module) = nullptr);

 private:
  struct Module {
    std::shared_ptr<Dwfl> session;
    Dwfl_Module* handle = nullptr;
    std::map<uint64_t, std::vector<Frame>> known;
  };

  Module& module_at(const std::string& path);

  std::map<std::string, Module> modules_;
};

}  // namespace hv::cli
