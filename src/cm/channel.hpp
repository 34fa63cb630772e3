// An event channel, and the events in it.
#pragma once

#include <rdma/rdma_cma.h>

#include <memory>

#include "cm/message.hpp"
#include "os/event_queue.hpp"

namespace hv::cm {

class Id;
struct ChannelHook;

struct Event : rdma_cm_event {
  std::shared_ptr<ChannelHook> hook;  // Where it is acknowledged.
  decltype(Message::private_data) private_data{};
};

using EventQueue = os::EventQueue<Event>;

// An id's place in one channel. Migration gives it a new one, so each is guarded by one queue.
struct ChannelHook {
  std::shared_ptr<EventQueue> queue;
  unsigned born;
  os::EventSource source;
};

struct EventChannel : rdma_event_channel {
  explicit EventChannel(unsigned generation) : born(generation) { fd = queue->fd(); }

  // SegmentHeader, since a thread may still wait on a channel that another destroys.
  std::shared_ptr<EventQueue> queue = std::make_shared<EventQueue>();
  unsigned born;
  bool was_blocking = false;  // For one that is destroyed.
};

}  // namespace hv::cm
