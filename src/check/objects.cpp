#include "check/objects.hpp"

#include <set>

#include "check/names.hpp"
#include "os/format.hpp"
#include "verbs/mr.hpp"
#include "verbs/mw.hpp"
#include "verbs/qp.hpp"

namespace hv::check {
namespace {

// By the kinds of verbs::Object.
constexpr auto kNouns = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"qp", "QP"},
    {"cq", "CQ"},
    {"srq", "SRQ"},
    {"pd", "PD"},
    {"mr", "region"},
    {"mw", "memory window"},
    {"ah", "address handle"},
    {"td", "thread domain"},
    {"dm", "device memory buffer"},
    {"xrcd", "XRC domain"},
    {"channel", "completion channel"},
    {"attachment", "multicast attachment"},
});

// As in "a, b and c".
std::string joined(const std::vector<std::string>& parts) {
  std::string text;
  for (size_t i = 0; i < parts.size(); ++i)
    text += (i == 0 ? "" : i + 1 == parts.size() ? " and " : ", ") + parts[i];
  return text;
}

// The objects that keep `used` from being destroyed, as the program knows them. One may come twice.
std::vector<const verbs::Object*> users_of(const verbs::Object& used) {
  if (const auto* mr = dynamic_cast<const verbs::Mr*>(&used))
    return verbs::bound_windows(used.driver(), mr->key());
  std::vector<const verbs::Object*> users;
  for (const auto* hook = used.users().first(); hook; hook = hook->next()) {
    const auto* qp = dynamic_cast<const verbs::Qp*>(&hook->item);
    users.push_back(qp && qp->type() == kXrcSrqType ? qp->srq() : &hook->item);
  }
  return users;
}

}  // namespace

std::string name_of_qp(const verbs::Qp& qp) {
  const DeviceInfo& device = qp.device().info;
  return os::format("QP {:#x}{}", qp.number(), device.named ? " of " + device.name : "");
}

std::string_view noun_for(const verbs::Object& object) {
  if (const auto* pd = dynamic_cast<const verbs::Pd*>(&object); pd && pd->is_parent())
    return "parent domain";
  for (const auto& [kind, noun] : kNouns) {
    if (kind == object.kind) return noun;
  }
  return object.kind;
}

Detail describe_object(Reporter& reporter, const verbs::Object& object, std::string label) {
  const std::string_view kind = object.kind;
  // The program knows a handle from ibv_open_qp by the number of the QP behind it.
  const auto* qp = dynamic_cast<const verbs::Qp*>(&object);
  const uint32_t number = qp ? qp->ex.qp_base.qp_num : object.listed ? object.listed->number() : 0;
  std::string text(noun_for(object));
  if (number != 0) {
    text += kind == "qp"   ? os::format(" {:#x}", number)
            : kind == "mr" ? os::format(" with lkey {:#x}", number)
                           : os::format(" {}", number);
  }
  return reporter.detail(label.empty() ? std::string(kind) : std::move(label),
                         text + ", " + describe_process(getpid()), "created", object.mark);
}

std::string describe_users(Reporter& reporter, const verbs::Object& used, Finding& finding) {
  constexpr size_t kMostListed = 4;
  const std::lock_guard control(used.driver().control);
  std::set<const verbs::Object*> users;  // A QP may use one CQ twice.
  std::set<Site> listed;                 // One example stands for all that were made at a place.
  std::map<std::string_view, uint64_t> counts;
  for (const verbs::Object* user : users_of(used)) {
    if (!users.insert(user).second) continue;
    ++counts[noun_for(*user)];
    if (listed.size() < kMostListed && listed.insert(user->mark).second)
      finding.details.push_back(describe_object(reporter, *user, "user"));
  }
  std::vector<std::string> parts;
  parts.reserve(counts.size());
  for (const auto& [noun, count] : counts) parts.push_back(counted(count, noun));
  // Another thread may have destroyed the users since the refusal.
  return os::format("{} still use{} the {}", parts.empty() ? "other objects" : joined(parts),
                    users.size() == 1 ? "s" : "", noun_for(used));
}

}  // namespace hv::check
