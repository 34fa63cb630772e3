// The hooks through which the library's entry points reach the checker, the trace, chaos and
// faults.
#pragma once

#include <functional>

#include "verbs/driver.hpp"

namespace hv::check {

// Called at the start of each verb. Throws a Refusal if --fault fails that verb.
void begin(const verbs::Call& call);

// After a post under --check. `bad_wr` is null if the post succeeded.
void posted(verbs::Qp& qp, const ibv_send_wr* head, const ibv_send_wr* bad_wr);
void posted(const verbs::Object& queue, const ibv_recv_wr* head, const ibv_recv_wr* bad_wr);

// Gives a device that is being opened the observers that the options ask for.
verbs::Driver& with_observers(verbs::Driver& driver);

// Whether this process runs under --check.
bool is_checking();

// The program is about to get this event from rdma_get_cm_event. `qpn` is that of the id's latest
// QP, or 0.
void fetched(const rdma_cm_event& event, uint32_t qpn);

void after_fork_in_child();

// For msync and for fsync: each calls libc through `sync`, and tells --fault power-loss which
// writes are now durable.
int sync_pages(os::Range range, const std::function<int()>& sync);
int sync_file(int fd, const std::function<int()>& sync);

}  // namespace hv::check
