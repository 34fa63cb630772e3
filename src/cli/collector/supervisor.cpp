#include "supervisor.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>

#include "become.hpp"
#include "check/words.hpp"
#include "collector.hpp"
#include "os/clock.hpp"
#include "os/random.hpp"
#include "os/unix_socket.hpp"
#include "signals.hpp"

namespace hv::cli {
namespace {

// How long the run waits for processes that outlive the command. Their errors still count for the
// exit status.
constexpr std::chrono::seconds kWaitForDescendants(1);

// The collector's last message to the front. Its first is the command's process id, and the front's
// messages are signals to pass on.
struct Verdict {
  int signal;  // That killed the command, or 0.
  int exit_status;
  bool collector_lives_on;
};

int must(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

template <class Message>
void send_value(const os::Fd& socket, const Message& message) {
  send(socket.get(), &message, sizeof message, MSG_NOSIGNAL);
}

// Nothing once the other end has closed.
template <class Message>
std::optional<Message> receive_value(const os::Fd& socket) {
  Message message{};
  const ssize_t size =
      os::receive_message(socket, std::as_writable_bytes(std::span<Message>(&message, 1)));
  return size == sizeof message ? std::optional(message) : std::nullopt;
}

bool is_readable(const os::Fd& socket) {
  pollfd wanted{socket.get(), POLLIN};
  return poll(&wanted, 1, 0) > 0;
}

// Fills each closed standard descriptor, so that none of our sockets gets its number and is then
// replaced. The command still finds the descriptor closed.
void reserve_standard_descriptors() {
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0) must(open("/dev/null", O_RDWR | O_CLOEXEC), "open");
  }
}

// Whoever is at the other end of a pipe must see the command close it.
void release_input_and_output(bool keeps_output = false) {
  const os::Fd nothing(open("/dev/null", O_RDWR | O_CLOEXEC));
  dup2(nothing.get(), STDIN_FILENO);
  if (!keeps_output) dup2(nothing.get(), STDOUT_FILENO);
}

// As /dev/stdout is.
bool is_our_output(const std::string& path) {
  struct stat named {};
  struct stat output {};
  return stat(path.c_str(), &named) == 0 && fstat(STDOUT_FILENO, &output) == 0 &&
         named.st_dev == output.st_dev && named.st_ino == output.st_ino;
}

// Those above stderr that lack FD_CLOEXEC. Call it before libdw opens files, which lack that too.
std::vector<os::Fd> inherited_descriptors() {
  std::vector<os::Fd> found;
  std::error_code no_proc;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", no_proc)) {
    const int fd = check::number_in<int>(entry.path().filename().string()).value_or(0);
    if (fd > STDERR_FILENO && fcntl(fd, F_GETFD) == 0) found.emplace_back(fd);
  }
  return found;
}

// Call it once the command has its own copy of this process's state.
void prepare_to_collect(const Settings& settings) {
  // libdw would ask servers on the network for debug information.
  unsetenv("DEBUGINFOD_URLS");
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  release_input_and_output(is_our_output(settings.report) || is_our_output(settings.trace));
}

os::Fd open_signals(const BlockedSignals& blocked) {
  return os::Fd(must(signalfd(-1, &blocked.set(), SFD_NONBLOCK | SFD_CLOEXEC), "signalfd"));
}

void pass_on_signals(const os::Fd& signals, pid_t command, const os::Fd& to_collector) {
  for (signalfd_siginfo signal{}; read(signals.get(), &signal, sizeof signal) > 0;) {
    // A signal that the command sends to its group reaches the command by itself.
    const auto sender = static_cast<pid_t>(signal.ssi_pid);
    const auto number = static_cast<int>(signal.ssi_signo);
    if (is_for_child(number, signal.ssi_code) && sender != command && sender != getpid())
      send_value(to_collector, number);
  }
}

int run_front(pid_t collector, const os::Fd& to_collector, const BlockedSignals& blocked) {
  release_input_and_output();
  const os::Fd signals = open_signals(blocked);
  std::optional<Verdict> verdict;
  if (const auto command = receive_value<pid_t>(to_collector)) {
    while (!is_readable(to_collector)) {
      std::array<pollfd, 2> watched{{{signals.get(), POLLIN}, {to_collector.get(), POLLIN}}};
      poll(watched.data(), watched.size(), -1);
      pass_on_signals(signals, *command, to_collector);
    }
    verdict = receive_value<Verdict>(to_collector);
  }
  int status = 0;
  if (!verdict || !verdict->collector_lives_on) waitpid(collector, &status, 0);
  // A collector that has exited without a verdict has said why.
  if (!verdict && WIFEXITED(status)) return WEXITSTATUS(status);
  if (!verdict) {
    throw Failure(Exit::kInternal, os::format("{} was killed by SIG{}", check::kCollectorName,
                                              sigabbrev_np(WTERMSIG(status))));
  }
  if (verdict->signal != 0) die_of(verdict->signal);
  return verdict->exit_status;
}

