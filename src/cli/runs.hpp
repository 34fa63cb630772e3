// The runs and clusters of this user, as /proc shows them, for `hostverbs link`.
#pragma once

#include <set>
#include <vector>

#include "fabric/mapped_page.hpp"

namespace hv::cli {

// The processes that share one fabric::Page. A process that no run has started is one by itself.
struct Run {
  fabric::MappedPage page;

  std::set<os::Address> interfaces_down;  // The open devices whose interface is down.
  // The run has started this command, or has a process in the command's network namespace. So an
  // address means the same to both.
  bool is_near = false;
};

// In the order of their pages' identities.
std::vector<Run> find_runs();

// Has the runs' processes act on what has been published in their pages. Returns once each process
// that is not stopped has raised its port events.
void announce_changes(const std::set<const Run*>& runs);

}  // namespace hv::cli
