#include "check/chaos_log.hpp"

#include "os/format.hpp"

namespace hv::check {
namespace {

struct ActWording {
  const char* text;
  const char* action;  // What the program did at the act's site.
};

// By ChaosAct.
constexpr auto kActs = std::to_array<ActWording>({
    {"ran a request late, and used its buffers only then", "posted"},
    {"let an unfenced request overtake an earlier read or atomic", "posted"},
    {"landed an RDMA WRITE before an earlier one, in a region with relaxed ordering", "posted"},
    {"kept a completion from a poll for a moment", "polled"},
    {"gave a receive's completion before that of an earlier send", "polled"},
    {"let a completion arrive just before the CQ was armed, so that it raised no event", "armed"},
    {"raised an event, and left the CQ empty for the next poll", "polled"},
    {"filled a receive buffer as soon as it was posted again", "posted"},
    {"put junk in the opcode, byte_len and other undefined fields of a failed completion",
     "polled"},
});
static_assert(kActs.size() == static_cast<size_t>(ChaosAct::kJunk) + 1 &&
              kActs.size() <= PostMortem::kChaosKinds);

}  // namespace

void log_chaos(Process& process, ChaosAct act, Site site,
               const std::function<void(Finding&)>& more) {
  const auto kind = static_cast<size_t>(act);
  process.reporter.note_chaos(kind, site, [&] {
    Finding finding{
        os::format("the command failed under chaos, whose choices --chaos={} repeats; here is what "
                   "chaos did last, newest first",
                   process.chaos_seed),
        {process.reporter.detail("chaos",
                                 os::format("{}; {}", kActs[kind].text, describe_process(getpid())),
                                 kActs[kind].action, site)}};
    if (more) more(finding);
    return finding;
  });
}

}  // namespace hv::check
