// The other processes of this host, as the verbs objects need to know them.
#pragma once

#include <memory>
#include <optional>

#include "fabric/page.hpp"
#include "os/segment.hpp"
#include "verbs/wake_up.hpp"

namespace hv::verbs {

// A process of this host whose segment we have mapped.
struct MappedProcess {
  std::shared_ptr<void> hold;  // Keeps the mapping and the descriptor valid.
  os::SegmentView segment;
  int segment_fd;
  pid_t pid;
  pid_t thread;
  fabric::Page* page;  // That of its run.
};

// Thread-safe, but for broadcast().
class Peers {
 public:
  // The process that holds a block of QP numbers, if we have mapped its segment.
  virtual std::optional<MappedProcess> mapped_process(uint32_t block) = 0;
  // Tells the requesters that sleep on us to try again. Returns how many processes it told.
  virtual unsigned wake_requesters() = 0;
  // Executes what waits in the shm::RequestRing at this offset. False if this thread did nothing.
  virtual bool serve(uint32_t ring) = 0;
  // Sends kWithdrawn or kChannelGone to the peers concerned. The caller holds the control mutex.
  virtual void broadcast(WakeUp wake_up) = 0;

  // The last two wait for other processes, so the caller holds no lock.
  // Exchanges segments with a QP's owner, if that is quick, so that the first WR need not wait.
  virtual void introduce(uint32_t qpn) = 0;
  // Does the same with every process of the host that uses multicast, now or later.
  virtual void join_multicast() = 0;

 protected:
  ~Peers() = default;
};

}  // namespace hv::verbs
