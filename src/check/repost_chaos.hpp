// Chaos for a program that reads a receive buffer after it has posted that buffer again.
//
// An adapter may fill the buffer at once, whereas this device usually places a payload at the poll.
// So such a post lingers, and places what arrives meanwhile. Chaos writes no junk into the buffer:
// a program may rightly know that its peer sends nothing yet.
#pragma once

#include <memory>

#include "check/process.hpp"
#include "verbs/driver.hpp"

namespace hv::check {

std::unique_ptr<verbs::Observer> make_repost_chaos(verbs::Driver& driver, Process& process);

}  // namespace hv::check
