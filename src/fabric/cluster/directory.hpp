// A cluster's directory, through which its processes find the hosts. The directory is in a tmpfs
// that is mounted nowhere and is the working directory of the cluster's init process. So it has the
// same path in every cluster, needs no variable to be found, and ends with the cluster.
//
//   hostfile          the hosts' names, one a line
//   environment       the cluster's HOSTVERBS_ variables, each ended by a zero byte
//   hosts/NAME/KIND   links to a host's namespaces. NAME may also be one of the host's addresses
//   uts:[INODE]       a link that holds the name of the host with that UTS namespace
//   findings          the socket of the checker's collector
#pragma once

#include <sched.h>

#include <array>
#include <filesystem>
#include <map>
#include <string>
#include <system_error>
#include <vector>

namespace hv::cluster {

constexpr const char* kInitDirectory = "/proc/1/cwd";
constexpr const char* kDirectoryName = "hostverbs-cluster";

// The namespaces that each host has to itself. With a shared IPC namespace, MPI libraries would
// take their peers for local ones, and bypass the network.
inline constexpr std::array kHostNamespaces{"net", "uts", "ipc", "mnt"};
constexpr int kHostCloneFlags = CLONE_NEWNET | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWNS;

// The path of an entry of the directory, for a process in the cluster.
std::filesystem::path path_of(std::string_view entry);

// The hosts of this process's cluster. Empty outside a cluster.
std::vector<std::string> host_names();
bool has_host(const std::string& name_or_address);
std::map<std::string, std::string> recorded_environment();

// Moves this process to a host, and keeps its working directory. Throws std::system_error.
void enter_host(const std::string& name_or_address);

// The host of the process with this folder in /proc, or "" if that process is in no cluster. The
// caller may be outside the cluster.
std::string host_of(const std::filesystem::path& process);

// Passes on the result of a system call, or throws its errno.
inline int require(long result, const std::string& step) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), step);
  return static_cast<int>(result);
}

}  // namespace hv::cluster
