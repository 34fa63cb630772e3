#include "verbs/revocation.hpp"

#include "verbs/mw.hpp"
#include "verbs/qp.hpp"

namespace hv::verbs {

bool Revocation::await_requesters(const QpFilter& chosen, os::Instant deadline) {
  std::vector<uint32_t> qpns;
  {
    const std::lock_guard lock(driver_.control);
    for (const auto& [qpn, qp] : driver_.objects.qps) {
      if (chosen(*qp)) qpns.push_back(qpn);
    }
  }
  return std::ranges::all_of(qpns, [&](uint32_t qpn) {
    return driver_.hazards().await(Revoked::qp(qpn), deadline, Grace::Stopped::kAwait).over;
  });
}

void Revocation::shut_out_requesters(const QpFilter& chosen,
                                     const std::function<void(bool)>& close) {
  constexpr os::Duration kLongestClosure = std::chrono::milliseconds(2);
  // A stopped requester is awaited with the queue open, so that it holds up no other requester.
  for (close(true); !await_requesters(chosen, os::Clock::now() + kLongestClosure); close(true)) {
    close(false);
    driver_.peers().wake_requesters();
    await_requesters(chosen);
  }
}

void Revocation::quiesce(uint32_t lkey) {
  const os::InLibrary in_library;
  const os::NoCancel no_cancel;
  HazardScan& hazards = driver_.hazards();
  if (os::has_interrupted_library()) [[unlikely]] {
    // A signal handler has interrupted a verb and frees a buffer, as one that calls exit() may.
    // This very thread may hold a hazard pointer or any lock, so the payloads stay in their CQs.
    // The count makes their placement check the key, as for a straggler's payloads. Seq_cst: pairs
    // with the loads in KeyEntry::accepts_payload() and Scatter::place().
    if (mr::KeyEntry* entry = driver_.shared.keys.find(lkey))
      entry->stragglers.fetch_add(1, std::memory_order_seq_cst);
    hazards.await(Revoked::region(lkey), os::kNever, Grace::Stopped::kCancelOwnToo);
    return;
  }
  for (const uint32_t rkey : windows_of(driver_, lkey)) hazards.await(Revoked::window(rkey));
  place_payloads(lkey, hazards.await(Revoked::region(lkey)).stragglers);
}

void Revocation::absorb_all() {
  assert(os::is_held(driver_.control));
  for (const auto& [handle, cq] : driver_.objects.cqs) {
    const std::lock_guard held(cq->lock);
    cq->absorb();
  }
}

// Places the payloads that wait in CQs for an MR's bytes, after the MR's grace period.
void Revocation::place_payloads(uint32_t lkey, std::vector<Straggler> left_behind) {
  mr::KeyEntry* entry = driver_.shared.keys.find(lkey);
  if (!entry) return;
  // Relaxed: a sender marks the entry before it releases its hazard pointer, which the grace period
  // has acquired; and only this process changes the count of stragglers.
  const uint32_t marked = entry->payload_cq.load(std::memory_order_relaxed);
  const bool unsure = entry->stragglers.load(std::memory_order_relaxed) != 0;
  if (marked == 0 && !unsure && left_behind.empty()) return;
  std::unique_lock held(driver_.control);
  if (marked == mr::KeyEntry::kManyCqs || unsure) {
    absorb_all();
  } else if (Cq* cq = ObjectTables::find(driver_.objects.cqs, marked)) {
    const std::lock_guard queue(cq->lock);
    cq->absorb();
  }
  if (left_behind.empty()) return;

  // While the count is not 0, senders leave no new payload for this entry, and a straggler's late
  // payload is placed only if the key is still live. Seq_cst: pairs with the loads in
  // KeyEntry::accepts_payload() and Scatter::place().
  entry->stragglers.fetch_add(1, std::memory_order_seq_cst);
  driver_.stragglers.add({.requesters = std::move(left_behind), .ended = [this, entry] {
                            absorb_all();
                            entry->stragglers.fetch_sub(1, std::memory_order_seq_cst);
                          }});
  {
    const Unlocked meanwhile(held);
    driver_.hazards().await(Revoked::region(lkey));
  }
  absorb_all();  // Taking each CQ's lock also waits for a poller that has missed the new count.
}

void Revocation::withdrawn() { driver_.peers().broadcast({WakeUp::Kind::kWithdrawn}); }

}  // namespace hv::verbs
