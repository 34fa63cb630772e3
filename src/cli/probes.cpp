#include "probes.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <functional>
#include <memory>
#include <random>
#include <system_error>

#include "base/limits.hpp"
#include "base/settings.hpp"
#include "environment.hpp"
#include "libraries.hpp"
#include "os/format.hpp"
#include "os/process.hpp"
#include "os/unix_socket.hpp"

namespace hv::cli {
namespace {

constexpr unsigned kTrialSeconds = 20;
constexpr size_t kMessageSize = 1024;

void require(bool passed, const char* step) {
  if (!passed) throw std::system_error(errno, std::generic_category(), step);
}

void* map(size_t size, int protection, int flags, int fd = -1) {
  void* address = mmap(nullptr, size, protection, flags, fd, 0);
  require(address != MAP_FAILED, "mmap");
  return address;
}

// Runs `trial` in a child process. A trial fails by throwing, and need release nothing, since its
// process ends with it.
Problem in_child(const std::function<void()>& trial) {
  const auto unmap = [](char* address) { munmap(address, kMessageSize); };
  const std::unique_ptr<char, decltype(unmap)> message(
      static_cast<char*>(map(kMessageSize, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS)));

  // An inherited SIG_IGN would discard the child's status.
  std::signal(SIGCHLD, SIG_DFL);
  const pid_t child = fork();
  require(child >= 0, "fork");
  if (child == 0) {
    alarm(kTrialSeconds);
    try {
      trial();
      _exit(0);
    } catch (const std::exception& error) {
      std::strncpy(message.get(), error.what(), kMessageSize - 1);
      _exit(1);
    }
  }

  int status = 0;
  require(waitpid(child, &status, 0) == child, "waitpid");
  if (WIFSIGNALED(status)) return os::format("killed by SIG{}", sigabbrev_np(WTERMSIG(status)));
  if (WEXITSTATUS(status) != 0) return message.get();
  return std::nullopt;
}

// Starts a child that lets the caller's descendants trace it, as the library does under Yama. The
// child lives until the caller exits.
pid_t start_target() {
  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0, "socketpair");
  const pid_t target = fork();
  require(target >= 0, "fork");
  char byte = 0;
  if (target == 0) {
    close(ends[0]);
    prctl(PR_SET_PTRACER, getppid());  // Fails without Yama, where it is not needed.
    _exit(write(ends[1], &byte, 1) == 1 && read(ends[1], &byte, 1) == 0 ? 0 : 1);
  }
  close(ends[1]);
  if (read(ends[0], &byte, 1) != 1) throw std::runtime_error("prctl(PR_SET_PTRACER) is fatal");
  return target;
}

// Executes hostverbs-trial on the device. It tests the machine, so the user's settings are unset.
[[noreturn]] void become_trial(const char* way) {
  const std::filesystem::path program = find_helper("hostverbs-trial");
  for (const Setting& setting : all_settings()) unsetenv(setting.variable);
  set_variables(loader_variables());
  set_variables({{os::kRunVariable, std::to_string(getpid())}, {"HOSTVERBS_ADDRESS", "127.0.0.1"}});
  execl(program.c_str(), program.c_str(), way, nullptr);
  throw std::system_error(errno, std::generic_category(), program);
}

// The first line in the pipe, or "". An error from the library precedes the trial's own, and is the
// more precise.
std::string first_line_of(int pipe) {
  std::array<char, kMessageSize> text{};
  const ssize_t size = read(pipe, text.data(), text.size());
  const std::string_view said(text.data(), std::max<ssize_t>(size, 0));
  return std::string(said.substr(0, said.find('\n')));
}

}  // namespace

Problem probe_memfd() {
  return in_child([] {
    const int fd = memfd_create("hostverbs-doctor", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    require(fd >= 0, "memfd_create");
    require(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0, "F_ADD_SEALS");
    map(1, PROT_READ | PROT_WRITE, MAP_SHARED, fd);
  });
}

Problem probe_address_space(uint64_t bytes) {
  return in_child([bytes] { map(bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE); });
}

Problem probe_abstract_sockets() {
  return in_child([] {
    const std::string name = os::format("hostverbs-doctor/{:x}", std::random_device()());
    const os::Fd listener = os::listen_on(name);
    require(static_cast<bool>(listener), "listen");
    const os::Fd caller = os::connect_to(name);
    require(static_cast<bool>(caller), "connect");
    require(os::credentials(caller).uid == geteuid(), "SO_PEERCRED");
  });
}

Problem probe_sibling_files() {
  return in_child([] {
    const int fd = memfd_create("hostverbs-doctor", MFD_CLOEXEC);
    require(fd >= 0, "memfd_create");
    const pid_t target = start_target();
    const std::string path = os::format("/proc/{}/fd/{}", os::id_in_proc(target), fd);
    require(open(path.c_str(), O_RDWR) >= 0, "/proc/PID/fd");
  });
}

// Tests access between siblings, because Yama lets a parent reach its child even where two peers
// cannot reach each other.
Problem probe_sibling_access() {
  return in_child([] {
    char byte = 0;  // Both children inherit this variable at the same address.
    const iovec span{&byte, 1};
    const pid_t target = start_target();
    const Problem problem = in_child([&] {
      require(process_vm_readv(target, &span, 1, &span, 1, 0) == 1, "process_vm_readv");
      require(process_vm_writev(target, &span, 1, &span, 1, 0) == 1, "process_vm_writev");
    });
    kill(target, SIGKILL);
    waitpid(target, nullptr, 0);
    if (problem) throw std::runtime_error(*problem);
  });
}

Problem probe_udp_port(const os::InterfaceAddress& gid) {
  return in_child([&] {
    const int fd = socket(gid.address.is_v4() ? AF_INET : AF_INET6, SOCK_DGRAM, 0);
    const int on = 1;
    require(fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEPORT, &on, sizeof on) == 0, "socket");
    const sockaddr_storage name = gid.name_of(gid.address, kRocePort);
    require(bind(fd, reinterpret_cast<const sockaddr*>(&name), sizeof name) == 0, "bind");
  });
}

Problem probe_device(Way way) {
  constexpr std::array kNames{"send", "mapped", "private"};
  std::array<int, 2> ends{};
  require(pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) == 0, "pipe2");
  const os::Fd reading(ends[0]);
  const os::Fd writing(ends[1]);
  const Problem problem = in_child([&] {
    require(dup2(writing.get(), STDERR_FILENO) >= 0, "dup2");
    become_trial(kNames.at(static_cast<size_t>(way)));
  });
  if (!problem) return std::nullopt;
  const std::string said = first_line_of(reading.get());
  return said.empty() ? *problem : said;
}

}  // namespace hv::cli