// The command, and all its descendants: as their subreaper we inherit those that it leaves behind.
class Descendants {
 public:
  Descendants(std::span<char*> command, const BlockedSignals& blocked)
      : signals_(open_signals(blocked)) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    const pid_t collector = getpid();
    if ((command_ = must(fork(), "fork")) != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != collector) raise(SIGKILL);
    blocked.restore();
    // The child must not run the collector's destructors.
    _exit(exit_status_of([&]() -> int { become(command); }));
  }

  [[nodiscard]] pid_t command() const { return command_; }
  // As waitpid gives it, once reap() has seen the command end.
  [[nodiscard]] std::optional<int> status() const { return status_; }
  // Becomes readable when there may be something to reap.
  [[nodiscard]] int fd() const { return signals_.get(); }

  // False once none is left.
  bool reap() {
    for (signalfd_siginfo signal{}; read(signals_.get(), &signal, sizeof signal) > 0;) {
    }
    pid_t ended = 0;
    for (int status = 0; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
      if (ended == command_ && !status_) status_ = status;
    }
    return ended == 0;
  }

 private:
  os::Fd signals_;
  pid_t command_ = 0;
  std::optional<int> status_;
};

// The sockets on which processes find the collector: see check::connect_to_collector().
class CollectorSockets {
 public:
  // `hostverbs cluster` passes a path that all its hosts reach. A run inside that cluster finds the
  // path taken, and gets a name of its own, as any other run does.
  explicit CollectorSockets(const std::string& inherited_name) {
    if (inherited_name.starts_with('/')) in_file_system_ = os::listen_on(inherited_name);
    if (in_file_system_) return;
    const std::string name = os::format("hostverbs-findings-{:x}", os::random_bits());
    abstract_ = os::listen_on(name);
    must(abstract_.get(), "listen");
    must(setenv(check::kCollectorVariable, name.c_str(), 1), "setenv");
    own_path_ = check::collector_path(name);
    const mode_t mask = umask(S_IRWXG | S_IRWXO);
    in_file_system_ = os::listen_on(own_path_);
    umask(mask);
  }
  ~CollectorSockets() {
    if (!serve_a_cluster()) unlink(own_path_.c_str());
  }
  CollectorSockets(const CollectorSockets&) = delete;
  CollectorSockets& operator=(const CollectorSockets&) = delete;

  [[nodiscard]] bool serve_a_cluster() const { return own_path_.empty(); }

  void give_to(Collector& collector) {
    if (abstract_) collector.listen_on(std::move(abstract_));
    if (in_file_system_) collector.listen_on(std::move(in_file_system_));
  }

 private:
  std::string own_path_;
  os::Fd abstract_;
  os::Fd in_file_system_;
};

// Where findings go after the front has exited. A terminal or a file stays our stderr. A pipe
// cannot, since its reader would wait for the daemon's end, so a new file takes its place.
class LateOutput {
 public:
  LateOutput() {
    struct stat stream {};
    if (fstat(STDERR_FILENO, &stream) != 0 ||
        (!S_ISFIFO(stream.st_mode) && !S_ISSOCK(stream.st_mode)))
      return;
    std::error_code no_folder;
    path_ = std::filesystem::temp_directory_path(no_folder) / "hostverbs-XXXXXX.log";
    file_ = os::Fd(mkostemps(path_.data(), 4, O_CLOEXEC));
  }

  [[nodiscard]] std::string place() const {
    return file_ ? "in " + check::printable(path_) : "here";
  }

  void begin() const {
    if (file_) dup2(file_.get(), STDERR_FILENO);
  }

  void discard() const {
    if (file_) unlink(path_.c_str());
  }

 private:
  std::string path_;
  os::Fd file_;
};

// A run within a checked run hides its processes from the outer collector, which must not take the
// device for unused.
void tell_outer_collector(const std::string& name, const check::Usage& usage) {
  const os::Fd socket = name.empty() ? os::Fd() : check::connect_to_collector(name.c_str());
  if (!socket) return;
  const check::Tally tally{.usage = usage};
  const os::Fd file(memfd_create("hostverbs-findings", MFD_CLOEXEC));
  if (write(file.get(), &tally, sizeof tally) != sizeof tally) return;
  const std::string greeting = check::Finding().encode();
  os::send_message(socket, std::as_bytes(std::span(greeting)), file.get());
}

Ending ending_of(int status) {
  const int exit_status = WIFEXITED(status) ? WEXITSTATUS(status) : 0;
  Ending ending{.failed = status != 0,
                .expects_device = exit_status != static_cast<int>(Exit::kCannotRun) &&
                                  exit_status != static_cast<int>(Exit::kNotFound)};
  if (WIFSIGNALED(status)) {
    const char* name = sigabbrev_np(WTERMSIG(status));
    ending.remarks.push_back(
        os::format("the command was killed by {}, so it was not checked to its end",
                   name ? os::format("SIG{}", name) : os::format("signal {}", WTERMSIG(status))));
  } else if (status != 0) {
    ending.remarks.push_back(os::format("the command failed with status {}", exit_status));
  }
  return ending;
}

