#include "libraries.hpp"

#include <sys/auxv.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "failure.hpp"
#include "os/format.hpp"

namespace hv::cli {
namespace {

// Text that a path in LD_PRELOAD cannot contain, since that variable has no quoting. The loader
// splits the list at spaces and colons, and expands the dynamic string tokens: ld.so(8).
constexpr std::array kUnquotable{" ", ":", "${", "$LIB", "$ORIGIN", "$PLATFORM"};

std::filesystem::path installation_root() {
  std::error_code error;
  auto executable = std::filesystem::read_symlink("/proc/self/exe", error);
  // Without /proc, as in a chroot, use the path that was given to execve.
  if (error)
    executable = std::filesystem::canonical(reinterpret_cast<char*>(getauxval(AT_EXECFN)), error);
  if (error) {
    throw Failure(
        Exit::kInternal,
        os::format("cannot find this program's own file: {}; mount /proc", error.message()));
  }
  return executable.parent_path().parent_path();
}

}  // namespace

std::vector<std::filesystem::path> find_libraries() {
  const auto root = installation_root();
  for (const std::string_view text : kUnquotable) {
    if (root.native().find(text) == std::string::npos) continue;
    throw Failure(Exit::kInternal,
                  os::format("cannot preload from {:?}, as LD_PRELOAD cannot hold {:?}; move that "
                             "folder to a path without it",
                             root.native(), text));
  }

  std::vector<std::filesystem::path> paths;
  for (const std::string_view name : kLibraryNames) {
    const auto& path = paths.emplace_back(root / HOSTVERBS_PRIVATE_DIR / name);
    if (access(path.c_str(), R_OK) == 0) continue;
    const char* reason = std::strerror(errno);
    throw Failure(Exit::kInternal, os::format("cannot read {:?}: {}; keep bin/ and {}/ together",
                                              path.native(), reason, HOSTVERBS_PRIVATE_DIR));
  }
  return paths;
}

}  // namespace hv::cli
