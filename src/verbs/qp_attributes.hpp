// Which attributes each change of a QP's state takes.
#pragma once

#include "verbs/port.hpp"

namespace hv::verbs {

// Returns `now` with the changes applied and the new state in `qp_state`, or refuses them.
ibv_qp_attr modified(const Profile& profile, const ibv_qp_attr& now, ibv_qp_type type,
                     const ibv_qp_attr& wanted, uint32_t mask);

}  // namespace hv::verbs
