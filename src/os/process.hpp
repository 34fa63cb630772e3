// What /proc says of processes and processors. No call throws, or is a cancellation point.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>

#include "os/fd.hpp"

namespace hv::os {

// `hostverbs run` sets this to the id of the process that it starts.
constexpr const char* kRunVariable = "HOSTVERBS_RUN_PID";
// That id, or 0 if this process is of no run.
pid_t run_pid();

// The number by which /proc knows a thread of a process, or 0 if it does not. The arguments, like
// all other ids here, are those of our pid namespace, whereas /proc may be an ancestor namespace's,
// as after `unshare -pf`.
pid_t id_in_proc(pid_t process, pid_t thread);
inline pid_t id_in_proc(pid_t process) { return id_in_proc(process, process); }

// /proc/ID/mem, for reading and writing; empty with errno if that fails. `id` is from id_in_proc().
// The file stays bound to the address space that has this id now.
Fd open_memory(pid_t id);

// True if each thread of the process was seen to be stopped, frozen, or asleep in epoll. Such a
// thread is inside no copy, and sees all that the caller wrote before when it next runs.
bool is_stopped(pid_t process);

// The program counter of a stopped thread of the process, if that lies from `first` to `last`.
// Gives nothing also if we may not trace the process.
std::optional<uint64_t> stopped_within(pid_t process, uint64_t first, uint64_t last);

// How many threads this process has, without a main thread that has ended. 0 if /proc cannot be
// read.
unsigned count_living_threads();

// True for this process, its parent, its parent's parent, and so on.
bool is_ancestor(pid_t process);

// True if no more threads of the host want to run, the caller included, than it has processors.
bool has_processor_to_spare();

}  // namespace hv::os
