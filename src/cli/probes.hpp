// Trials of what the device asks of the kernel. Each runs in a child process, so that a sandbox
// which kills the caller is an answer too, and so that nothing is left behind.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "os/address.hpp"

namespace hv::cli {

// What went wrong, or nothing if the trial passed.
using Problem = std::optional<std::string>;

Problem probe_memfd();
Problem probe_address_space(uint64_t bytes);
Problem probe_abstract_sockets();
Problem probe_sibling_files();
Problem probe_sibling_access();
Problem probe_udp_port(const os::InterfaceAddress& gid);

// Runs two processes on the device (trial.cpp), which connect, send, and then use one of its ways.
enum class Way { kSend, kMapped, kPrivate };
Problem probe_device(Way way);

}  // namespace hv::cli
