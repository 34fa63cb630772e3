#include "fabric/cluster/directory.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <fstream>

#include "os/fd.hpp"

namespace hv::cluster {
namespace {

std::vector<std::string> records_in(std::string_view entry, char end) {
  std::vector<std::string> records;
  std::ifstream file(path_of(entry));
  for (std::string record; std::getline(file, record, end);) records.push_back(record);
  return records;
}

}  // namespace

std::filesystem::path path_of(std::string_view entry) {
  return std::filesystem::path(kInitDirectory) / kDirectoryName / entry;
}

std::vector<std::string> host_names() { return records_in("hostfile", '\n'); }

bool has_host(const std::string& name_or_address) {
  return name_or_address.find('/') == std::string::npos &&
         access((path_of("hosts") / name_or_address / "net").c_str(), F_OK) == 0;
}

std::map<std::string, std::string> recorded_environment() {
  std::map<std::string, std::string> variables;
  for (const std::string& record : records_in("environment", '\0')) {
    const size_t equals = record.find('=');
    variables[record.substr(0, equals)] = record.substr(equals + 1);
  }
  return variables;
}

void enter_host(const std::string& name_or_address) {
  std::error_code no_path;
  const std::filesystem::path directory = std::filesystem::current_path(no_path);
  const os::Fd old_directory(open("/proc/self/cwd", O_PATH | O_CLOEXEC));
  // setns(2) refuses a mount namespace while another thread shares the root and working directory,
  // and a preloaded library may have started one, as ThreadSanitizer does.
  require(unshare(CLONE_FS), "unsharing the working directory");
  for (const char* kind : kHostNamespaces) {
    const std::string step = std::string("entering the host's namespace ") + kind;
    const std::filesystem::path path = path_of("hosts") / name_or_address / kind;
    const os::Fd handle(require(open(path.c_str(), O_RDONLY | O_CLOEXEC), step));
    require(setns(handle.get(), 0), step);
  }
  // Entering a mount namespace changes to its root. The descriptor serves where the path does not:
  // the directory has been removed, or one of its parents is closed to this user.
  if (chdir(directory.c_str()) != 0) {
    require(fchdir(old_directory.get()), "returning to the working directory");
  }
}

std::string host_of(const std::filesystem::path& process) {
  std::error_code absent;
  const std::filesystem::path uts = std::filesystem::read_symlink(process / "ns/uts", absent);
  return std::filesystem::read_symlink(process / "root" / path_of(uts.native()).relative_path(),
                                       absent);
}

}  // namespace hv::cluster
