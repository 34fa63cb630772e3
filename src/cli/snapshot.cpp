#include "snapshot.hpp"

#include <filesystem>
#include <fstream>

#include "check/words.hpp"
#include "fabric/cluster/directory.hpp"
#include "proc.hpp"
#include "queue/receive_list.hpp"
#include "shm/segment_header.hpp"

namespace hv::cli {
namespace {

namespace fs = std::filesystem;
using LinkKind = shm::QpStatistics::Link;

std::string name_of_process(const fs::path& process) {
  std::string name;
  std::getline(std::ifstream(process / "comm"), name, '\0');
  return name.substr(0, name.size() - name.ends_with('\n'));
}

const char* way_to_memory(const shm::QpRecord& record) {
  if (record.statistics.link == LinkKind::kNone) return "";
  if (record.statistics.link != LinkKind::kLocal) return "packets";
  switch (record.statistics.ways) {
    case 0:
      return "";
    case shm::QpStatistics::kMapped:
      return "mapped";
    case shm::QpStatistics::kRing:
      return "ring";
    case shm::QpStatistics::kSystemCall:
      return "copied";
    default:
      return "mixed";
  }
}

// The difference of two counters, clamped, since their process changes them between our reads.
uint32_t distance(uint64_t from, uint64_t to, uint32_t most) {
  return static_cast<uint32_t>(std::clamp<int64_t>(static_cast<int32_t>(to - from), 0, most));
}

QpSnapshot snapshot_qp(os::SegmentView segment, const shm::QpRecord& record, uint32_t number) {
  constexpr std::array kLinks{"", "local", "socket", "wire"};
  const shm::QpStatistics& counts = record.statistics;
  const uint32_t retired = record.sends.retired;
  const uint32_t signaled = record.sends.signaled;
  const uint32_t posted = record.sends.posted;
  const uint32_t used = distance(retired, posted, counts.send_depth);
  QpSnapshot qp{.number = number,
                .type = check::name_of(check::kQpTypes, record.type),
                .state = check::name_of(check::kQpStates, record.load_state()),
                .link = kLinks.at(static_cast<size_t>(LinkKind{counts.link}) % kLinks.size()),
                .memory = way_to_memory(record),
                .sends = {used, counts.send_depth},
                .unsignaled = std::min(posted - signaled, used),
                .requests = posted,
                .sent_bytes = counts.sent_bytes,
                .received_bytes = counts.received_bytes,
                .peer_written_bytes = record.peer_traffic.written_bytes,
                .peer_read_bytes = record.peer_traffic.read_bytes,
                .retries = counts.retries,
                .rnr_retries = counts.rnr_retries,
                .drops = counts.dropped_sends + counts.dropped_packets,
                .errors = counts.send_errors + counts.receive_errors};
  if (record.type != IBV_QPT_UD && !qp.link.empty()) {
    qp.peer_qpn = record.dest_qpn;
    qp.peer_address =
        std::bit_cast<os::Address>(std::array<uint64_t, 2>{counts.peer[0], counts.peer[1]}).text();
  }
  if (const uint32_t offset = record.receives; offset != 0) {
    const auto& header = *segment.at<queue::ReceiveHeader>(offset);
    // Relaxed: the cursor is only shown, and no WQE is read through it.
    const uint64_t taken = queue::Cursor{header.cursor.load(std::memory_order_relaxed)}.ticket();
    qp.receives = {distance(taken, header.next_ticket, header.depth), header.depth};
    qp.srq = header.srq;
  }
  return qp;
}

ProcessSnapshot snapshot_process(const fs::path& process, const OwnSegment& own) {
  const os::SegmentView segment = own.view();
  const shm::SegmentHeader& shared = own.header();
  const shm::SegmentHeader::Identity& identity = shared.identity;
  ProcessSnapshot snapshot{std::stoi(process.filename()),
                           name_of_process(process),
                           is_stopped(process),
                           identity.memory,
                           {{"received", shared.wire.received},
                            {"malformed", shared.wire.malformed},
                            {"corrupt", shared.wire.corrupt},
                            {"foreign", shared.wire.foreign},
                            {"overflow", shared.wire.overflow}}};
  snapshot.run = identity.run;
  snapshot.host = cluster::host_of(process);
  for (uint32_t i = 0; i < std::min<uint32_t>(identity.qps_used, kMaxQp); ++i) {
    if (shared.qps[i].type == 0) continue;
    const uint32_t number = identity.block << kQpIndexBits | i;
    snapshot.qps.push_back(snapshot_qp(segment, shared.qps[i], number));
    snapshot.qps.back().device = shared.device_name(shared.qps[i]);
  }
  return snapshot;
}

// A daemon has left its ancestors, and in a nested run or a cluster a process names another run.
bool belongs_to(const ProcessSnapshot& process, pid_t run) {
  constexpr int kDeepest = 1000;  // Ids may be reused while we walk.
  pid_t ancestor = process.pid;
  for (int depth = 0; depth < kDeepest && ancestor != run && ancestor != 0; ++depth) {
    const std::string parent = status_field(os::format("/proc/{}", ancestor), "PPid:");
    ancestor = check::number_in<pid_t>(parent).value_or(0);
  }
  return ancestor == run || process.run == run;
}

}  // namespace

std::vector<ProcessSnapshot> snapshot_processes(std::optional<pid_t> run) {
  std::vector<ProcessSnapshot> processes;
  for (const fs::path& process : process_folders()) {
    if (const std::optional<OwnSegment> segment = OwnSegment::of(process))
      processes.push_back(snapshot_process(process, *segment));
  }
  if (run)
    std::erase_if(processes, [&](const auto& process) { return !belongs_to(process, *run); });
  std::ranges::sort(processes, {}, &ProcessSnapshot::pid);
  return processes;
}

}  // namespace hv::cli
