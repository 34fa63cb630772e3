// The strings for verbs' enums, and the conversions of ibv_rate. Programs and their tests match
// these strings, so they are the same as libibverbs'.
#include <algorithm>
#include <array>

#include "abi/entry.hpp"

namespace hv::abi {
namespace {

template <class Enum, size_t kSize>
const char* name_of(Enum value, const std::array<const char*, kSize>& names) {
  const auto index = std::bit_cast<unsigned>(value);
  return index < kSize ? names[index] : "unknown";
}

constexpr std::array kNodeTypes{"unknown",           "InfiniBand channel adapter",
                                "InfiniBand switch", "InfiniBand router",
                                "iWARP NIC",         "usNIC",
                                "usNIC UDP",         "unspecified"};

constexpr std::array kPortStates{"no state change (NOP)", "down", "init", "armed", "active",
                                 "active defer"};

constexpr std::array kEvents{"CQ error",
                             "local work queue catastrophic error",
                             "invalid request local work queue error",
                             "local access violation work queue error",
                             "communication established",
                             "send queue drained",
                             "path migrated",
                             "path migration request error",
                             "local catastrophic error",
                             "port active",
                             "port error",
                             "LID change",
                             "P_Key change",
                             "SM change",
                             "SRQ catastrophic error",
                             "SRQ limit reached",
                             "last WQE reached",
                             "client reregistration",
                             "GID table change",
                             "WQ fatal"};
static_assert(kEvents.size() == IBV_EVENT_WQ_FATAL + 1);

constexpr std::array kStatuses{"success",
                               "local length error",
                               "local QP operation error",
                               "local EE context operation error",
                               "local protection error",
                               "Work Request Flushed Error",
                               "memory management operation error",
                               "bad response error",
                               "local access error",
                               "remote invalid request error",
                               "remote access error",
                               "remote operation error",
                               "transport retry counter exceeded",
                               "RNR retry counter exceeded",
                               "local RDD violation error",
                               "remote invalid RD request",
                               "aborted error",
                               "invalid EE context number",
                               "invalid EE context state",
                               "fatal error",
                               "response timeout error",
                               "general error",
                               "TM error",
                               "TM software rendezvous"};
static_assert(kStatuses.size() == IBV_WC_TM_RNDV_INCOMPLETE + 1);

struct Rate {
  int code;
  int multiple;  // The rate as a multiple of 2.5 Gb/s, or -1.
  int mbps;
};

// The last two rates are missing from older headers.
constexpr auto kRates = std::to_array<Rate>({
    {IBV_RATE_2_5_GBPS, 1, 2500},
    {IBV_RATE_5_GBPS, 2, 5000},
    {IBV_RATE_10_GBPS, 4, 10000},
    {IBV_RATE_20_GBPS, 8, 20000},
    {IBV_RATE_30_GBPS, 12, 30000},
    {IBV_RATE_40_GBPS, 16, 40000},
    {IBV_RATE_60_GBPS, 24, 60000},
    {IBV_RATE_80_GBPS, 32, 80000},
    {IBV_RATE_120_GBPS, 48, 120000},
    {IBV_RATE_14_GBPS, -1, 14062},
    {IBV_RATE_56_GBPS, -1, 56250},
    {IBV_RATE_112_GBPS, -1, 112500},
    {IBV_RATE_168_GBPS, -1, 168750},
    {IBV_RATE_25_GBPS, -1, 25781},
    {IBV_RATE_100_GBPS, -1, 103125},
    {IBV_RATE_200_GBPS, -1, 206250},
    {IBV_RATE_300_GBPS, -1, 309375},
    {IBV_RATE_28_GBPS, 11, 28125},
    {IBV_RATE_50_GBPS, 20, 53125},
    {IBV_RATE_400_GBPS, 160, 425000},
    {IBV_RATE_600_GBPS, 240, 637500},
    {23, 320, 850000},
    {24, 480, 1275000},
});

Rate rate_with(int Rate::*field, int value) {
  const auto* found = std::ranges::find(kRates, value, field);
  return found == kRates.end() || value < 0 ? Rate{IBV_RATE_MAX, -1, -1} : *found;
}

}  // namespace

HV_EXPORT const char* ibv_node_type_str(ibv_node_type type) { return name_of(type, kNodeTypes); }
HV_EXPORT const char* ibv_port_state_str(ibv_port_state state) {
  return name_of(state, kPortStates);
}
HV_EXPORT const char* ibv_event_type_str(ibv_event_type event) { return name_of(event, kEvents); }
HV_EXPORT const char* ibv_wc_status_str(ibv_wc_status status) { return name_of(status, kStatuses); }

HV_EXPORT int ibv_rate_to_mult(ibv_rate rate) {
  return rate_with(&Rate::code, std::bit_cast<int>(rate)).multiple;
}
HV_EXPORT int ibv_rate_to_mbps(ibv_rate rate) {
  return rate_with(&Rate::code, std::bit_cast<int>(rate)).mbps;
}
HV_EXPORT ibv_rate mult_to_ibv_rate(int mult) {
  return static_cast<ibv_rate>(rate_with(&Rate::multiple, mult).code);
}
HV_EXPORT ibv_rate mbps_to_ibv_rate(int mbps) {
  return static_cast<ibv_rate>(rate_with(&Rate::mbps, mbps).code);
}

}  // namespace hv::abi
