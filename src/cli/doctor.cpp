#include "doctor.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iostream>
#include <vector>

#include "base/devices.hpp"
#include "os/format.hpp"
#include "os/segment.hpp"
#include "probes.hpp"

namespace hv::cli {
namespace {

// From best to worst. The worst grade of any check chooses the verdict.
enum class Grade { kOk, kLimited, kFailed };

// One line of the output, and the remedy that is printed below it.
struct Diagnosis {
  Grade grade;
  const char* subject;
  std::string seen;
  std::vector<std::string> advice;
};

Diagnosis judge(const char* subject, const Problem& problem, const char* benefit, Grade otherwise,
                std::vector<std::string> advice) {
  if (!problem) return {Grade::kOk, subject, benefit};
  return {otherwise, subject, *problem, std::move(advice)};
}

std::optional<uint64_t> soft_limit(decltype(RLIMIT_AS) resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return std::nullopt;
  return limit.rlim_cur;
}

Diagnosis memfd() {
  return judge("memfd", probe_memfd(), "processes can share queues", Grade::kFailed,
               {"Queues live in a memfd. Allow memfd_create in the sandbox's seccomp profile."});
}

Diagnosis abstract_sockets() {
  return judge("abstract sockets", probe_abstract_sockets(),
               "processes in this network namespace can find each other", Grade::kFailed,
               {"Processes find each other by abstract Unix socket names.",
                "Allow AF_UNIX sockets in the sandbox's seccomp, AppArmor or SELinux policy."});
}

Diagnosis file_size_limit() {
  const auto limit = soft_limit(RLIMIT_FSIZE);
  if (!limit || *limit >= os::kSegmentSize) return {Grade::kOk, "file size limit", "none"};
  return {Grade::kFailed,
          "file size limit",
          os::format("{} MiB", *limit >> 20),
          {"Each process keeps its queues in one sparse memfd of over 4 GiB.",
           "Only the pages in use take memory. Lift the limit with: ulimit -f unlimited"}};
}

Diagnosis address_space_limit() {
  const auto limit = soft_limit(RLIMIT_AS);
  if (!limit) return {Grade::kOk, "address space limit", "none"};
  return {probe_address_space(2 * os::kControlArea) ? Grade::kFailed : Grade::kLimited,
          "address space limit",
          os::format("{} MiB", *limit >> 20),
          {os::format("A process reserves {} GiB of addresses for itself, and for each peer.",
                      os::kControlArea >> 30),
           "Only the pages in use take memory. Lift the limit with: ulimit -v unlimited"}};
}

// Tests one way to a peer's memory. A refusal of the way's system call is the clearest explanation,
// so the device is tried only if that call works.
Problem try_way(Way way, const Problem& of_call, const Problem& of_device) {
  if (of_call) return of_call;
  return of_device ? "not tried, since the device does not work" : probe_device(way);
}

Diagnosis sibling_files(const Problem& of_device) {
  return judge("peers' files", try_way(Way::kMapped, probe_sibling_files(), of_device),
               "peers can map memory that is shareable", Grade::kLimited,
               {"Shareable memory is then reached as private memory is, which is slower.",
                "Mount /proc, and let the sandbox open /proc/PID/fd of this user's processes."});
}

Diagnosis sibling_access(const Problem& of_device) {
  return judge("process_vm_readv", try_way(Way::kPrivate, probe_sibling_access(), of_device),
               "peers can reach private memory with no help from its owner", Grade::kLimited,
               {"Reads and writes of private memory then need a thread of its owner, and wait",
                "while that process is stopped.",
                "Allow process_vm_readv and process_vm_writev in the sandbox's seccomp profile",
                "(in Docker: --cap-add SYS_PTRACE), and keep Yama's ptrace_scope below 2."});
}

Diagnosis yama() {
  int scope = 0;
  if (!(std::ifstream("/proc/sys/kernel/yama/ptrace_scope") >> scope)) {
    return {Grade::kOk, "Yama", "not in this kernel"};
  }
  const std::string seen = os::format("ptrace_scope is {}", scope);
  if (scope == 0) return {Grade::kOk, "Yama", seen};
  if (scope == 1) {
    return {Grade::kOk, "Yama",
            seen + "; the processes of one `hostverbs run` may trace each other"};
  }
  return {
      Grade::kLimited,
      "Yama",
      seen,
      {"This denies process_vm_readv to ordinary users, so the owner of private memory serves it.",
       scope == 2 ? "Lower it with: sudo sysctl kernel.yama.ptrace_scope=1"
                  : "Set kernel.yama.ptrace_scope=1 in /etc/sysctl.d, and reboot."}};
}

Diagnosis device(const Problem& problem) {
  return judge("device", problem, "two processes register memory, connect and send", Grade::kFailed,
               {"Mend any failure above first. Otherwise, install hostverbs again."});
}

Diagnosis other_users() {
  return {Grade::kOk, "other users", "their processes are reached by packets over a Unix socket"};
}

Diagnosis udp_port(const os::InterfaceAddress& gid) {
  return judge(
      "UDP port 4791", probe_udp_port(gid), "free, or shared with this user's processes",
      Grade::kLimited,
      {"Another user's process or Soft-RoCE has it, or the sandbox forbids it. Peers on this",
       "host do not need it. For others, pick another address with --address."});
}

Diagnosis receive_buffer() {
  constexpr uint64_t kEnough = 1 << 20;
  uint64_t most = 0;
  std::ifstream("/proc/sys/net/core/rmem_max") >> most;
  if (most == 0 || most >= kEnough) return {Grade::kOk, "socket buffers", "no small limit is set"};
  return {Grade::kLimited,
          "socket buffers",
          os::format("at most {} KiB", most >> 10),
          {"That limits what other hosts can have in flight, and so their bandwidth.",
           "Raise it with: sudo sysctl net.core.rmem_max=4194304"}};
}

Diagnosis first_gid(const Settings& settings, const os::InterfaceAddress& entry) {
  const char* origin = entry.address.is_loopback() ? "there is no IPv4 default route"
                                                   : "the default route's address";
  return {Grade::kOk, "GID 0",
          os::format("{} ({})", entry.address.text(),
                     settings.address || !settings.devices.empty() ? "as chosen" : origin)};
}

}  // namespace

bool doctor(const Settings& settings) {
  constexpr std::array kLabels{"ok", "limited", "FAILED"};
  constexpr std::array kVerdicts{
      "The device works here, with every fast path.",
      "The device works here, within the limits above.",
      "The device cannot work here until the failures above are mended."};
  const auto gid = require_host_address(describe_devices(settings, {}).front().address);
  const Problem of_device = probe_device(Way::kSend);
  const std::array findings{memfd(),
                            abstract_sockets(),
                            file_size_limit(),
                            address_space_limit(),
                            sibling_files(of_device),
                            sibling_access(of_device),
                            yama(),
                            other_users(),
                            device(of_device),
                            first_gid(settings, gid),
                            udp_port(gid),
                            receive_buffer()};

  Grade worst = Grade::kOk;
  for (const Diagnosis& finding : findings) {
    std::cout << os::format("{:<9}{:<21}{}\n", kLabels[static_cast<size_t>(finding.grade)],
                            finding.subject, finding.seen);
    for (const std::string& line : finding.advice) std::cout << os::format("{:<11}{}\n", "", line);
    worst = std::max(worst, finding.grade);
  }
  std::cout << '\n' << kVerdicts[static_cast<size_t>(worst)] << '\n';
  return worst != Grade::kFailed;
}

}  // namespace hv::cli
