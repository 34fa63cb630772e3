#include "check/fault_plan.hpp"

#include <cstring>
#include <utility>

#include "base/opcodes.hpp"
#include "check/words.hpp"

namespace hv::check {
namespace {

using FaultKind = FaultSpec::Kind;

struct FaultName {
  std::string_view name;
  FaultKind kind;
  uint64_t opcodes = 0;
};

constexpr std::array kSubjects{
    FaultName{"request", FaultKind::kRequest, UINT64_MAX},
    FaultName{"send", FaultKind::kRequest,
              1 << IBV_WR_SEND | 1 << IBV_WR_SEND_WITH_IMM | 1 << IBV_WR_SEND_WITH_INV},
    FaultName{"write", FaultKind::kRequest,
              1 << IBV_WR_RDMA_WRITE | 1 << IBV_WR_RDMA_WRITE_WITH_IMM | 1 << IBV_WR_ATOMIC_WRITE},
    FaultName{"read", FaultKind::kRequest, 1 << IBV_WR_RDMA_READ},
    FaultName{"atomic", FaultKind::kRequest, kAtomics},
    FaultName{"flush", FaultKind::kRequest, 1 << newer::kWrFlush},
    FaultName{"drop", FaultKind::kDrop},
    FaultName{"duplicate", FaultKind::kDuplicate},
    FaultName{"reorder", FaultKind::kReorder},
    FaultName{"delay", FaultKind::kDelay},
    FaultName{"port-down", FaultKind::kPortDown},
    FaultName{"device-fatal", FaultKind::kDeviceFatal},
    FaultName{"power-loss", FaultKind::kPowerLoss},
};

constexpr auto kFailingVerbs = std::to_array<std::string_view>({"ibv_alloc_pd",
                                                                "ibv_attach_mcast",
                                                                "ibv_create_ah",
                                                                "ibv_create_comp_channel",
                                                                "ibv_create_cq",
                                                                "ibv_create_qp",
                                                                "ibv_create_srq",
                                                                "ibv_dealloc_pd",
                                                                "ibv_dereg_mr",
                                                                "ibv_destroy_ah",
                                                                "ibv_destroy_comp_channel",
                                                                "ibv_destroy_cq",
                                                                "ibv_destroy_qp",
                                                                "ibv_destroy_srq",
                                                                "ibv_detach_mcast",
                                                                "ibv_get_cq_event",
                                                                "ibv_get_device_list",
                                                                "ibv_modify_qp",
                                                                "ibv_modify_srq",
                                                                "ibv_open_device",
                                                                "ibv_poll_cq",
                                                                "ibv_post_recv",
                                                                "ibv_post_send",
                                                                "ibv_post_srq_recv",
                                                                "ibv_query_device",
                                                                "ibv_query_gid",
                                                                "ibv_query_port",
                                                                "ibv_query_qp",
                                                                "ibv_query_srq",
                                                                "ibv_reg_mr",
                                                                "ibv_req_notify_cq",
                                                                "ibv_rereg_mr",
                                                                "ibv_resize_cq",
                                                                "rdma_accept",
                                                                "rdma_bind_addr",
                                                                "rdma_connect",
                                                                "rdma_create_event_channel",
                                                                "rdma_create_id",
                                                                "rdma_create_qp",
                                                                "rdma_destroy_id",
                                                                "rdma_disconnect",
                                                                "rdma_get_cm_event",
                                                                "rdma_listen",
                                                                "rdma_migrate_id",
                                                                "rdma_reject",
                                                                "rdma_resolve_addr",
                                                                "rdma_resolve_route",
                                                                "rdma_set_option"});

int errno_in(const std::string& word) {
  constexpr int kLastErrno = EHWPOISON;
  if (same_name(word, "ENOTSUP")) return ENOTSUP;  // strerrorname_np gives neither alias.
  if (same_name(word, "EWOULDBLOCK")) return EWOULDBLOCK;
  for (int error = 1; error <= kLastErrno; ++error) {
    if (same_name(word, errno_name(error)) || word == std::to_string(error)) return error;
  }
  throw BadSetting(os::format("{:?} is not an errno, such as ENOMEM, EINVAL, EAGAIN or EIO", word));
}

int status_in(std::string_view word) {
  if (word.starts_with("ibv_wc_")) word.remove_prefix(std::strlen("ibv_wc_"));
  return 1 + static_cast<int>(
                 choose(word, "the status of a failure", {kStatuses.begin() + 1, kStatuses.end()}));
}

FaultSpec::When when_in(const std::string& text) {
  if (const auto time = time_in(text)) return {.after = time};
  if (const auto percent = amount(text, "%"); percent && *percent >= 0 && *percent <= 100) {
    return {.chance = *percent / 100};
  }
  const bool onwards = text.ends_with('+');
  if (const auto count = number_in<uint64_t>(text.substr(0, text.size() - onwards)); count > 0U) {
    return {*count, onwards ? UINT64_MAX : *count};
  }
  throw BadSetting(os::format(
      "{:?} does not say when; write 3 for the third time, 3+ from then on, a time such as 500ms "
      "or 2s, or a chance from 0% to 100%",
      text));
}

FaultSpec subject_in(const std::string& what) {
  if (what.starts_with("ibv_") || what.starts_with("rdma_")) {
    const size_t place = choose(what, "a verb that can be made to fail",
                                {kFailingVerbs.begin(), kFailingVerbs.end()});
    return {FaultKind::kVerb, kFailingVerbs.at(place)};
  }
  const FaultName& subject =
      kSubjects.at(choose(what, "a fault or a verb", column(kSubjects, &FaultName::name)));
  return {subject.kind, {}, subject.opcodes};
}

void add_spec(FaultPlan& plan, std::string what) {
  const std::optional<std::string> when = cut(what, '@');
  const std::optional<std::string> value = cut(what, '=');
  const auto needed = [&](const char* example) -> const std::string& {
    if (!value) throw BadSetting(os::format("it needs a value, as in {}={}", what, example));
    return *value;
  };
  if (what == "seed" && !when) {
    plan.seed = number_in<uint64_t>(needed("7"));
    if (!plan.seed) throw BadSetting("a seed is a whole number");
    return;
  }

  std::string device;
  if (std::optional<std::string> rest = cut(what, ':')) device = std::exchange(what, *rest);
  FaultSpec spec = subject_in(what);
  spec.device = device;
  if (!device.empty() && spec.kind > FaultKind::kPortDown && spec.kind != FaultKind::kRequest) {
    throw BadSetting(os::format("{} strikes the whole process, so it takes no device", what));
  }
  if (spec.kind == FaultKind::kVerb) {
    spec.result = errno_in(needed("ENOMEM"));
  } else if (spec.kind == FaultKind::kRequest) {
    spec.result = status_in(needed("RETRY_EXC_ERR"));
  } else if (spec.kind == FaultKind::kDelay || (spec.kind == FaultKind::kPortDown && value)) {
    spec.duration = time_in(needed("10ms"));
    if (!spec.duration)
      throw BadSetting(os::format("{:?} is not a time, such as 50us, 10ms or 2s", *value));
  } else if (value) {
    throw BadSetting(os::format("{0} takes no value; to say when, write as in {0}@5%", what));
  }
  if (when) spec.when = when_in(*when);
  plan.specs.push_back(spec);
}

}  // namespace

FaultPlan FaultPlan::parse(std::string_view text) {
  FaultPlan plan;
  for (const std::string& spec : split(text, ',')) {
    try {
      add_spec(plan, spec);
    } catch (const BadSetting& bad) {
      throw BadSetting(os::format("in {:?}: {}", spec, bad.what()));
    }
  }
  return plan;
}

void FaultPlan::require_devices(const Settings& settings) const {
  std::vector<std::string> names;
  names.reserve(settings.devices.size());
  for (const NamedDevice& device : settings.devices) names.push_back(normalized(device.name));
  if (names.empty()) names.emplace_back(kDefaultDeviceName);
  for (const FaultSpec& spec : specs) {
    if (spec.device.empty() || std::ranges::count(names, spec.device) != 0) continue;
    throw BadSetting(os::format("--fault names the device {:?}, but the devices are {}",
                                spec.device, fmt::join(names, ", ")));
  }
}

bool FaultPlan::has(FaultKind kind) const {
  return std::ranges::count(specs, kind, &FaultSpec::kind) > 0;
}

}  // namespace hv::check
