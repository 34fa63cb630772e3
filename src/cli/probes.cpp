#include "probes.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <infiniband/verbs.h>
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

#include "libraries.hpp"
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

// A trial throws to fail. It need release nothing, as its process ends with it.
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
  if (WIFSIGNALED(status)) return fmt::format("killed by SIG{}", sigabbrev_np(WTERMSIG(status)));
  if (WEXITSTATUS(status) != 0) return message.get();
  return std::nullopt;
}

// Starts a process that lets this one's descendants trace it, as the library does, and that lives
// until this one exits.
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

template <typename Function>
Function* find_symbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) throw std::runtime_error(dlerror());
  return reinterpret_cast<Function*>(symbol);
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
    const std::string name = fmt::format("hostverbs-doctor/{:x}", std::random_device()());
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
    require(open(fmt::format("/proc/{}/fd/{}", target, fd).c_str(), O_RDWR) >= 0, "/proc/PID/fd");
  });
}

// Siblings, because Yama lets a parent reach its child even where two peers cannot meet.
Problem probe_sibling_access() {
  return in_child([] {
    char byte = 0;  // At this address in both children.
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
    const sockaddr_storage name = gid.roce_port_of(gid.address);
    require(bind(fd, reinterpret_cast<const sockaddr*>(&name), sizeof name) == 0, "bind");
  });
}

Problem probe_device() {
  return in_child([] {
    void* library = dlopen(find_libraries().front().c_str(), RTLD_NOW);
    if (library == nullptr) throw std::runtime_error(dlerror());
    ibv_device** devices =
        find_symbol<decltype(ibv_get_device_list)>(library, "ibv_get_device_list")(nullptr);
    require(devices != nullptr, "ibv_get_device_list");
    if (devices[0] == nullptr) throw std::runtime_error("the library lists no device");
    require(find_symbol<decltype(ibv_open_device)>(library, "ibv_open_device")(*devices) != nullptr,
            "ibv_open_device");
  });
}

}  // namespace hv::cli
