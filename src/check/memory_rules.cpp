#include "check/memory_rules.hpp"

#include "check/buffer_rules.hpp"
#include "check/names.hpp"
#include "check/reasons.hpp"
#include "check/sanitizers.hpp"
#include "os/format.hpp"

namespace hv::check {
namespace {

Detail describe_block(const ProcessView& owner, const FreeLog::Block& block) {
  return {"block",
          os::format("{:#x} + {} bytes, {}", block.bytes.begin, block.bytes.size(),
                     describe_process(owner.pid)),
          "freed", owner.journal()->frees.stack(block)};
}

// Adds where the program freed the block whose pages are lost, if a free has unmapped them.
void describe_lost_block(Finding& finding, const ProcessView& owner, uintptr_t address) {
  if (const auto block = owner.find_freed({address, address + 1}, FreeLog::kAnyFate))
    finding.details.push_back(describe_block(owner, *block));
}

}  // namespace

std::string MemoryRules::ReceiveUser::title() const {
  return length_ == 0 ? "a receive" : "a received message of " + counted(length_, "byte");
}

Detail MemoryRules::ReceiveUser::detail() const {
  return reporter_.detail("receive", os::format("wr_id {}, {}", wr_id_, describe_process(getpid())),
                          "posted", site);
}

// A peer's one-sided request, as its target sees it. The post has no site in this process, so the
// MR's registration tells findings apart.
class MemoryRules::PeerUser final : public User {
 public:
  PeerUser(Checker& checker, uint32_t qpn, ibv_wr_opcode opcode, const ProcessView::Bytes& bytes)
      : User(checker.own.journal()->regions[checker.own.region_index(*bytes.region)].site),
        checker_(checker),
        qpn_(qpn),
        opcode_(opcode),
        bytes_(bytes.addresses) {}

  [[nodiscard]] std::string title() const override {
    return "a peer's " + name_of(kOpcodes, opcode_);
  }

  [[nodiscard]] Detail detail() const override {
    const uint32_t peer_qpn = checker_.own.qp(qpn_).dest_qpn;
    const std::shared_ptr<ProcessView> peer = checker_.view_of(peer_qpn);
    if (peer && peer->journal() && peer->qp(peer_qpn).dest_qpn == qpn_) {
      const Journal::QpEntry& entry = peer->journal()->qps[index_of(peer_qpn)];
      if ((bytes_ & os::Range{entry.target_begin, entry.target_end}) == bytes_) {
        return {"request", os::format("on QP {:#x}, {}", peer_qpn, describe_process(peer->pid)),
                "posted", peer->stack(entry.posted)};
      }
    }
    return checker_.own.describe_qp("qp", qpn_);
  }

