// Counts what a checked process moves, for the collector's summary.
#pragma once

#include "check/collector_client.hpp"
#include "verbs/observer.hpp"

namespace hv::check {

std::unique_ptr<verbs::Observer> make_usage_counter(Usage& usage);

}  // namespace hv::check
