// What /proc tells about a process.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace hv::test {

struct Mapping {
  uint64_t start;
  uint64_t end;
  std::string permissions;
  ino_t inode;
  std::string name;
};

struct Descriptor {
  std::string path;  // under /proc
  std::string target;
  ino_t inode;
};

std::string read_file(const std::string& path);
std::vector<Mapping> mappings_of(pid_t pid);
Mapping mapping_at(const void* address);
std::vector<Descriptor> descriptors_of(pid_t pid);
std::set<std::string> threads_of(pid_t pid);
// How often all its threads but the main one have left a processor.
uint64_t switches_of_other_threads(pid_t pid);
// Whether all its threads but the main one are asleep.
bool other_threads_sleep(pid_t pid);

inline bool is_memfd(const std::string& name) { return name.starts_with("/memfd:"); }

// The inodes of the memfds that the process has open or mapped.
std::set<ino_t> memfds_of(pid_t pid);
// The names to which the process's Unix sockets are bound; an abstract one starts with '@'.
std::set<std::string> socket_names_of(pid_t pid);
// Whether the two have no element in common.
bool disjoint(const std::set<ino_t>& some, const std::set<ino_t>& others);

// Returns once this process and `peer` have greeted each other, and their background threads rest.
// Connecting does not wait for a second socket's greeting, nor on the wire for any.
void await_greetings(pid_t peer);

}  // namespace hv::test
