#include "check/calls.hpp"

#include <sys/stat.h>

#include "check/chaos.hpp"
#include "check/checker.hpp"
#include "check/faults.hpp"
#include "check/lifetime_rules.hpp"
#include "check/list_rules.hpp"
#include "check/memory_rules.hpp"
#include "check/path_rules.hpp"
#include "check/refusals.hpp"
#include "check/repost_chaos.hpp"
#include "check/sanitizers.hpp"
#include "check/tracer.hpp"
#include "check/usage.hpp"

namespace hv::check {
namespace {

template <class Synced>
int sync_with(const std::function<int()>& sync, Synced synced) {
  Process* process = Process::peek();
  if (!process || !process->options.faults.has(FaultSpec::Kind::kPowerLoss)) return sync();
  const uint64_t before = process->undo_log.recorded();
  if (const int result = sync(); result != 0) return result;
  synced([&](const UndoLog::Part& part) { process->undo_log.synced(part, before); });
  return 0;
}

}  // namespace

void begin(const verbs::Call& call) {
  Process* process = Process::get();
  if (!process) [[likely]]
    return;
  if (process->options.check && !verbs::call_observer) verbs::call_observer = &refusal_rules();
  if (!process->options.faults.specs.empty()) inject_into(*process, call);
}

void posted(verbs::Qp& qp, const ibv_send_wr* head, const ibv_send_wr* bad_wr) {
  Reporter& reporter = Process::peek()->reporter;
  check_list(reporter, &qp.sq, head, bad_wr);
  if (qp.type() != IBV_QPT_UD) return;
  for (const ibv_send_wr* wr = head; wr != bad_wr; wr = wr->next)
    check_destination(reporter, qp, *wr);
}

void posted(const verbs::Object& queue, const ibv_recv_wr* head, const ibv_recv_wr* bad_wr) {
  check_list(Process::peek()->reporter, &queue, head, bad_wr);
}

verbs::Driver& with_observers(verbs::Driver& driver) {
  Process* process = Process::get();
  if (!process) return driver;
  if (process->options.needs_collector()) process->collector.note_open_device();
  // The checker comes first, to see requests and completions before the others change them.
  auto owned =
      process->options.check ? std::make_unique<Checker>(driver, process->reporter) : nullptr;
  Checker* checker = owned.get();
  driver.observers.add(std::move(owned));
  if (checker) driver.observers.add(make_usage_counter(process->collector.tally().usage));
  if (process->options.chaos) driver.observers.add(make_chaos(*process));
  if (!process->options.faults.specs.empty()) driver.observers.add(make_faults(driver, *process));
  if (process->options.chaos) driver.observers.add(make_repost_chaos(driver, *process));
  if (checker) {
    // The rules on memory come after chaos, to see buffers as it leaves them.
    driver.observers.add(std::make_unique<MemoryRules>(*checker, process->options.chaos));
    driver.observers.add(make_lifetime_rules(*checker));
    driver.observers.add(make_thread_order());
  }
  // The tracer changes nothing, and records what the others have decided.
  if (process->options.trace) driver.observers.add(make_tracer(process->collector));
  return driver;
}

bool is_checking() {
  const Process* process = Process::get();
  return process && process->options.check;
}

void fetched(const rdma_cm_event& event, uint32_t qpn) {
  if (Process* process = Process::peek(); process && process->options.trace)
    trace_cm_event(process->collector, event, qpn);
}

void after_fork_in_child() {
  Process::forget_parent();
  verbs::call_observer = nullptr;
}

int sync_pages(os::Range range, const std::function<int()>& sync) {
  return sync_with(sync, [&](const auto& note) {
    os::Maps().for_each({range.begin, os::page_ceiling(range.end)},
                        [&](const os::Vma& vma) { note(UndoLog::Part::of(vma)); });
  });
}

int sync_file(int fd, const std::function<int()>& sync) {
  return sync_with(sync, [&](const auto& note) {
    // Some file systems give fstat another device than their mappings show, so only the
    // inode is compared.
    struct stat file {};
    if (fstat(fd, &file) != 0) return;
    os::Maps().for_each(os::kAllAddresses, [&](const os::Vma& vma) {
      if (vma.inode == file.st_ino) note({vma.device, vma.inode, os::kAllAddresses});
    });
  });
}

}  // namespace hv::check
