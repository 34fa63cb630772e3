// The names of the verbs' enumerators and flags, for findings and for options.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace hv::check {

// A table of names, indexed by value. A value that has no name has an empty string.
using Names = std::span<const std::string_view>;

extern const Names kQpStates;
extern const Names kQpTypes;
extern const Names kOpcodes;
extern const Names kStatuses;  // Without "IBV_WC_".
// These two tables are indexed by the number of a bit.
extern const Names kAccessFlags;
extern const Names kQpAttributes;

// The name of a value, or its digits if it has no name.
std::string name_of(Names names, uint64_t value);
// The names of the bits that are set, as in "LOCAL_WRITE|REMOTE_READ". "0" if none is.
std::string names_of_bits(Names names, uint64_t bits);
std::string errno_name(int error);

// True if two names are equal but for letter case, and for '-' in place of '_'.
bool same_name(std::string_view a, std::string_view b);
// Escapes each character of `text` that a terminal could take for a command.
std::string printable(std::string_view text);
// A count with its noun, as in "1 error" and "2 errors".
std::string counted(uint64_t count, std::string_view noun);

}  // namespace hv::check
