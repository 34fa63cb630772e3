// What the interface's numbers are called in messages and in options.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace hv::check {

// Indexed by value. A gap is empty.
using Names = std::span<const std::string_view>;

extern const Names kQpStates;
extern const Names kQpTypes;
extern const Names kOpcodes;
extern const Names kStatuses;  // Without "IBV_WC_".
// Indexed by bit.
extern const Names kAccessFlags;
extern const Names kQpAttributes;

// The number itself if it has no name.
std::string name_of(Names names, uint64_t value);
// As in "LOCAL_WRITE|REMOTE_READ", or "0".
std::string names_of_bits(Names names, uint64_t bits);
std::string errno_name(int error);

// Whether the two differ only in letter case, and in '-' for '_'.
bool same_name(std::string_view a, std::string_view b);
// With every character that a terminal could take for a command escaped.
std::string printable(std::string_view text);
// As in "1 error" and "2 errors".
std::string counted(uint64_t count, std::string_view noun);

}  // namespace hv::check
