#include "check/collector_client.hpp"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <bit>

#include "base/cluster_variables.hpp"
#include "check/stacks.hpp"
#include "os/clock.hpp"
#include "os/complain.hpp"
#include "os/format.hpp"
#include "os/process.hpp"
#include "os/unix_socket.hpp"

namespace hv::check {
namespace {

// Whoever reads the collector's output can hold the collector up, but not the program for ever.
constexpr int kTimeoutMs = 30'000;
constexpr size_t kLongestCommand = 4096;

bool becomes_ready(const os::Fd& socket, short event) {
  pollfd wanted{socket.get(), event, 0};
  return TEMP_FAILURE_RETRY(poll(&wanted, 1, kTimeoutMs)) > 0;
}

// Empty if the file cannot be read.
std::string start_of_file(const std::string& path, size_t most) {
  const os::Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text(most, '\0');
  text.resize(std::max<ssize_t>(read(file.get(), text.data(), most), 0));
  return text;
}

std::string command_line() {
  std::string words = start_of_file("/proc/self/cmdline", kLongestCommand);
  words.erase(words.find_last_not_of('\0') + 1);
  std::ranges::replace(words, '\0', ' ');
  return words;
}

// pytest's variable names the test that is running now, so it goes before the command's own name.
std::string test_name() {
  for (const char* variable : {"PYTEST_CURRENT_TEST", kTestVariable}) {
    if (const char* name = secure_getenv(variable))
      return std::string(std::string_view(name).substr(0, kLongestCommand));
  }
  return {};
}

}  // namespace

Finding from_this_process(Finding finding) {
  const os::NoCancel no_cancel;
  finding.pid = std::to_string(getpid());
  finding.process = process_name(getpid());
  finding.host = cluster_host();
  finding.command = command_line();
  finding.test = test_name();
  finding.time = std::to_string(os::ticks());
  return finding;
}

std::string process_name(pid_t pid) {
  const std::string name = start_of_file(os::format("/proc/{}/comm", os::id_in_proc(pid)), 64);
  if (!name.empty()) return name.substr(0, name.size() - 1);
  return pid == getpid() ? program_invocation_short_name : "ended";
}

// Takes its descriptors now, since a finding may be that the program has run out of them.
CollectorClient::CollectorClient(const Options& options) : options_(options) {
  if (options.needs_collector()) connect();
}

// Also after the program has closed our socket, as a daemon does. The collector then took the tally
// for final, so the process needs a new one.
void CollectorClient::connect() {
  make_tally();
  own_collector_ = false;
  socket_ = connect_to_collector(secure_getenv(kCollectorVariable));
  // Findings can wait for a collector until there is one to show, but a trace cannot.
  if (!socket_ && options_.trace) start_collector();
  deliver(from_this_process());
}

void CollectorClient::make_tally() {
  const size_t size = kPostMortemOffset + sizeof(PostMortem);
  tally_fd_ = os::Fd::uninherited(memfd_create("hostverbs-findings", MFD_CLOEXEC));
  if (ftruncate(tally_fd_.get(), static_cast<off_t>(size)) != 0) return;
  os::Mapping mapping = os::Mapping::shared(tally_fd_.get(), 0, size);
  if (!mapping) return;
  auto* made = reinterpret_cast<Tally*>(mappings_.emplace_back(std::move(mapping)).data());
  post_mortem.attach(*reinterpret_cast<PostMortem*>(mappings_.back().data() + kPostMortemOffset));
  tally_.store(made, std::memory_order_release);  // Pairs with tally().
}

void CollectorClient::note_open_device() {
  const std::lock_guard held(mutex_);
  if (socket_.lost() || tally_fd_.lost()) connect();
  if (!std::exchange(has_opened_device_, true)) count_up(tally().usage.processes);
}

void CollectorClient::send(Finding finding) {
  const os::NoCancel no_cancel;
  const int error = errno;
  finding = from_this_process(std::move(finding));
  const std::lock_guard held(mutex_);
  if (socket_.lost() || tally_fd_.lost()) connect();
  if (!deliver(finding)) {
    start_collector();
    if (!deliver(finding))
      os::complain("cannot start hostverbs-check, which shows findings", finding.message.c_str());
  }
  errno = error;
}

void CollectorClient::record(TraceRecord record) {
  Tally& shared = tally();
  if (&shared == &unshared_) return;
  record.time = os::ticks();
  const uint64_t place = count_up(shared.trace_records);
  TraceSlot& slot = (*reinterpret_cast<TraceRing*>(&shared + 1))[place % kMaxTraceRecords];
  // Release: a slot that shows a sequence number holds that whole record. Pairs with the pread in
  // the collector's Trace::read().
  std::atomic_ref(slot.sequence).store(0, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_release);
  const auto words = std::bit_cast<decltype(slot.record)>(record);
  for (size_t i = 0; i < words.size(); ++i)
    std::atomic_ref(slot.record[i]).store(words[i], std::memory_order_relaxed);
  std::atomic_ref(slot.sequence).store(place + 1, std::memory_order_release);
}

bool CollectorClient::deliver(const Finding& finding) {
  if (!socket_) return false;
  const std::string bytes = finding.encode();
  while (!os::send_message(socket_, std::as_bytes(std::span(bytes)), tally_fd_.get())) {
    if (errno != EAGAIN || !becomes_ready(socket_, POLLOUT)) return false;
  }
  return true;
}

// For a process that `hostverbs run` did not start, or whose collector is gone or out of reach.
void CollectorClient::start_collector() {
  socket_ = {};
  const std::optional<Module> library = module_at(reinterpret_cast<uintptr_t>(&command_line));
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
  // The child forks the real collector and exits, so the program's own wait() never meets it.
  TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
  socket_ = std::move(ours);
}

bool CollectorClient::finish(int exit_status) {
  if (exit_status == 0) count_up(tally().exited_well);
  const std::unique_lock held(mutex_, std::try_to_lock);
  if (!held || !own_collector_ || socket_.lost()) return false;
  shutdown(socket_.get(), SHUT_WR);
  // Only the collector can tell which errors are suppressed. It answers with a byte if any is left.
  std::byte answer{};
  return becomes_ready(socket_, POLLIN) && os::receive_message(socket_, {&answer, 1}) > 0;
}

}  // namespace hv::check
