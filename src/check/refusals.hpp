// The rules about calls: those that are refused or stuck, and connections that fail.
#pragma once

#include "check/reporter.hpp"
#include "verbs/observer.hpp"

namespace hv::check {

// The name by which programs know the verb that one of our functions implements.
std::string verb_of(const verbs::Call* call);

// For the present call of this thread.
Finding describe_refusal(Reporter& reporter, Site site, int error, const Fault& fault);

verbs::CallObserver& refusal_rules();

}  // namespace hv::check
