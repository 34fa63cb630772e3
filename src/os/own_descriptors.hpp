// Closing any descriptor of a file, but for an O_PATH one, drops the POSIX locks that the process
// holds on that file (fcntl(2)). Linux ties those locks to the descriptor table, so we open the
// program's files in another table.
#pragma once

#include <functional>

namespace hv::os {

// Runs `work` on a short-lived thread whose descriptor table is its own, and waits for it. The
// thread's end closes what `work` has opened. Does nothing if there can be no such thread.
void with_own_descriptors(std::function<void()> work);

}  // namespace hv::os
