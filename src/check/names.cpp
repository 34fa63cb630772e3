#include "check/names.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "os/format.hpp"

namespace hv::check {
namespace {

constexpr auto kStateNames =
    std::to_array<std::string_view>({"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"});
constexpr auto kTypeNames = std::to_array<std::string_view>(
    {"", "", "RC", "UC", "UD", "", "", "", "RAW_PACKET", "XRC_SEND", "XRC_RECV", "XRC_SRQ"});
constexpr auto kOpcodeNames = std::to_array<std::string_view>(
    {"RDMA WRITE", "RDMA WRITE with immediate", "SEND", "SEND with immediate", "RDMA READ",
     "compare and swap", "fetch and add", "local invalidation", "window bind",
     "SEND with invalidation", "TSO", "", "", "", "FLUSH", "ATOMIC WRITE"});
constexpr auto kStatusNames = std::to_array<std::string_view>(
    {"SUCCESS",          "LOC_LEN_ERR",       "LOC_QP_OP_ERR",     "LOC_EEC_OP_ERR",
     "LOC_PROT_ERR",     "WR_FLUSH_ERR",      "MW_BIND_ERR",       "BAD_RESP_ERR",
     "LOC_ACCESS_ERR",   "REM_INV_REQ_ERR",   "REM_ACCESS_ERR",    "REM_OP_ERR",
     "RETRY_EXC_ERR",    "RNR_RETRY_EXC_ERR", "LOC_RDD_VIOL_ERR",  "REM_INV_RD_REQ_ERR",
     "REM_ABORT_ERR",    "INV_EECN_ERR",      "INV_EEC_STATE_ERR", "FATAL_ERR",
     "RESP_TIMEOUT_ERR", "GENERAL_ERR"});
constexpr auto kAccessNames = [] {
  std::array<std::string_view, 21> names{
      "LOCAL_WRITE", "REMOTE_WRITE", "REMOTE_READ", "REMOTE_ATOMIC", "MW_BIND",
      "ZERO_BASED",  "ON_DEMAND",    "HUGETLB",     "FLUSH_GLOBAL",  "FLUSH_PERSISTENT"};
  names.back() = "RELAXED_ORDERING";
  return names;
}();
constexpr auto kAttributeNames = std::to_array<std::string_view>({"IBV_QP_STATE",
                                                                  "IBV_QP_CUR_STATE",
                                                                  "IBV_QP_EN_SQD_ASYNC_NOTIFY",
                                                                  "IBV_QP_ACCESS_FLAGS",
                                                                  "IBV_QP_PKEY_INDEX",
                                                                  "IBV_QP_PORT",
                                                                  "IBV_QP_QKEY",
                                                                  "IBV_QP_AV",
                                                                  "IBV_QP_PATH_MTU",
                                                                  "IBV_QP_TIMEOUT",
                                                                  "IBV_QP_RETRY_CNT",
                                                                  "IBV_QP_RNR_RETRY",
                                                                  "IBV_QP_RQ_PSN",
                                                                  "IBV_QP_MAX_QP_RD_ATOMIC",
                                                                  "IBV_QP_ALT_PATH",
                                                                  "IBV_QP_MIN_RNR_TIMER",
                                                                  "IBV_QP_SQ_PSN",
                                                                  "IBV_QP_MAX_DEST_RD_ATOMIC",
                                                                  "IBV_QP_PATH_MIG_STATE",
                                                                  "IBV_QP_CAP",
                                                                  "IBV_QP_DEST_QPN",
                                                                  "",
                                                                  "",
                                                                  "",
                                                                  "",
                                                                  "IBV_QP_RATE_LIMIT"});

bool has_name(Names names, uint64_t value) { return value < names.size() && !names[value].empty(); }

}  // namespace

constinit const Names kQpStates = kStateNames;
constinit const Names kQpTypes = kTypeNames;
constinit const Names kOpcodes = kOpcodeNames;
constinit const Names kStatuses = kStatusNames;
constinit const Names kAccessFlags = kAccessNames;
constinit const Names kQpAttributes = kAttributeNames;

std::string name_of(Names names, uint64_t value) {
  return has_name(names, value) ? std::string(names[value]) : std::to_string(value);
}

std::string names_of_bits(Names names, uint64_t bits) {
  std::string text;
  for (uint64_t bit = 0; bit < names.size(); ++bit) {
    if (!(bits >> bit & 1) || !has_name(names, bit)) continue;
    text += os::format("|{}", names[bit]);
    bits ^= uint64_t{1} << bit;
  }
  if (bits != 0) text += os::format("|{:#x}", bits);
  return text.empty() ? "0" : text.substr(1);
}

std::string errno_name(int error) {
  const char* name = strerrorname_np(error);
  return name ? name : std::to_string(error);
}

bool same_name(std::string_view a, std::string_view b) {
  const auto plain = [](char letter) {
    return letter == '-' ? '_' : letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
  };
  return std::ranges::equal(a, b, {}, plain, plain);
}

std::string printable(std::string_view text) {
  const std::string quoted = os::format("{:?}", text);
  return quoted.substr(1, quoted.size() - 2);
}

std::string counted(uint64_t count, std::string_view noun) {
  return os::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace hv::check
