#include "check/checker.hpp"

#include <sys/resource.h>

#include "check/cq_rules.hpp"
#include "check/path_rules.hpp"
#include "check/qp_rules.hpp"
#include "check/reasons.hpp"
#include "os/format.hpp"
#include "os/memory_lock.hpp"

namespace hv::check {
namespace {

// How many bytes an adapter would pin for the MR, and count against RLIMIT_MEMLOCK.
uint64_t pinned_bytes(const mr::Registration& registration) {
  if (registration.range.empty() || (registration.access & IBV_ACCESS_ON_DEMAND)) return 0;
  return os::page_ceiling(registration.range.end) - os::page_floor(registration.range.begin);
}

// The inode of the named file that is mapped at `range`. 0 for anonymous memory, or several
// mappings.
uint64_t inode_behind(os::Range range) {
  const std::optional<os::Vma> vma = os::Maps().next(range.begin);
  return vma && (vma->range & range) == range && os::maps_named_file(*vma) ? vma->inode : 0;
}

}  // namespace

Checker::Checker(verbs::Driver& opened, Reporter& findings)
    : driver(opened),
      reporter(findings),
      own({nullptr, driver.segment.view(), driver.segment.fd(), getpid(), driver.loop.thread_id()}),
      sleep(driver, reporter),
      journal_block_(driver.segment, sizeof(Journal)),
      journal_(*journal_block_.as<Journal>()) {
  driver.shared.identity.journal = journal_block_.offset();
}

std::unique_ptr<verbs::QpObserver> Checker::observe(verbs::Qp& qp) {
  return std::make_unique<QpRules>(*this, qp);
}
std::unique_ptr<verbs::CqObserver> Checker::observe(verbs::Cq& cq) {
  return std::make_unique<CqRules>(*this, cq);
}

void Checker::created(const verbs::Object& object) {
  object.mark = here();
  if (const auto* ah = dynamic_cast<const verbs::Ah*>(&object)) check_address_handle(reporter, *ah);
}

std::shared_ptr<ProcessView> Checker::view_of(uint32_t qpn) {
  const uint32_t block = block_of(qpn);
  if (block == driver.block()) return {std::shared_ptr<void>(), &own};
  std::optional<verbs::MappedProcess> process = driver.peers().mapped_process(block);
  if (!process) return nullptr;
  const std::lock_guard held(mutex);
  std::shared_ptr<ProcessView> view = views_[block].lock();
  if (!view || !view->alive())
    views_[block] = view = std::make_shared<ProcessView>(std::move(*process));
  return view;
}

void Checker::note(Journal::Stack& stack, Site site) {
  const std::string text = reporter.stacks.text(site);
  const std::lock_guard held(mutex);
  uint32_t& offset = noted_[site];
  if (offset == 0 && texts_used_ + text.size() < journal_.texts.size()) {
    offset = texts_used_;
    texts_used_ += static_cast<uint32_t>(text.copy(&journal_.texts[offset], text.size()) + 1);
  }
  // Release: the text is in the journal. Pairs with the acquire in ProcessView::stack().
  stack.store(offset, std::memory_order_release);
}

void Checker::registered(const mr::Region& region) {
  const mr::Registration& wanted = region.registration();
  const Site site = here();
  Journal::RegionEntry& entry =
      journal_.regions[own.region_index(*driver.shared.keys.find(region.lkey()))];
  note(entry.registered, site);
  entry.site = site;
  entry.inode = inode_behind(wanted.range);

  std::unique_lock held(mutex);
  const uint64_t locked = locked_bytes_ += pinned_bytes(wanted);
  held.unlock();
  rlimit limit{};
  if (pinned_bytes(wanted) == 0 || getrlimit(RLIMIT_MEMLOCK, &limit) != 0 ||
      locked <= limit.rlim_cur || os::is_exempt_from_memlock_limit())
    return;
  // With no site, so that the later regions are repeats.
  reporter.report({Rule::kMemlockLimit}, [&] {
    Finding finding{
        os::format("{} bytes are registered, and RLIMIT_MEMLOCK is {}; hardware would give an "
                   "unprivileged process ENOMEM",
                   locked, limit.rlim_cur)};
    own.describe_region(finding.details, region.lkey());
    finding.details.push_back(
        help("raise it with `ulimit -l unlimited`, or --ulimit memlock=-1 in Docker"));
    return finding;
  });
}

void Checker::deregistering(const mr::Region& region) {
  const mr::Registration& was = region.registration();
  const mr::KeyEntry& entry = *driver.shared.keys.find(region.lkey());
  const Site site = here();
  std::unique_lock held(mutex);
  locked_bytes_ -= pinned_bytes(was);
  Journal::Tombstone& tombstone =
      journal_.tombstones[tombstones_made_++ % journal_.tombstones.size()];
  held.unlock();
  tombstone.lkey = region.lkey();
  tombstone.rkey = region.rkey();
  tombstone.iova = was.iova;
  tombstone.length = was.range.size();
  // Acquire and release pass the text on, from note() to ProcessView::stack().
  tombstone.registered.store(
      journal_.regions[own.region_index(entry)].registered.load(std::memory_order_acquire),
      std::memory_order_release);
  note(tombstone.deregistered, site);
}

}  // namespace hv::check
