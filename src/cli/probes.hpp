// Probes of what the device needs from the kernel, for `hostverbs doctor`. Each runs in a child
// process, so that a sandbox that kills the caller gives an answer too, and nothing is left behind.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "os/address.hpp"

namespace hv::cli {

// What went wrong, or nothing if the probe passed.
using Problem = std::optional<std::string>;

Problem probe_memfd();
Problem probe_address_space(uint64_t bytes);
Problem probe_abstract_sockets();
Problem probe_sibling_files();
Problem probe_sibling_access();
Problem probe_udp_port(const os::InterfaceAddress& gid);

// Runs two processes on the device (trial.cpp). They connect, send, and then reach each other's
// memory in the given way.
enum class Way { kSend, kMapped, kPrivate };
Problem probe_device(Way way);

}  // namespace hv::cli
