// The rules about calls: those that are refused or stuck, and connections that fail.
#pragma once

#include "check/reporter.hpp"
#include "verbs/observer.hpp"

namespace hv::check {

// The name by which programs know the verb of a call, which may be null. It differs from the name
// of our function, which may have a prefix or a suffix.
std::string verb_of(const verbs::Call* call);

// The finding for the call that this thread is in, which is about to fail with `error`.
Finding describe_refusal(Reporter& reporter, Site site, int error, const Fault& fault);

// The observer that reports all of these. It has no state, so it works with no open device.
verbs::CallObserver& refusal_rules();

}  // namespace hv::check
