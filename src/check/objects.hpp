// How findings name the objects of this process.
#pragma once

#include "check/reporter.hpp"
#include "verbs/context.hpp"

namespace hv::check {

// As in "QP 0x84000"; or, where --device has made several devices, "QP 0x84000 of mlx5_0".
std::string name_of_qp(const verbs::Qp& qp);

// What prose calls the object's kind, such as "CQ".
std::string_view noun_for(const verbs::Object& object);

// The object's kind and number, with the stack of the call that created it.
Detail describe_object(Reporter& reporter, const verbs::Object& object, std::string label = "");

// Adds the objects that use `used` to a finding, and returns a clause that counts them by kind, as
// in "1 QP and 2 regions still use the PD". It takes the control mutex.
std::string describe_users(Reporter& reporter, const verbs::Object& used, Finding& finding);

}  // namespace hv::check
