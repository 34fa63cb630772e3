#include "check/reporter.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include "base/cluster_variables.hpp"
#include "check/reasons.hpp"
#include "os/complain.hpp"
#include "os/process.hpp"
#include "os/unix_socket.hpp"

namespace hv::check {
namespace {

// Past this many, a process's findings differ only by rule and level, which the rest has room for.
constexpr size_t kMaxDistinct = Tally().size() - 2 * kRules.size();
// A collector may be held up by whoever reads its output, but not the program for ever.
constexpr int kTimeoutMs = 30'000;

os::Fd connect_to_command() {
  const char* name = secure_getenv(kCollectorVariable);
  os::Fd socket = name ? os::connect_to(name) : os::Fd();
  return socket && os::is_our_user(os::credentials(socket)) ? std::move(socket) : os::Fd();
}

bool becomes_ready(const os::Fd& socket, short event) {
  pollfd wanted{socket.get(), event, 0};
  return TEMP_FAILURE_RETRY(poll(&wanted, 1, kTimeoutMs)) > 0;
}

}  // namespace

std::string process_name(pid_t pid) {
  const os::Fd file(
      open(fmt::format("/proc/{}/comm", os::id_in_proc(pid)).c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 64> name{};
  const ssize_t size = read(file.get(), name.data(), name.size());
  if (size > 0) return {name.data(), static_cast<size_t>(size - 1)};
  return pid == getpid() ? program_invocation_short_name : "ended";
}

std::string describe_process(pid_t pid) {
  const std::string host = cluster_host();
  return fmt::format("process {} ({}){}{}", pid, process_name(pid), host.empty() ? "" : " on ",
                     host);
}

// Takes its descriptors now, as a finding may be that the program has run out of them.
Reporter::Reporter(const Options& options) : options_(options) {
  if (!options.check) return;
  tally_fd_ = os::Fd::uninherited(memfd_create("hostverbs-findings", MFD_CLOEXEC));
  if (ftruncate(tally_fd_.get(), sizeof(Tally)) == 0) {
    tally_ = os::Mapping::shared(tally_fd_.get(), 0, sizeof(Tally));
  }
  socket_ = connect_to_command();
}

Level Reporter::level_of(const Cause& cause) const {
  const auto rule = static_cast<size_t>(cause.rule);
  return options_.levels.at(rule).value_or(cause.mild ? Level::kNote : kRules.at(rule).level);
}

std::optional<size_t> Reporter::count(const Cause& cause) {
  const std::lock_guard held(counting_);
  Key key{cause.rule, cause.mild, cause.site, cause.fault.reason, cause.fault.subject};
  if (slots_.size() >= kMaxDistinct && !slots_.contains(key))
    key = {cause.rule, cause.mild, 0, {}, nullptr};
  const auto [entry, added] = slots_.try_emplace(key, slots_.size());
  // Relaxed: only a count.
  if (tally_)
    reinterpret_cast<Tally*>(tally_.data())
        ->at(entry->second)
        .fetch_add(1, std::memory_order_relaxed);
  return added ? std::optional(entry->second) : std::nullopt;
}

void Reporter::send(const Cause& cause, size_t slot, Finding finding) {
  const os::NoCancel no_cancel;
  const int error = errno;
  const bool tombstone = level_of(cause) == Level::kError;
  finding.rule = kRules.at(static_cast<size_t>(cause.rule)).id;
  finding.level = tombstone ? "error" : "note";
  finding.reason = reason_id(cause.fault.reason);
  finding.identity = fmt::format("{} {} {} {} {}", finding.rule, finding.level, finding.reason,
                                 cause.fault.subject, stacks.text(cause.site));
  finding.pid = std::to_string(getpid());
  finding.process = process_name(getpid());
  finding.host = cluster_host();
  finding.slot = std::to_string(slot);
  const std::string bytes = finding.encode();

  const std::lock_guard held(sending_);
  errors_ |= tombstone;
  if (!deliver(bytes)) {
    start_collector();
    if (!deliver(bytes))
      os::complain("cannot start hostverbs-check, which shows findings", finding.message.c_str());
  }
  errno = error;
}

bool Reporter::deliver(const std::string& bytes) {
  // The program may have closed all descriptors since. Without the tally, repeats go uncounted.
  if (tally_fd_.lost()) tally_fd_ = {};
  if (socket_.lost()) {
    own_collector_ = false;
    socket_ = connect_to_command();
  }
  if (!socket_) return false;
  while (!os::send_message(socket_, std::as_bytes(std::span(bytes)), tally_fd_.get())) {
    if (errno != EAGAIN || !becomes_ready(socket_, POLLOUT)) return false;
  }
  return true;
}

// For a process that `hostverbs run` did not start, has outlived, or cannot hear.
void Reporter::start_collector() {
  socket_ = {};
  const std::optional<Module> library = module_at(reinterpret_cast<uintptr_t>(&connect_to_command));
  std::array<int, 2> ends{};
  if (!library ||
      socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends.data()) != 0) {
    return;
  }
  os::Fd ours = os::Fd::uninherited(ends[0]);
  const os::Fd theirs = os::Fd::uninherited(ends[1]);
  std::string command = library->name;
  command.replace(command.rfind('/') + 1, std::string::npos, kCollectorName);
  const std::array<char*, 2> arguments{command.data()};

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, theirs.get(), STDIN_FILENO);
  pid_t child = 0;
  own_collector_ =
      posix_spawn(&child, command.c_str(), &files, nullptr, arguments.data(), environ) == 0;
  posix_spawn_file_actions_destroy(&files);
  if (!own_collector_) return;
  // It leaves the work to a child of its own, so that the program has none that it does not know.
  TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
  socket_ = std::move(ours);
}

bool Reporter::finish() {
  const std::unique_lock held(sending_, std::try_to_lock);
  if (!held || !own_collector_ || socket_.lost()) return false;
  shutdown(socket_.get(), SHUT_WR);
  becomes_ready(socket_, POLLIN);
  return errors_;
}

}  // namespace hv::check
