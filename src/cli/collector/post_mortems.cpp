#include "post_mortems.hpp"

#include <unistd.h>

#include <algorithm>

namespace hv::cli {
namespace {

using check::PostMortem;

// With its time. Nothing if the entry is unused.
std::optional<std::pair<int64_t, check::Finding>> read_entry(const os::Fd& file, off_t offset) {
  const auto read_field = [&](void* into, size_t size, size_t at) {
    return std::cmp_equal(pread(file.get(), into, size, offset + static_cast<off_t>(at)), size);
  };
  int64_t time = 0;
  uint32_t size = 0;
  if (!read_field(&time, sizeof time, offsetof(PostMortem::Entry, time)) || time == 0 ||
      !read_field(&size, sizeof size, offsetof(PostMortem::Entry, size)) ||
      size > sizeof PostMortem::Entry::finding)
    return std::nullopt;
  std::string bytes(size, '\0');
  if (!read_field(bytes.data(), size, offsetof(PostMortem::Entry, finding))) return std::nullopt;
  std::optional<check::Finding> finding = check::Finding::decode(bytes);
  if (!finding) return std::nullopt;
  return std::pair(time, std::move(*finding));
}

}  // namespace

void PostMortems::read(const os::Fd& file, bool has_failed) {
  const auto entry_at = [&](size_t array, size_t index) {
    return read_entry(file, static_cast<off_t>(check::kPostMortemOffset + array +
                                               index * sizeof(PostMortem::Entry)));
  };
  // A thread may well be waiting while its process runs, or exits with success.
  for (size_t i = 0; has_failed && i < PostMortem::kMostHangs; ++i) {
    if (const auto hang = entry_at(offsetof(PostMortem, hangs), i))
      hangs_.try_emplace(hang->second.identity, hang->second);
  }
  for (size_t kind = 0; kind < PostMortem::kChaosKinds; ++kind) {
    const auto act = entry_at(offsetof(PostMortem, chaos), kind);
    if (!act) continue;
    const std::pair rank(has_failed, act->first);
    if (Act& kept = acts_[kind]; rank > kept.rank) kept = {rank, act->second};
  }
}

std::vector<check::Finding> PostMortems::findings() const {
  std::vector<check::Finding> all;
  all.reserve(hangs_.size() + 1);
  for (const auto& [identity, hang] : hangs_) all.push_back(hang);
  if (acts_.empty()) return all;

  std::vector<const Act*> acts;
  acts.reserve(acts_.size());
  for (const auto& [kind, act] : acts_) acts.push_back(&act);
  std::ranges::sort(acts, std::greater(), [](const Act* act) { return act->rank.second; });
  check::Finding& summary = all.emplace_back(acts.front()->finding);
  summary.details.clear();
  for (const Act* act : acts)
    std::ranges::copy(act->finding.details, std::back_inserter(summary.details));
  return all;
}

}  // namespace hv::cli
