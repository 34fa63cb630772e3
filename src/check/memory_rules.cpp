#include "check/memory_rules.hpp"

#include <fmt/format.h>

#include "check/buffer_rules.hpp"
#include "check/reasons.hpp"

namespace hv::check {

std::unique_ptr<verbs::QpObserver> MemoryRules::observe(verbs::Qp& qp) {
  return std::make_unique<BufferRules>(*this, qp);
}

void MemoryRules::deregistering(const mr::Region& region) {
  const mr::KeyEntry& entry = *checker.driver.shared.keys.find(region.lkey());
  const auto loss = checker.own.find_loss(entry, region.registration().range);
  if (!loss) return;
  const Site site = checker.here();
  checker.reporter.report({Rule::kUnmappedWhileRegistered, site, {}, true}, [&] {
    Finding finding{fmt::format("a region is deregistered after its page at {:#x} was {}",
                                loss->address, loss->how),
                    {checker.reporter.call_detail(site)}};
    checker.own.describe_region(finding.details, region.lkey());
    return finding;
  });
}

void MemoryRules::posting(const ibv_recv_wr& wr, uint16_t& mark) {
  const User user{mark, [&] {
                    return checker.reporter.detail(
                        "receive",
                        fmt::format("wr_id {}, {}", wr.wr_id, describe_process(getpid())), "posted",
                        mark);
                  }};
  for (const ibv_sge& sge : std::span(wr.sg_list, wr.num_sge)) check_pages(checker.own, sge, user);
}

bool MemoryRules::check_pages(ProcessView& owner, const ibv_sge& bytes, const User& user) {
  const std::optional<ProcessView::Loss> loss = owner.find_loss(bytes);
  if (!loss) return false;
  checker.reporter.report({Rule::kUnmappedWhileRegistered, user.site}, [&] {
    Finding finding{fmt::format("a region is used after its page at {:#x} was {}; hardware would "
                                "go on using the old page",
                                loss->address, loss->how),
                    {user.detail()}};
    owner.describe_region(finding.details, bytes.lkey);
    finding.details.push_back(
        help("deregister memory before free or munmap, and register what takes its place"));
    return finding;
  });
  return true;
}

}  // namespace hv::check
