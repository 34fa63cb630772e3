#include "check/process_view.hpp"

#include <cstring>

#include "check/names.hpp"
#include "check/reporter.hpp"
#include "mr/memory_events.hpp"
#include "os/format.hpp"

namespace hv::check {

using mr::KeyEntry;

ProcessView::ProcessView(verbs::MappedProcess process)
    : shared(*process.segment.at<shm::SegmentHeader>(0)),
      pid(process.pid),
      process_(std::move(process)) {
  try {
    if (!maps_.emplace(pid, process_.thread)) maps_.reset();
  } catch (const os::Error&) {
    // That process's pages then go unchecked.
  }
}

Journal* ProcessView::journal() const {
  static_assert(sizeof(Journal) <= os::kLongestArray);
  const uint32_t offset = shared.identity.journal;
  return offset != 0 ? process_.segment.at<Journal>(offset) : nullptr;
}

std::string ProcessView::stack(const Journal::Stack& stack) const {
  constexpr size_t kLongest = 1 << 14;
  const auto& texts = journal()->texts;
  // Acquire: the text is in the journal. Pairs with the release in Checker::note().
  const size_t start = stack.load(std::memory_order_acquire) % texts.size();
  return {&texts[start], strnlen(&texts[start], std::min(kLongest, texts.size() - start))};
}

const KeyEntry* ProcessView::region(uint32_t key) const {
  const KeyEntry* entry = shared.keys.find(key);
  // Acquire: the entry's other fields are valid. Pairs with the release in Region::publish().
  return entry && (entry->access.load(std::memory_order_acquire) & KeyEntry::kLive) &&
                 (entry->lkey == key || entry->rkey == key)
             ? entry
             : nullptr;
}

const Journal::Tombstone* ProcessView::tombstone(uint32_t key) const {
  if (!journal() || key == 0) return nullptr;
  for (const Journal::Tombstone& one : journal()->tombstones) {
    if (one.lkey == key || one.rkey == key) return &one;
  }
  return nullptr;
}

std::optional<ProcessView::Bytes> ProcessView::locate(const ibv_sge& bytes) const {
  const KeyEntry* entry = region(bytes.lkey);
  if (!entry) return std::nullopt;
  const uint64_t first = entry->address;
  const uint64_t address = first + (bytes.addr - entry->iova);
  const os::Range inside =
      os::Range{address, address + bytes.length} & os::Range{first, first + entry->length};
  if (inside.empty()) return std::nullopt;
  return Bytes{entry->window ? &shared.keys.entries[region_index(*entry)] : entry, inside};
}

std::optional<FreeLog::Block> ProcessView::find_freed(os::Range addresses, uint64_t fates) const {
  return journal() ? journal()->frees.find(addresses, fates) : std::nullopt;
}

std::optional<ProcessView::Loss> ProcessView::find_loss(const ibv_sge& bytes) {
  const std::optional<Bytes> found = locate(bytes);
  if (!found || !found->may_be_gone()) return std::nullopt;
  const auto loss = find_loss(*found->region, found->addresses);
  // Deregistration, and the end of the process, change mappings too.
  return loss && region(bytes.lkey) && alive() ? loss : std::nullopt;
}

bool ProcessView::has_lost(std::span<const ibv_sge> sges) {
  return std::ranges::any_of(sges, [&](const ibv_sge& sge) { return find_loss(sge).has_value(); });
}

std::optional<ProcessView::Loss> ProcessView::find_loss(const KeyEntry& entry,
                                                        os::Range addresses) {
  const std::lock_guard held(looking_);
  if (!maps_ || entry.on_demand()) return std::nullopt;
  if (maps_->method() == os::Maps::Method::kQuery) return look(entry, addresses);
  // Before Linux 6.11 a look takes tens of microseconds, so looks get one second, and then a tenth
  // of the time. A loss is confirmed by a second look, since a listing may skip lines if another
  // thread maps something meanwhile.
  const os::Instant start = os::Clock::now();
  if (paid_until_ > start + std::chrono::seconds(10)) return std::nullopt;
  const auto loss = look(entry, addresses) ? look(entry, addresses) : std::nullopt;
  paid_until_ = std::max(paid_until_, start) + 10 * (os::Clock::now() - start);
  return loss;
}

std::optional<ProcessView::Loss> ProcessView::look(const KeyEntry& entry, os::Range addresses) {
  const uint64_t inode = journal() ? uint64_t{journal()->regions[region_index(entry)].inode} : 0;
  maps_->rewind();
  for (uintptr_t at = addresses.begin; at < addresses.end;) {
    const std::optional<os::Vma> vma = maps_->next(at);
    if (!vma || vma->range.begin > at) return Loss{at, "unmapped"};
    if (inode != 0 && vma->inode != inode) return Loss{at, "replaced"};
    at = vma->range.end;
  }
  // Replaced private pages show no other inode, but their owner has had a memory event for them.
  if (pid == getpid() && (entry.cautions_for(addresses) & KeyEntry::kIrregular) &&
      mr::events::Inspection(entry, addresses).unmapped)
    return Loss{std::max<uintptr_t>(addresses.begin, entry.irregular_begin), "replaced"};
  return std::nullopt;
}

void ProcessView::describe_region(std::vector<Detail>& details, uint32_t key) const {
  const auto line = [&](const auto& one, const std::string& more) {
    return os::format("lkey {:#x}, rkey {:#x}, {:#x} + {} bytes, {}{}", uint32_t{one.lkey},
                      uint32_t{one.rkey}, uint64_t{one.iova}, uint64_t{one.length}, more,
                      describe_process(pid));
  };
  if (const KeyEntry* entry = region(key)) {
    // Relaxed: region() has read it with acquire.
    const uint32_t access = entry->access.load(std::memory_order_relaxed) & ~KeyEntry::kLive;
    details.push_back(
        {"region",
         line(*entry, (access ? names_of_bits(kAccessFlags, access) : "no access flags") + ", "),
         "registered",
         journal() ? stack(journal()->regions[region_index(*entry)].registered) : ""});
  } else if (const Journal::Tombstone* gone = tombstone(key)) {
    details.push_back({"region", line(*gone, ""), "registered", stack(gone->registered)});
    details.push_back({"", "", "deregistered", stack(gone->deregistered)});
  }
}

Detail ProcessView::describe_qp(std::string label, uint32_t qpn) const {
  const shm::QpRecord& record = qp(qpn);
  if (!alive() || record.type == 0) {
    return {std::move(label),
            os::format("{} {} QP {:#x}", describe_process(pid), alive() ? "has no" : "had", qpn)};
  }
  const ibv_qp_state state = record.load_state();
  // As in name_of_qp().
  const std::string device =
      record.device != 0 ? " of " + printable(shared.device_name(record)) : "";
  std::string text = os::format("{} QP {:#x}{} in {}, ", name_of(kQpTypes, record.type), qpn,
                                device, name_of(kQpStates, state));
  if (record.type == IBV_QPT_UD) {
    text += os::format("qkey {:#x}, ", uint32_t{record.qkey});
  } else if (state >= IBV_QPS_RTR) {
    text += os::format("dest_qp_num {:#x}, rq_psn {:#x}, MTU {}, ", uint32_t{record.dest_qpn},
                       record.expected_psn(), mtu_bytes(record.mtu));
  }
  Detail detail{std::move(label), text + describe_process(pid)};
  if (const Journal* sites = journal()) {
    const Journal::QpEntry& entry = sites->qps[index_of(qpn)];
    const std::string connected = stack(entry.connected);
    detail.action = connected.empty() ? "created" : "taken to RTR";
    detail.stack = connected.empty() ? stack(entry.created) : connected;
  }
  return detail;
}

}  // namespace hv::check
