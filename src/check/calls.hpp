// What the library's entry points tell the checker, chaos and faults.
#pragma once

#include <functional>

#include "verbs/driver.hpp"

namespace hv::check {

// At the start of a verb. Refuses it if a fault says so.
void begin(const verbs::Call& call);

// After a post under --check. `bad_wr` is null if the post succeeded.
void posted(verbs::Qp& qp, const ibv_send_wr* head, const ibv_send_wr* bad_wr);
void posted(const verbs::Object& queue, const ibv_recv_wr* head, const ibv_recv_wr* bad_wr);

// Gives a device that is being opened the observers that the options ask for.
verbs::Driver& with_observers(verbs::Driver& driver);

// Whether this process runs under --check.
bool is_checking();

// The program is about to get this event from rdma_get_cm_event.
void fetched(const rdma_cm_event& event);

void after_fork_in_child();

// These make libc's call through `sync`, and note what that has made durable.
int sync_pages(os::Range range, const std::function<int()>& sync);
int sync_file(int fd, const std::function<int()>& sync);

}  // namespace hv::check