 private:
  Checker& checker_;
  uint32_t qpn_;
  ibv_wr_opcode opcode_;
  os::Range bytes_;
};

MemoryRules::MemoryRules(Checker& owner, bool chaos)
    : checker(owner), quarantine_(HeapQuarantine::get(!chaos)), tool_(memory_tool()) {
  quarantine_.attach(checker.own.journal()->frees);
  // The tool's view is in this process, so this process has to make every access itself.
  if (tool_) checker.driver.regions.keep_peers_out();
}

MemoryRules::~MemoryRules() { quarantine_.detach(checker.own.journal()->frees); }

std::unique_ptr<verbs::QpObserver> MemoryRules::observe(verbs::Qp& qp) {
  return std::make_unique<BufferRules>(*this, qp);
}

void MemoryRules::registered(const mr::Region& region) {
  quarantine_.forget(region.registration().range);
}

void MemoryRules::deregistering(const mr::Region& region) {
  const mr::KeyEntry& entry = *checker.driver.shared.keys.find(region.lkey());
  const auto loss = checker.own.find_loss(entry, region.registration().range);
  if (!loss) return;
  const Site site = checker.here();
  // Routine: a registration cache hears of an unmapping only after it.
  checker.reporter.report({Rule::kUnmappedWhileRegistered, site, {}, true, true}, [&] {
    Finding finding{os::format("a region is deregistered after its page at {:#x} was {}",
                               loss->address, loss->how),
                    {checker.reporter.call_detail(site)}};
    describe_lost_block(finding, checker.own, loss->address);
    checker.own.describe_region(finding.details, region.lkey());
    return finding;
  });
}

void MemoryRules::posting(const ibv_recv_wr& wr, uint16_t& mark) {
  const ReceiveUser user(checker.reporter, mark, wr.wr_id);
  for (const ibv_sge& sge : std::span(wr.sg_list, wr.num_sge)) {
    // The device writes only as many bytes as the message has, and the poll checks those.
    if (!check_posted(checker.own, sge, user))
      check_addressable({sge.addr, std::min(sge.length, 1U), sge.lkey}, user);
  }
}

// A receive's bytes are checked when it is polled, where its post is known.
void MemoryRules::accessing(uint32_t qpn, ibv_wr_opcode opcode, const mr::Extent& extent,
                            uint32_t length) {
  if (opcode == IBV_WR_SEND || !extent.region) return;
  const ProcessView::Bytes bytes{extent.region, extent.bytes(length)};
  if (!tool_ && !bytes.may_be_gone()) return;
  const PeerUser user(checker, qpn, opcode, bytes);
  const auto block = checker.own.find_freed(bytes.addresses, FreeLog::kHeld);
  if (!block) {
    check_addressable(bytes, user);
  } else if (!checker.own.journal()->frees.reported(*block)) {
    report_freed(checker.own, bytes, *block, user, false);
  }
}

bool MemoryRules::check_posted(ProcessView& owner, const ibv_sge& bytes, const User& user) {
  const std::optional<ProcessView::Bytes> found = owner.locate(bytes);
  if (!found || !found->may_be_gone()) [[likely]]
    return false;
  if (check_pages(owner, bytes, user)) return true;
  if (const auto block = owner.find_freed(found->addresses, FreeLog::kHeld)) {
    owner.journal()->frees.reported(*block) = true;
    report_freed(owner, *found, *block, user, false);
    return true;
  }
  // What check_retired() finds was then freed after this post.
  if (&owner == &checker.own) quarantine_.forget(found->addresses);
  return false;
}

bool MemoryRules::check_pages(ProcessView& owner, const ibv_sge& bytes, const User& user) {
  const std::optional<ProcessView::Loss> loss = owner.find_loss(bytes);
  if (!loss) return false;
  checker.reporter.report({Rule::kUnmappedWhileRegistered, user.site}, [&] {
    Finding finding{os::format("a region is used after its page at {:#x} was {}; hardware would "
                               "go on using the old page",
                               loss->address, loss->how),
                    {user.detail()}};
    describe_lost_block(finding, owner, loss->address);
    owner.describe_region(finding.details, bytes.lkey);
    finding.details.push_back(
        help("deregister memory before free or munmap, and register what takes its place"));
    return finding;
  });
  return true;
}

bool MemoryRules::check_retired(const ibv_sge& bytes, const User& user,
                                const std::function<bool()>& may_know) {
  const std::optional<ProcessView::Bytes> found = checker.own.locate(bytes);
  if (!found) return false;
  if (found->may_be_gone()) [[unlikely]] {
    if (const auto block = checker.own.find_freed(found->addresses, FreeLog::kAnyFate)) {
      if (!may_know()) report_freed(checker.own, *found, *block, user, true);
      return true;
    }
  }
  return tool_ && !may_know() && check_addressable(*found, user);
}

void MemoryRules::report_freed(ProcessView& owner, const ProcessView::Bytes& bytes,
                               const FreeLog::Block& block, const User& user, bool after_post) {
  checker.reporter.report({Rule::kUseAfterFree, user.site}, [&] {
    const os::Range both = bytes.addresses & block.bytes;
    Finding finding{
        os::format("{} touches {} at {:#x}, in a heap block that {}", user.title(),
                   counted(both.size(), "byte"), both.begin,
                   after_post ? "was freed before the completion was polled" : "has been freed"),
        {user.detail(), describe_block(owner, block)}};
    owner.describe_region(finding.details, bytes.region->lkey);
    finding.details.push_back(help(
        "free a buffer only when its requests have completed, and no peer can still name it; or "
        "deregister it first"));
    return finding;
  });
}

bool MemoryRules::check_addressable(const ibv_sge& bytes, const User& user) {
  if (!tool_) [[likely]]
    return false;
  const std::optional<ProcessView::Bytes> found = checker.own.locate(bytes);
  return found && check_addressable(*found, user);
}

bool MemoryRules::check_addressable(const ProcessView::Bytes& bytes, const User& user) {
  const std::optional<uintptr_t> address =
      tool_ ? first_unaddressable(bytes.addresses) : std::nullopt;
  if (!address) return false;
  checker.reporter.report({Rule::kUnaddressableBuffer, user.site}, [&] {
    Surroundings around = surroundings_of(*address, checker.reporter, user.has_landed());
    Finding finding{os::format("{} touches {:#x}, which {} says is {}", user.title(), *address,
                               tool_, around.place.empty() ? "not addressable" : around.place),
                    {user.detail()}};
    std::ranges::move(around.details, std::back_inserter(finding.details));
    checker.own.describe_region(finding.details, bytes.region->lkey);
    finding.details.push_back(
        help("the device checks only the region's bounds; keep each request inside a live buffer"));
    return finding;
  });
  return true;
}

}  // namespace hv::check
