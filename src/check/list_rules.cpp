#include "check/list_rules.hpp"

#include "base/opcodes.hpp"
#include "check/names.hpp"
#include "check/reasons.hpp"
#include "check/refusals.hpp"
#include "os/format.hpp"

namespace hv::check {
namespace {

// A thread's latest post that was accepted only in part. Its retry comes from the same thread.
struct PartialPost {
  const void* queue;
  const void* head;
  uint32_t accepted;
  uint64_t digest;
  uint64_t digest_with_sges;
  Site site;
  uint32_t resets;
};
constinit thread_local PartialPost partial_post{};

// How often any QP has been reset or destroyed. Relaxed: only a count.
std::atomic<uint32_t> resets;

uint64_t mixed(uint64_t digest, uint64_t value) {
  return std::rotl(digest ^ value, 23) * 0x9e3779b97f4a7c15;
}

// Of a list's first `accepted` WRs and the one after them, or 0 if the list is shorter. The WRs are
// only known to have readable SGEs once their digest without `with_sges` has matched.
template <class Wr>
uint64_t digest_of_list(const Wr* wr, uint32_t accepted, bool with_sges) {
  for (uint64_t digest = 1; wr; wr = wr->next) {
    digest = mixed(mixed(mixed(digest, wr->wr_id), wr->num_sge), uintptr_t(wr->sg_list));
    if constexpr (std::is_same_v<Wr, ibv_send_wr>) {
      if (is_write(wr->opcode) || is_fetch(wr->opcode))
        digest = mixed(digest, remote_address_of(*wr));
    }
    if (accepted-- == 0) return digest;
    if (with_sges && wr->num_sge > 0) digest = mixed(digest, wr->sg_list->addr);
  }
  return 0;
}

template <class Wr>
void check_any_list(Reporter& reporter, const void* queue, const Wr* head, const Wr* bad_wr) {
  PartialPost& last = partial_post;
  if (last.queue == queue) [[unlikely]] {
    if (last.head == head && last.resets == resets.load(std::memory_order_relaxed) &&
        digest_of_list(head, last.accepted, false) == last.digest &&
        digest_of_list(head, last.accepted, true) == last.digest_with_sges) {
      // A program may keep its receive queue full by posting one list until the post fails.
      constexpr bool kMild = std::is_same_v<Wr, ibv_recv_wr>;
      const Site site = reporter.stacks.here();
      reporter.report({Rule::kRepostedList, site, {}, kMild}, [&] {
        return Finding{
            os::format("{} is given a list again from its head, although an earlier call accepted "
                       "its first {}",
                       verb_of(verbs::Call::current), counted(last.accepted, "request")),
            {reporter.call_detail(site),
             reporter.detail("earlier", "the call that failed part of the way", "made", last.site),
             help("resume at bad_wr; the requests before it are in the queue already, and would "
                  "run twice")}};
      });
    }
    last = {};
  }
  if (!bad_wr || bad_wr == head) [[likely]]
    return;
  uint32_t accepted = 0;
  for (const Wr* wr = head; wr != bad_wr; wr = wr->next) ++accepted;
  last = {queue,
          head,
          accepted,
          digest_of_list(head, accepted, false),
          digest_of_list(head, accepted, true),
          reporter.stacks.here(),
          resets.load(std::memory_order_relaxed)};
}

}  // namespace

void forget_partial_posts() { resets.fetch_add(1, std::memory_order_relaxed); }

void check_list(Reporter& reporter, const void* queue, const ibv_send_wr* head,
                const ibv_send_wr* bad_wr) {
  check_any_list(reporter, queue, head, bad_wr);
}

void check_list(Reporter& reporter, const void* queue, const ibv_recv_wr* head,
                const ibv_recv_wr* bad_wr) {
  check_any_list(reporter, queue, head, bad_wr);
}

}  // namespace hv::check
