// A process whose main thread calls pthread_exit ends with its last thread. The library's threads
// would keep it alive, deaf to signals, so it then ends when only they are left.
#pragma once

namespace hv::os {

// Counts a thread as the library's own while it lives. Put one on the stack of each thread that may
// outlast the program's.
class OwnThread {
 public:
  OwnThread();
  ~OwnThread();
  OwnThread(const OwnThread&) = delete;
  OwnThread& operator=(const OwnThread&) = delete;
};

}  // namespace hv::os
