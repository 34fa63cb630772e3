#include "collector.hpp"

#include <poll.h>
#include <unistd.h>

#include <iostream>

#include "check/words.hpp"
#include "os/unix_socket.hpp"
#include "timeline.hpp"

namespace hv::cli {
namespace {

std::string describe_usage(const check::Usage& usage) {
  if (usage.processes == 0) return "no process opened a device";
  const std::string who =
      os::format("{} process{} opened a device", usage.processes, usage.processes == 1 ? "" : "es");
  if (usage.requests + usage.receives == 0) return who + ", but completed no request or receive";
  return os::format(
      "{}, and completed {} ({}) and {} ({})", who, check::counted(usage.requests, "request"),
      check::counted(usage.request_bytes, "byte"), check::counted(usage.receives, "receive"),
      check::counted(usage.receive_bytes, "byte"));
}

}  // namespace

Collector::Collector(const Settings& settings, Suppressions suppressions)
    : options_(settings),
      trace_path_(settings.trace),
      log_(settings.report, std::move(suppressions)) {}

void Collector::add(os::Fd socket) {
  const pid_t pid = os::credentials(socket).pid;
  sources_.push_back({std::move(socket), pid});
}

void Collector::collect(std::initializer_list<int> others, std::chrono::milliseconds timeout) {
  std::vector<pollfd> watched;
  for (const int other : others) watched.push_back({other, POLLIN});
  for (const os::Fd& listener : listeners_)
    watched.push_back({out_of_descriptors_ ? -1 : listener.get(), POLLIN});
  for (const Source& source : sources_) watched.push_back({source.socket.get(), POLLIN});
  poll(watched.data(), watched.size(), static_cast<int>(timeout.count()));
  accept_all();
  read_all();
}

void Collector::stop_listening() {
  // What is on its way can still be accepted and read after a shutdown, but no more can be sent.
  for (const os::Fd& listener : listeners_) shutdown(listener.get(), SHUT_RD);
  for (accept_all(); !sources_.empty(); accept_all()) {
    for (const Source& source : sources_) shutdown(source.socket.get(), SHUT_RD);
    read_all();
  }
}

void Collector::accept_all() {
  for (const os::Fd& listener : listeners_) {
    while (os::Fd socket = os::accept_from(listener)) {
      // Only our user can reach a path. Credentials may be unclear once a sender has ended.
      if (os::has_path(listener) || os::is_our_user(os::credentials(socket)))
        add(std::move(socket));
    }
    out_of_descriptors_ = errno == EMFILE || errno == ENFILE;
  }
}

void Collector::read_all() {
  sources_.remove_if([this](Source& source) {
    if (read_from(source)) return false;
    read_tally(source);
    post_mortems_.read(source.tally, source.counted.exited_well == 0);
    out_of_descriptors_ = false;
    return true;
  });
}

// False once the process has closed its end.
bool Collector::read_from(Source& source) {
  const auto receive = [&] {
    return os::receive_message(source.socket, std::as_writable_bytes(std::span(buffer_)),
                               &source.tally);
  };
  ssize_t size = 0;
  while ((size = receive()) > 0) {
    if (const auto finding = check::Finding::decode({buffer_.data(), static_cast<size_t>(size)}))
      take(source, *finding);
  }
  return size < 0 && errno == EAGAIN;
}

void Collector::take(Source& source, const check::Finding& finding) {
  if (options_.trace) {
    trace_.name_process(source.pid,
                        finding.process + (finding.host.empty() ? "" : " on " + finding.host),
                        finding.command);
  }
  if (finding.rule.empty() && !finding.message.empty()) trace_.add_link_change(source.pid, finding);
  const auto slot = check::number_in<size_t>(finding.slot);
  if (!slot || *slot >= check::Tally::kSlots) return;  // A greeting has none.
  const Log::Added added = log_.add(finding);
  source.totals[*slot] = &added.total;
  if (options_.trace && added.shown) trace_.add_finding(source.pid, finding);
}

void Collector::read_tally(Source& source) {
  check::Tally now;
  if (pread(source.tally.get(), &now, sizeof now, 0) != sizeof now) return;
  const check::Tally& before = source.counted;
  for (const auto& [slot, total] : source.totals)
    total->times += now.repeats[slot] - before.repeats[slot];
  for (const auto counter : check::kUsageCounters)
    usage_.*counter += now.usage.*counter - before.usage.*counter;
  if (options_.trace)
    trace_.read(source.pid, source.tally, before.trace_records, now.trace_records);
  all_exited_well_ &= now.exited_well != 0;
  source.counted = now;
}

void Collector::report_unused_device() {
  constexpr auto kRule = static_cast<size_t>(check::Rule::kDeviceUnused);
  const check::Level level = options_.levels[kRule].value_or(check::kRules[kRule].level);
  check::Finding finding{
      "no process opened a device, so nothing was checked",
      {{"cause",
        "the program may have fallen back to TCP or shared memory; see its transport "
        "settings and its log"},
       {"cause", "it may be linked statically, or be set-user-ID, so that nothing is preloaded"},
       {"cause",
        "its environment may have lost LD_PRELOAD or the HOSTVERBS_ variables, as under "
        "sudo, ssh or env -i"}}};
  finding.rule = finding.identity = check::kRules[kRule].id;
  finding.level = level == check::Level::kError ? "error" : "note";
  log_.add(finding);
}

void Collector::conclude(const Ending& ending) {
  accept_all();
  read_all();
  for (Source& source : sources_) read_tally(source);

  if (ending.failed) {
    for (const Source& source : sources_) post_mortems_.read(source.tally, false);
    for (const check::Finding& finding : post_mortems_.findings()) log_.add(finding);
  }
  if (options_.check) {
    if (usage_.processes == 0 && ending.expects_device && !ending.lives_on) report_unused_device();
    // A probe that was refused may be why the program failed, or left the device alone.
    if (ending.failed || usage_.requests + usage_.receives == 0) log_.show_routine_notes();
    std::vector<std::string> remarks{describe_usage(usage_)};
    remarks.insert(remarks.end(), ending.remarks.begin(), ending.remarks.end());
    log_.show_summary(remarks);
  }
  if (options_.trace) trace_is_whole_ = write_timeline(trace_, trace_path_);
}

}  // namespace hv::cli
