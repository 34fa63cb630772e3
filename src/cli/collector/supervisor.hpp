// `hostverbs run` with a collector. Three processes take part:
//
// - The front is the process that the user started. It passes signals on, and gives the status.
// - The collector is the front's child, in a session of its own. It outlives a front that is
//   killed, so that the summary and the trace are still written, and it stays with a daemon.
// - The command is the collector's child, in the front's process group.
#pragma once

#include <span>

namespace hv::cli {

// Returns the exit status of the front, or in the collector that of the collector. Throws Failure.
int supervise(std::span<char*> command);

// For a process that has no such run around it, and whose socket is stdin.
int serve_standard_input();

}  // namespace hv::cli
