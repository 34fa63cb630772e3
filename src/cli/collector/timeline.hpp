// Draws a trace's records as tracks, requests and arrows. docs/timeline.md describes the result.
#pragma once

#include "trace.hpp"

namespace hv::cli {

// Returns false, after a line on stderr, if the file cannot be written.
bool write_timeline(Trace& trace, const std::string& path);

}  // namespace hv::cli
