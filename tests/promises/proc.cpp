#include "promises/proc.hpp"

#include <dirent.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>

#include "support/buffer.hpp"
#include "support/failure.hpp"
#include "support/wait.hpp"

namespace hv::test {
namespace {

std::string folder_of(pid_t pid) { return "/proc/" + std::to_string(pid); }

std::set<std::string> numbered_entries(const std::string& folder) {
  DIR* listing = opendir(folder.c_str());
  require(listing != nullptr, folder.c_str());
  std::set<std::string> paths;
  while (const dirent* entry = readdir(listing)) {
    if (entry->d_name[0] != '.') paths.insert(folder + "/" + entry->d_name);
  }
  closedir(listing);
  return paths;
}

// The status file of each thread but the main one.
std::vector<std::string> statuses_of_other_threads(pid_t pid) {
  std::vector<std::string> statuses;
  for (const std::string& thread : threads_of(pid)) {
    if (!thread.ends_with("/" + std::to_string(pid)))
      statuses.push_back(read_file(thread + "/status"));
  }
  return statuses;
}

}  // namespace

std::string read_file(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

std::vector<Mapping> mappings_of(pid_t pid) {
  std::vector<Mapping> mappings;
  std::istringstream lines(read_file(folder_of(pid) + "/maps"));
  for (std::string line; std::getline(lines, line);) {
    Mapping& mapping = mappings.emplace_back();
    std::istringstream fields(line);
    char dash = 0;
    std::string skipped;
    fields >> std::hex >> mapping.start >> dash >> mapping.end >> mapping.permissions >> skipped >>
        skipped >> std::dec >> mapping.inode >> mapping.name;
  }
  return mappings;
}

Mapping mapping_at(const void* address) {
  for (const Mapping& mapping : mappings_of(getpid())) {
    if (mapping.start <= address_of(address) && address_of(address) < mapping.end) return mapping;
  }
  return {};
}

std::vector<Descriptor> descriptors_of(pid_t pid) {
  std::vector<Descriptor> descriptors;
  for (const std::string& path : numbered_entries(folder_of(pid) + "/fd")) {
    std::array<char, 256> target{};
    struct stat status {};
    // It may have been closed meanwhile, as the listing's own has.
    if (readlink(path.c_str(), target.data(), target.size() - 1) < 0) continue;
    if (stat(path.c_str(), &status) != 0) continue;
    descriptors.push_back({path, target.data(), status.st_ino});
  }
  return descriptors;
}

std::set<std::string> threads_of(pid_t pid) { return numbered_entries(folder_of(pid) + "/task"); }

uint64_t switches_of_other_threads(pid_t pid) {
  uint64_t switches = 0;
  for (const std::string& status : statuses_of_other_threads(pid)) {
    std::istringstream words(status);
    for (std::string word; words >> word;) {
      if (word.ends_with("ctxt_switches:") && words >> word) switches += std::stoull(word);
    }
  }
  return switches;
}

bool other_threads_sleep(pid_t pid) {
  return std::ranges::all_of(statuses_of_other_threads(pid), [](const std::string& status) {
    return status.find("\nState:\tS") != std::string::npos;
  });
}

std::set<ino_t> memfds_of(pid_t pid) {
  std::set<ino_t> inodes;
  for (const Mapping& mapping : mappings_of(pid)) {
    if (is_memfd(mapping.name)) inodes.insert(mapping.inode);
  }
  for (const Descriptor& descriptor : descriptors_of(pid)) {
    if (is_memfd(descriptor.target)) inodes.insert(descriptor.inode);
  }
  return inodes;
}

std::set<std::string> socket_names_of(pid_t pid) {
  std::set<std::string> sockets;
  for (const Descriptor& descriptor : descriptors_of(pid)) sockets.insert(descriptor.target);
  std::set<std::string> names;
  std::istringstream lines(read_file("/proc/net/unix"));
  for (std::string line; std::getline(lines, line);) {
    std::istringstream fields(line);
    std::string inode;
    std::string name;
    for (int column = 0; column < 7; ++column) fields >> inode;
    if (fields >> name && sockets.contains("socket:[" + inode + "]")) names.insert(name);
  }
  return names;
}

bool disjoint(const std::set<ino_t>& some, const std::set<ino_t>& others) {
  for (const ino_t inode : some) {
    if (others.contains(inode)) return false;
  }
  return true;
}

void await_greetings(pid_t peer) {
  // The two take turns, so neither may have run while the other was looked at.
  const auto switches = [&] {
    return switches_of_other_threads(getpid()) + switches_of_other_threads(peer);
  };
  require(eventually([&] {
            const uint64_t before = switches();
            return !disjoint(memfds_of(getpid()), memfds_of(peer)) && other_threads_sleep(peer) &&
                   other_threads_sleep(getpid()) && switches() == before;
          }),
          "awaiting the greetings");
}

}  // namespace hv::test
