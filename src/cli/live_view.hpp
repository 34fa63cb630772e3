// `hostverbs ps` and `hostverbs top`.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>

namespace hv::cli {

// `run` limits both to the processes of the run that has this process id.
void show_processes(std::optional<pid_t> run, bool json);
// Shows `count` views, or goes on until it is interrupted. Throws Failure.
void watch_processes(std::optional<pid_t> run, double interval_seconds,
                     std::optional<uint64_t> count);

}  // namespace hv::cli
