// What chaos has done last, for the summary of a command that fails.
#pragma once

#include <functional>

#include "check/process.hpp"

namespace hv::check {

enum class ChaosAct {
  kLateRequest,
  kOvertaking,
  kRelaxedWrite,
  kLateCompletion,
  kReceiveFirst,
  kBeforeArming,
  kEmptyWakeUp,
  kEarlyFill,
  kJunk,
};

// Keeps the act as the latest of its kind. `site` is the program's call that met it, and `more` may
// add details. The caller may hold any lock.
void log_chaos(Process& process, ChaosAct act, Site site,
               const std::function<void(Finding&)>& more = nullptr);

}  // namespace hv::check
