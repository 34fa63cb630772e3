// Puts a Fault, the device's account of a refusal or a failed WR, into words.
#pragma once

#include "base/fault.hpp"
#include "check/finding.hpp"

namespace hv::check {

// The name that a report's `reason` field gives. Empty for Reason::kNone.
std::string_view reason_id(Reason reason);
// A clause that says what was wrong, with the values, as in "port_num is 7, and must be 1".
std::string explain(const Fault& fault);
// Adds to a finding where the fault's limit comes from, and its usual remedy, if it has either.
void add_help(Finding& finding, const Fault& fault);

constexpr const char* kGrhRemedy =
    "on RoCE, set ah_attr.is_global, grh.dgid, grh.sgid_index and grh.hop_limit";

constexpr const char* kRoceV1Remedy =
    "choose an sgid_index whose gid_type from ibv_query_gid_ex is IBV_GID_TYPE_ROCE_V2";
constexpr const char* kReadDepthRemedy =
    "keep max_rd_atomic at or below the peer's max_dest_rd_atomic; with the CM, keep "
    "initiator_depth at or below the peer's responder_resources";

inline Detail help(std::string text) { return {"help", std::move(text)}; }

}  // namespace hv::check
