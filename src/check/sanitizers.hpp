// What the checker asks of, and tells, a sanitizer or valgrind that watches the program. None of
// them sees the device's accesses by itself.
#pragma once

#include <memory>
#include <optional>

#include "check/reporter.hpp"
#include "verbs/observer.hpp"

namespace hv::check {

// "AddressSanitizer" or "valgrind", if one knows which bytes the program owns. Otherwise null.
const char* memory_tool();

// The first of `bytes` that the program does not own, in that tool's view. Valgrind also prints an
// error of its own, with the block and its stacks.
std::optional<uintptr_t> first_unaddressable(os::Range bytes);

// What AddressSanitizer knows of such an address.
struct Surroundings {
  std::string place;  // As in "right after a heap block of 100 bytes". May be empty.
  std::vector<Detail> details;
};
// `overwritten` is true if the device has written there already.
Surroundings surroundings_of(uintptr_t address, Reporter& reporter, bool overwritten);

// Tells ThreadSanitizer that a post happens before its completion is polled. Null without it.
std::unique_ptr<verbs::Observer> make_thread_order();

}  // namespace hv::check
