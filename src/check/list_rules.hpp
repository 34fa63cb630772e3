// The rule about lists of WRs: when a post fails part of the way, the WRs before bad_wr are in the
// queue, and a retry must not post them again.
#pragma once

#include "check/reporter.hpp"

struct ibv_send_wr;
struct ibv_recv_wr;

namespace hv::check {

// Call this when a QP is reset or destroyed: the WRs that it had accepted may be posted again.
void forget_partial_posts();

// Call one of these after each post to `queue`. `bad_wr` is null if the post succeeded.
void check_list(Reporter& reporter, const void* queue, const ibv_send_wr* head,
                const ibv_send_wr* bad_wr);
void check_list(Reporter& reporter, const void* queue, const ibv_recv_wr* head,
                const ibv_recv_wr* bad_wr);

}  // namespace hv::check