Verdict verdict_on(int status, const Collector& collector, bool lives_on) {
  if (WIFSIGNALED(status)) return {WTERMSIG(status), 0, lives_on};
  if (status != 0) return {0, WEXITSTATUS(status), lives_on};
  if (collector.log().count("error") > 0) return {0, check::kErrorStatus, lives_on};
  return {0, collector.wrote_all_files() ? 0 : static_cast<int>(Exit::kInternal), lives_on};
}

void collect_until_command_ends(Collector& collector, Descendants& descendants, os::Fd& to_front) {
  for (descendants.reap(); !descendants.status(); descendants.reap()) {
    collector.collect({descendants.fd(), to_front.get()});
    if (!to_front || !is_readable(to_front)) continue;
    // The front passes on every signal but SIGKILL, which shows as its end.
    const std::optional<int> signal = receive_value<int>(to_front);
    if (!signal) to_front = {};
    kill(descendants.command(), signal.value_or(SIGKILL));
  }
  const os::Instant deadline = os::Clock::now() + kWaitForDescendants;
  for (os::Instant now; descendants.reap() && (now = os::Clock::now()) < deadline;) {
    collector.collect({descendants.fd()},
                      std::chrono::ceil<std::chrono::milliseconds>(deadline - now));
  }
}

void run_collector(std::span<char*> command, const BlockedSignals& blocked, os::Fd to_front) {
  const Settings settings = Settings::from_environment();
  Suppressions suppressions(settings.suppress);
  const char* variable = std::getenv(check::kCollectorVariable);
  const std::string outer_collector = variable ? variable : "";
  CollectorSockets sockets(outer_collector);
  Descendants descendants(command, blocked);
  setsid();
  send_value(to_front, descendants.command());

  prepare_to_collect(settings);
  std::vector<os::Fd> inherited = inherited_descriptors();
  Collector collector(settings, std::move(suppressions));
  sockets.give_to(collector);
  collect_until_command_ends(collector, descendants, to_front);
  const int status = *descendants.status();
  // A cluster ends all its processes when the front exits.
  if (!descendants.reap() || sockets.serve_a_cluster()) {
    collector.stop_listening();
    collector.conclude(ending_of(status));
    tell_outer_collector(outer_collector, collector.usage());
    return send_value(to_front, verdict_on(status, collector, false));
  }

  const LateOutput late_output;
  Ending so_far = ending_of(status);
  so_far.lives_on = true;
  so_far.remarks.push_back("the command left processes running; their findings will follow " +
                           late_output.place());
  collector.conclude(so_far);
  tell_outer_collector(outer_collector, collector.usage());
  late_output.begin();
  inherited.clear();  // A reader of any of those must not wait for the daemon either.
  send_value(to_front, verdict_on(status, collector, true));

  const auto findings = [&] {
    return collector.log().count("error") + collector.log().count("note");
  };
  const uint64_t findings_before = findings();
  while (descendants.reap()) collector.collect({descendants.fd()});
  collector.stop_listening();
  collector.conclude({.expects_device = true, .remarks = {"the command's last process has ended"}});
  if (findings() == findings_before) late_output.discard();
}

}  // namespace

int supervise(std::span<char*> command) {
  reserve_standard_descriptors();
  std::array<int, 2> ends{};
  must(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "socketpair");
  os::Fd to_collector(ends[0]);
  os::Fd to_front(ends[1]);
  const BlockedSignals blocked;
  if (const pid_t collector = must(fork(), "fork"); collector != 0) {
    to_front = {};
    return run_front(collector, to_collector, blocked);
  }
  to_collector = {};
  run_collector(command, blocked, std::move(to_front));
  return 0;
}

int serve_standard_input() {
  const pid_t served = os::credentials(os::Fd(dup(STDIN_FILENO))).pid;
  if (served == 0) throw Failure(Exit::kUsage, "this program is a part of `hostverbs run --check`");
  // The library waits for this parent, so the program never sees a child that it did not make.
  if (must(fork(), "fork") != 0) return 0;
  const BlockedSignals blocked;
  closefrom(STDERR_FILENO + 1);
  reserve_standard_descriptors();
  // This copy stays open to the end, since the process waits at its exit for it to close.
  const os::Fd socket(dup(STDIN_FILENO));

  Settings settings = Settings::from_environment();
  prepare_to_collect(settings);
  // Other processes have the same variable, and collectors of their own.
  if (!settings.trace.empty()) settings.trace += os::format(".{}", served);
  Suppressions suppressions;
  // A bad file gets its message, and must not cost the findings.
  exit_status_of([&] { return suppressions = Suppressions(settings.suppress), 0; });
  Collector collector(settings, std::move(suppressions));
  collector.add(os::Fd(dup(socket.get())));
  while (collector.has_sources()) collector.collect();
  collector.conclude({.failed = !collector.all_exited_well()});
  if (collector.log().count("error") > 0) send_value(socket, true);
  return 0;
}

}  // namespace hv::cli
