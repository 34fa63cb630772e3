// --trace on an open device: records what happens to its QPs, CQs and packets.
#pragma once

#include "check/collector_client.hpp"
#include "verbs/observer.hpp"

namespace hv::check {

std::unique_ptr<verbs::Observer> make_tracer(CollectorClient& collector);

// For an event that the program has fetched, with or without an open device.
void trace_cm_event(CollectorClient& collector, const rdma_cm_event& event, uint32_t qpn);

}  // namespace hv::check
