#include "check/options.hpp"

#include "check/profiles.hpp"
#include "check/words.hpp"
#include "os/random.hpp"

namespace hv::check {

Options::Options(const Settings& settings)
    : check(settings.check ||
            !(settings.report + settings.allow + settings.deny + settings.suppress).empty()),
      trace(!settings.trace.empty()),
      chaos(!settings.chaos.empty() && settings.chaos != "off"),
      chaos_seed(number_in<uint64_t>(settings.chaos)),
      faults(FaultPlan::parse(settings.faults)),
      profile(parse_profile(settings.like)) {
  for (const auto& [list, level] :
       {std::pair(settings.allow, Level::kNote), {settings.deny, Level::kError}}) {
    for (const std::string& id : split(list, ',')) {
      std::optional<Level>& chosen =
          levels.at(choose(id, "a rule", column(kRules, &RuleEntry::id)));
      if (chosen && chosen != level)
        throw BadSetting(os::format("{} is both allowed and denied", id));
      chosen = level;
    }
  }
  if (chaos && !chaos_seed && settings.chaos != "random") {
    throw BadSetting(
        os::format("{:?} is not a seed; give a whole number, random or off", settings.chaos));
  }
  if (profile.infiniband && (settings.wire || !settings.pcap.empty())) {
    throw BadSetting("InfiniBand has no RoCE packets, so it does not go with --wire or --pcap");
  }
  profile.rounds_up_caps = profile.fails_fast_on_dead_peer = !chaos;
  profile.packets_only = std::ranges::any_of(
      faults.specs, [](const FaultSpec& spec) { return spec.kind < FaultSpec::Kind::kRequest; });
}

uint64_t random_seed() { return os::random_bits() % 1'000'000'000; }

std::string seed_message(uint64_t seed) {
  return os::format("hostverbs: chaos seed {0}; repeat it with --chaos={0}\n", seed);
}

}  // namespace hv::check
