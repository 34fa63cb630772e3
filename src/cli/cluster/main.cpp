// hostverbs-cluster HOSTS RAILS CMD...: makes a cluster for `hostverbs cluster`, and runs CMD on
// its first host. It is a program of its own, since loading libnl would delay every `hostverbs
// run`.
//
// This process stays outside, and stands in for CMD: it passes on signals, and ends as CMD does.
// Its child is init, process 1 of a new pid namespace, which holds the hosts and is CMD's parent.
// The kernel kills init when this process dies, and all of the cluster's processes when init does.
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "arguments.hpp"
#include "become.hpp"
#include "fabric/cluster/directory.hpp"
#include "fabric/cluster/hosts.hpp"
#include "fabric/cluster/privileges.hpp"
#include "fabric/mapped_page.hpp"
#include "signals.hpp"

namespace hv::cli {
namespace {

using cluster::require;

// Explains the failure of a step that needs namespaces.
template <class Step>
auto needing_namespaces(Step step) {
  try {
    return step();
  } catch (const std::system_error& error) {
    const int code = error.code().value();
    const char* remedy = "";
    if (code == ENOSPC) {
      remedy = ". Raise the limits in /proc/sys/user, such as user.max_user_namespaces";
    } else if (code == EPERM || code == EACCES || code == ENOSYS || code == EINVAL) {
      remedy =
          ". This system refuses user namespaces, or mounts in them. On Ubuntu: sudo sysctl "
          "kernel.apparmor_restrict_unprivileged_userns=0. In Docker: --security-opt with each of "
          "seccomp=unconfined, apparmor=unconfined and systempaths=unconfined";
    }
    throw Failure(Exit::kInternal,
                  os::format("cannot make the cluster: {}{}. Devices on 127.x addresses need no "
                             "namespaces: hostverbs run --device a=127.0.1.1 --device b=127.0.2.1",
                             error.what(), remedy));
  }
}

// Two processes' ends of a socket, on which one waits for the other.
std::pair<os::Fd, os::Fd> make_channel() {
  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "socketpair");
  return {os::Fd(ends[0]), os::Fd(ends[1])};
}

void tell(const os::Fd& channel, int number) {
  send(channel.get(), &number, sizeof number, MSG_NOSIGNAL);
}

// Nothing if the other end is closed first.
std::optional<int> hear(const os::Fd& channel) {
  int number = 0;
  const ssize_t size = TEMP_FAILURE_RETRY(recv(channel.get(), &number, sizeof number, 0));
  return size == sizeof number ? std::optional(number) : std::nullopt;
}

// Reaps every child until `child` ends, and returns its wait status.
template <class OnSignal>
int wait_for(pid_t child, const BlockedSignals& signals, OnSignal on_signal) {
  for (;;) {
    int status = 0;
    for (pid_t ended = 0; (ended = require(waitpid(-1, &status, WNOHANG), "waitpid")) != 0;) {
      if (ended == child) return status;
    }
    if (siginfo_t signal{}; sigwaitinfo(&signals.set(), &signal) > 0) on_signal(signal);
  }
}

// Empty unless this process's group is in the foreground of its terminal.
os::Fd open_own_terminal() {
  os::Fd terminal(open("/dev/tty", O_RDWR | O_NONBLOCK | O_CLOEXEC));
  return tcgetpgrp(terminal.get()) == getpgrp() ? std::move(terminal) : os::Fd();
}

// An interactive shell takes the terminal for a process group of its own, and cannot give it back:
// this process's group has no id in the cluster. The caller's next read would then stop the caller.
void take_back(const os::Fd& terminal) {
  const pid_t foreground = tcgetpgrp(terminal.get());
  if (foreground <= 0 || kill(-foreground, 0) == 0 || errno != ESRCH) return;
  signal(SIGTTOU, SIG_IGN);
  tcsetpgrp(terminal.get(), getpgrp());
}

int be_init(cluster::Topology topology, std::span<char*> command, const BlockedSignals& signals,
            const os::Fd& to_parent) {
  // The parent speaks once it has mapped the ids. If it dies before the prctl, it cannot speak.
  require(prctl(PR_SET_PDEATHSIG, SIGKILL), "prctl");
  tell(to_parent, 0);
  if (!hear(to_parent)) return static_cast<int>(Exit::kInternal);

  const os::Fd directory(require(open("/proc/self/cwd", O_PATH | O_CLOEXEC), "/proc/self/cwd"));
  const std::vector<os::Fd> hosts =
      needing_namespaces([&] { return cluster::make_hosts(topology); });

  const auto [to_program, to_init] = make_channel();
  const pid_t program = require(fork(), "fork");
  if (program == 0) {
    hear(to_init);  // Until init has dropped its capabilities, CMD could not enter other hosts.
    require(fchdir(directory.get()), "returning to the working directory");
    cluster::enter_host(cluster::host_name(1));
    cluster::pass_on_capabilities();
    signals.restore();
    become(command);
  }
  cluster::drop_capabilities();
  tell(to_program, 0);

  // The parent's signals are queued ones. Any other was for the process group, which CMD is in too.
  const int status = wait_for(program, signals, [&](const siginfo_t& signal) {
    if (signal.si_code == SI_QUEUE) kill(program, signal.si_signo);
  });
  // Process 1 cannot die of its own signal, so it cannot show this status by ending.
  tell(to_parent, status);
  return 0;
}

int run_cluster(std::span<char*> argv) {
  if (argv.size() < 4) throw Failure(Exit::kUsage, "this program is a part of `hostverbs cluster`");
  const cluster::Topology topology{number_between(argv[1], 1, cluster::Topology::kMaxHosts),
                                   number_between(argv[2], 1, cluster::Topology::kMaxRails)};
  const BlockedSignals signals;
  auto [to_init, to_parent] = make_channel();
  const pid_t init = needing_namespaces([] {
    // Without a stack, clone(2) returns twice, as fork does.
    constexpr long kFlags = CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWNET | SIGCHLD;
    return require(syscall(SYS_clone, kFlags, 0L, 0L, 0L, 0L), "making a user namespace");
  });
  if (init == 0) {
    to_init = {};
    const os::Fd& channel = to_parent;
    _exit(exit_status_of([&] { return be_init(topology, argv.subspan(3), signals, channel); }));
  }

  to_parent = {};
  // Otherwise `hostverbs link` would take the cluster's addresses for those of this process's
  // network.
  fabric::leave_run();
  const os::Fd terminal = open_own_terminal();
  hear(to_init);
  needing_namespaces([&] { cluster::map_ids(init); });
  tell(to_init, 0);
  // The kernel reports init's end only when every process of the cluster is gone.
  const int init_status = wait_for(init, signals, [&](const siginfo_t& signal) {
    if (is_for_child(signal.si_signo, signal.si_code)) sigqueue(init, signal.si_signo, {});
  });
  take_back(terminal);
  const int status = hear(to_init).value_or(init_status);
  if (WIFSIGNALED(status)) die_of(WTERMSIG(status));
  return WEXITSTATUS(status);
}

}  // namespace
}  // namespace hv::cli

int main(int argc, char** argv) {
  using namespace hv::cli;
  return exit_status_of([&] { return run_cluster({argv, static_cast<size_t>(argc)}); });
}
