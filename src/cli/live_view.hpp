// `hostverbs ps` and `hostverbs top`.
#pragma once

#include <cstdint>
#include <optional>

namespace hv::cli {

void show_processes(bool json);
// Shows `count` views, or goes on until it is interrupted. Throws Failure.
void watch_processes(double interval_seconds, std::optional<uint64_t> count);

}  // namespace hv::cli
