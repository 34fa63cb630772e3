// An rdma_event_channel, and the events that are queued on it.
#pragma once

#include <rdma/rdma_cma.h>

#include <memory>

#include "cm/message.hpp"
#include "os/event_queue.hpp"

namespace hv::cm {

class Id;
struct ChannelHook;

// An rdma_cm_event with the storage for its private data.
struct Event : rdma_cm_event {
  std::shared_ptr<ChannelHook> hook;  // Where rdma_ack_cm_event counts it.
  decltype(Message::private_data) private_data{};
};

using EventQueue = os::EventQueue<Event>;

// Counts one id's queued and unacknowledged events on one channel. rdma_migrate_id gives the id a
// new hook, so the mutex of `queue` alone guards each hook.
struct ChannelHook {
  std::shared_ptr<EventQueue> queue;
  unsigned born;
  os::EventSource source;
};

// The mutex of `queue` guards the events. `born` is the Context::generation of the channel's
// creation.
struct EventChannel : rdma_event_channel {
  explicit EventChannel(unsigned generation) : born(generation) { fd = queue->fd(); }

  // A shared_ptr, since a thread may still wait on a channel that another thread destroys.
  std::shared_ptr<EventQueue> queue = std::make_shared<EventQueue>();
  unsigned born;
  bool was_blocking = false;  // Whether the descriptor was blocking when the channel was destroyed.
};

}  // namespace hv::cm
