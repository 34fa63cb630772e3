// The runs and clusters of this user, as /proc shows them, for `hostverbs link`.
#pragma once

#include <set>
#include <vector>

#include "fabric/mapped_page.hpp"

namespace hv::cli {

// The processes that share one fabric::Page. A process that no run has started is one by itself.
struct Run {
  // Ends a change of the page: publishes it, and has the processes act on it.
  void announce() const;
  // Returns once each process that is not stopped has raised its port events.
  void await_processes() const;

  fabric::MappedPage page;

  std::set<os::Address> interfaces_down;  // The open devices whose interface is down.
  // The run has started this command, or has a process in the command's network namespace. So an
  // address means the same to both.
  bool is_near = false;
};

// In the order of their pages' identities.
std::vector<Run> find_runs();

}  // namespace hv::cli
