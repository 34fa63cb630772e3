#include "os/process.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>

#include "os/format.hpp"
#include "os/thread.hpp"

namespace hv::os {
namespace {

using Text = std::array<char, 128>;

template <class... Arguments>
Text text_of(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  Text text{};
  fmt::format_to_n(text.data(), text.size() - 1, format, std::forward<Arguments>(arguments)...);
  return text;
}

// Empty if the file cannot be read.
Text start_of(const Text& path) {
  Text text{};
  const Fd file(open(path.data(), O_RDONLY | O_CLOEXEC));
  return read(file.get(), text.data(), text.size() - 1) > 0 ? text : Text{};
}

struct Stat {
  char state = '?';
  pid_t parent = 0;
};

Stat stat_in(const Text& path) {
  // The name before these fields may itself contain parentheses.
  const Text line = start_of(path);
  Stat stat;
  if (const char* fields = std::strrchr(line.data(), ')'))
    std::sscanf(fields, ") %c %d", &stat.state, &stat.parent);
  return stat;
}

// A task's ids, from that in /proc's pid namespace down to that in its own.
struct Ids {
  std::array<pid_t, 33> at_level{};  // Namespaces nest 32 deep.
  size_t count = 0;
};

// The ids on one line of a task's status, or of a pidfd's fdinfo. Nothing if the file cannot be
// read.
std::optional<Ids> ids_in(const Text& path, std::string_view field = "NSpid:") {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.data(), "re"), std::fclose);
  if (!file) return std::nullopt;
  Ids ids;
  for (std::array<char, 512> line; std::fgets(line.data(), line.size(), file.get());) {
    if (!std::string_view(line.data()).starts_with(field)) continue;
    char* next = &line[field.size()];
    for (long id = 0; ids.count < ids.at_level.size() && (id = std::strtol(next, &next, 10)) > 0;)
      ids.at_level[ids.count++] = static_cast<pid_t>(id);
    break;
  }
  return ids;
}

// A pidfd (Linux 5.3) shows its process's id in the namespace of the /proc that it is read from.
pid_t leader_in_proc(pid_t process) {
  const bool ours = process == getpid();
  const Fd handle(ours ? -1 : static_cast<int>(syscall(SYS_pidfd_open, process, 0)));
  const Text file =
      ours ? text_of("/proc/self/status") : text_of("/proc/thread-self/fdinfo/{}", handle.get());
  return ids_in(file, "Pid:").value_or(Ids()).at_level[0];
}

// This and all_threads() take the id that a process has in /proc.
bool thread_is_stopped(pid_t process, const char* thread) {
  const char state = stat_in(text_of("/proc/{}/task/{}/stat", process, thread)).state;
  if (std::strchr("TtZX", state)) return true;
  if (state != 'S' && state != 'D') return false;
  // The cgroup freezer has no state letter of its own.
  constexpr std::array<std::string_view, 5> kAtRest{"do_freezer_trap", "get_signal",
                                                    "__refrigerator", "ep_poll", "do_epoll_wait"};
  const Text function = start_of(text_of("/proc/{}/task/{}/wchan", process, thread));
  return std::ranges::any_of(kAtRest, [&](std::string_view name) {
    return std::string_view(function.data()).starts_with(name);
  });
}

// False also if the threads cannot be listed.
template <class Holds>
bool all_threads(pid_t process, Holds holds) {
  const NoCancel no_cancel;
  const std::unique_ptr<DIR, int (*)(DIR*)> threads(
      opendir(text_of("/proc/{}/task", process).data()), closedir);
  if (!threads) return false;
  while (const dirent* thread = readdir(threads.get())) {
    if (thread->d_name[0] != '.' && !holds(thread->d_name)) return false;
  }
  return true;
}

}  // namespace

pid_t id_in_proc(pid_t process, pid_t thread) {
  const NoCancel no_cancel;
  const std::optional<Ids> ours = ids_in(text_of("/proc/thread-self/status"));
  if (!ours) return 0;
  if (ours->count <= 1 || thread == 0) return thread;
  const pid_t leader = leader_in_proc(process);
  pid_t found = 0;
  all_threads(leader, [&](const char* name) {
    const auto ids = ids_in(text_of("/proc/{}/task/{}/status", leader, name));
    if (ids && ids->at_level[ours->count - 1] == thread) found = ids->at_level[0];
    return found == 0;
  });
  return found;
}

Fd open_memory(pid_t id) {
  const NoCancel no_cancel;
  return Fd::uninherited(open(text_of("/proc/{}/mem", id).data(), O_RDWR | O_CLOEXEC));
}

bool is_stopped(pid_t process) {
  const pid_t shown = id_in_proc(process);
  return all_threads(shown, [&](const char* thread) { return thread_is_stopped(shown, thread); });
}

std::optional<uint64_t> stopped_within(pid_t process, uint64_t first, uint64_t last) {
  std::optional<uint64_t> found;
  const pid_t shown = id_in_proc(process);
  all_threads(shown, [&](const char* thread) {
    // Outside a system call the file has -1, the stack pointer and the program counter: proc(5).
    const Text line = start_of(text_of("/proc/{}/task/{}/syscall", shown, thread));
    uint64_t counter = 0;
    if (std::sscanf(line.data(), "-1 %*x %" SCNx64, &counter) == 1 && counter >= first &&
        counter <= last)
      found = counter;
    return !found;
  });
  return found;
}

unsigned count_living_threads() {
  const NoCancel no_cancel;
  // One read, where a listing of the threads could miss some that come and go.
  std::array<char, 512> line{};
  const Fd file(open("/proc/self/stat", O_RDONLY | O_CLOEXEC));
  const char* fields =
      read(file.get(), line.data(), line.size() - 1) > 0 ? std::strrchr(line.data(), ')') : nullptr;
  char state = 0;
  unsigned count = 0;
  // The state is field 3 in proc(5), and num_threads is field 20.
  constexpr const char* kFormat =
      ") %c %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %u";
  if (!fields || std::sscanf(fields, kFormat, &state, &count) != 2) return 0;
  return count - (state == 'Z' ? 1 : 0);
}

pid_t run_pid() {
  const char* text = secure_getenv(kRunVariable);
  pid_t pid = 0;
  if (text) std::from_chars(text, text + std::strlen(text), pid);
  return pid;
}

bool is_ancestor(pid_t process) {
  const NoCancel no_cancel;
  if (process == getpid()) return true;
  const pid_t wanted = id_in_proc(process);
  pid_t next = id_in_proc(getpid());
  for (int depth = 0; depth < 1024 && next > 0 && next != wanted; ++depth) {
    next = stat_in(text_of("/proc/{}/stat", next)).parent;
  }
  return next > 0 && next == wanted;
}

bool has_processor_to_spare() {
  const NoCancel no_cancel;
  // Not our affinity mask, since the count of threads is the whole host's.
  static const int processors = get_nprocs();
  int running = 0;
  return std::sscanf(start_of(text_of("/proc/loadavg")).data(), "%*s %*s %*s %d", &running) == 1 &&
         running <= processors;
}

}  // namespace hv::os
