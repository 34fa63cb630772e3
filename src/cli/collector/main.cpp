// hostverbs-check shows findings. Symbolizing is heavy work, and a program may crash or hang, so
// that is not done in the program.
//
//   hostverbs-check CMD...   for `hostverbs run`: runs CMD, and serves all of its processes
//   hostverbs-check          for the library: serves one process, whose socket is stdin
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <csignal>

#include "become.hpp"
#include "collector.hpp"
#include "os/random.hpp"
#include "os/unix_socket.hpp"
#include "signals.hpp"

namespace hv::cli {
namespace {

int must(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

// Once the program has its own copy of this process's state.
Log prepare_to_collect() {
  // libdw would ask servers on the network for debug information.
  unsetenv("DEBUGINFOD_URLS");
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  const char* report = std::getenv("HOSTVERBS_REPORT");
  Log log(report ? report : "");
  // The other end of a pipe must see the program close it.
  const os::Fd nothing(open("/dev/null", O_RDWR | O_CLOEXEC));
  dup2(nothing.get(), STDIN_FILENO);
  dup2(nothing.get(), STDOUT_FILENO);
  return log;
}

void pass_on_signals(const os::Fd& signals, pid_t program) {
  for (signalfd_siginfo signal{}; read(signals.get(), &signal, sizeof signal) > 0;) {
    // A signal that the program sends to its group reaches the program by itself.
    const auto sender = static_cast<pid_t>(signal.ssi_pid);
    const auto number = static_cast<int>(signal.ssi_signo);
    if (is_for_child(number, signal.ssi_code) && sender != program && sender != getpid()) {
      kill(program, number);
    }
  }
}

// `hostverbs cluster` chooses a path that all its hosts reach. A run inside that cluster finds the
// path taken, and gets a name of its own, as any other run does.
os::Fd open_listener() {
  if (const char* path = std::getenv(check::kCollectorVariable); path && path[0] == '/') {
    if (os::Fd listener = os::listen_on(path)) return listener;
  }
  const std::string name = fmt::format("hostverbs/findings/{:x}", os::random_bits());
  os::Fd listener = os::listen_on(name);
  must(listener.get(), "listen");
  must(setenv(check::kCollectorVariable, name.c_str(), 1), "setenv");
  return listener;
}

int supervise(std::span<char*> command) {
  os::Fd listener = open_listener();
  const BlockedSignals blocked;
  const os::Fd signals(must(signalfd(-1, &blocked.set(), SFD_NONBLOCK | SFD_CLOEXEC), "signalfd"));
  const pid_t supervisor = getpid();
  const pid_t program = must(fork(), "fork");
  if (program == 0) {
    // SIGKILL cannot be passed on.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != supervisor) raise(SIGKILL);
    blocked.restore();
    become(command);
  }

  Log log = prepare_to_collect();
  Collector collector(log, std::move(listener));
  int status = 0;
  while (must(waitpid(program, &status, WNOHANG), "waitpid") == 0) {
    collector.collect(signals.get());
    pass_on_signals(signals, program);
  }
  collector.finish();
  log.show_summary();
  if (WIFSIGNALED(status)) die_of(WTERMSIG(status));
  if (WEXITSTATUS(status) != 0) return WEXITSTATUS(status);
  if (log.count("error") > 0) return check::kErrorStatus;
  return log.report_is_whole() ? 0 : static_cast<int>(Exit::kInternal);
}

int serve_standard_input() {
  if (os::credentials(os::Fd(dup(STDIN_FILENO))).pid == 0) {
    throw Failure(Exit::kUsage, "this program is a part of `hostverbs run --check`");
  }
  // The library waits for this parent, so the program never sees a child that it did not make.
  if (must(fork(), "fork") != 0) return 0;
  const BlockedSignals blocked;
  closefrom(STDERR_FILENO + 1);
  // It stays open to the end, as the process waits for that at its exit.
  const os::Fd socket(dup(STDIN_FILENO));
  Log log = prepare_to_collect();
  Collector collector(log, {});
  collector.add(os::Fd(dup(socket.get())));
  collector.collect();
  log.show_summary();
  return 0;
}

}  // namespace
}  // namespace hv::cli

int main(int argc, char** argv) {
  using namespace hv::cli;
  return exit_status_of([&] {
    return argc > 1 ? supervise({argv + 1, static_cast<size_t>(argc - 1)}) : serve_standard_input();
  });
}
