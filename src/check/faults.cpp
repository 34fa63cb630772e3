#include "check/faults.hpp"

#include "check/refusals.hpp"
#include "verbs/qp.hpp"

namespace hv::check {
namespace {

using Mishap = FaultSpec::Kind;

constexpr Fault kInjected{Reason::kInjected, "--fault"};
// How long a reordered packet is held, so that the packets behind it can pass.
constexpr os::Duration kReorderDelay = std::chrono::milliseconds(1);

// True for the verbs that fail after a fatal error: they go to the kernel on hardware, and do not
// release anything.
bool needs_a_live_device(std::string_view verb) {
  return std::ranges::any_of(
             std::array{"_create_", "_alloc_", "reg_mr", "_modify_", "_resize_", "_query_",
                        "_open_", "_attach_", "_resolve_", "_connect", "_accept", "_listen"},
             [&](const char* part) { return verb.find(part) != std::string_view::npos; }) &&
         verb != "ibv_dereg_mr";
}

// Injects a device's faults. `mutex_` guards the agenda of timed faults, and the thread that
// receives packets is the only user of `changes_a_file_`.
class Faults final : public verbs::Observer {
 public:
  Faults(verbs::Driver& driver, Process& process)
      : driver_(driver), process_(process), timer_(driver.loop, [this] { act(); }) {
    for (const FaultSpec& spec : process.options.faults.specs) {
      if (spec.when.after && happens_once(spec))
        schedule(process.triggers.start + *spec.when.after, {&spec});
    }
  }

  std::unique_ptr<verbs::QpObserver> observe(verbs::Qp& qp) override;

  void registered(const mr::Region& region) override {
    const mr::Registration& wanted = region.registration();
    if (loses_power_ && (wanted.access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC))) {
      process_.undo_log.add_region(region.lkey(), wanted.range);
    }
  }
  void deregistering(const mr::Region& region) override {
    process_.undo_log.remove_region(region.lkey());
  }

  void decide(verbs::Fate& fate) override {
    if (fired(Mishap::kDrop, fate.device)) fate.copies = 0;
    if (fired(Mishap::kDuplicate, fate.device)) fate.copies *= 2;
    if (fired(Mishap::kReorder, fate.device)) fate.delay += kReorderDelay;
    if (const FaultSpec* delay = fired(Mishap::kDelay, fate.device)) fate.delay += *delay->duration;
  }

  void changing(os::Range bytes) override {
    changes_a_file_ = loses_power_ && process_.undo_log.record(driver_.regions.memory, bytes);
  }
  void changed() override {
    if (changes_a_file_ && fired(Mishap::kPowerLoss)) lose_power();
  }

  // Counts a posted WR as an occasion. Returns the spec that fails the WR, or null.
  const FaultSpec* count_request(ibv_wr_opcode opcode, const verbs::Device& poster) {
    for (const Mishap kind : {Mishap::kPortDown, Mishap::kDeviceFatal}) {
      const FaultSpec* spec = fired(kind, &poster);
      if (!spec || poster.is_down_for(verbs::DownCause::kFault)) continue;
      for (verbs::Device& device : driver_.devices) {
        // At once, so that this WR does not get out.
        if (spec->applies_to(device.info)) device.set_down_silently(verbs::DownCause::kFault);
      }
      schedule(os::Clock::now(), {spec});
    }
    return process_.triggers.fired([&](const FaultSpec& spec) {
      return (spec.opcodes >> opcode & 1) && spec.applies_to(poster.info);
    });
  }

 private:
  // The start or the end of a fault that happens once.
  struct Appointment {
    const FaultSpec* spec;
    bool ends = false;
  };

  static bool happens_once(const FaultSpec& spec) {
    return spec.kind >= Mishap::kPortDown && spec.kind <= Mishap::kPowerLoss;
  }

  // Counts an occasion for the specs of one kind, but for the timed ones, which act() fires.
  const FaultSpec* fired(Mishap kind, const verbs::Device* device = nullptr) {
    return process_.triggers.fired([&](const FaultSpec& spec) {
      return spec.kind == kind && !(spec.when.after && happens_once(spec)) &&
             (spec.device.empty() || (device && spec.applies_to(device->info)));
    });
  }

  void lose_power() {
    process_.undo_log.lose_power(driver_.regions.memory, Dice({process_.triggers.seed}));
  }

  void schedule(os::Instant when, Appointment appointment) {
    const std::lock_guard held(mutex_);
    agenda_.emplace(when, appointment);
    timer_.set(agenda_.begin()->first);
  }

  void act() {
    std::unique_lock held(mutex_);
    if (agenda_.empty()) return;
    const auto [spec, ends] = agenda_.extract(agenda_.begin()).mapped();
    if (!agenda_.empty()) timer_.set(agenda_.begin()->first);
    held.unlock();
    if (spec->kind == Mishap::kPowerLoss) return lose_power();
    if (process_.device_dead) return;
    if (spec->kind == Mishap::kPortDown) {
      if (!ends && spec->duration) schedule(os::Clock::now() + *spec->duration, {spec, true});
      for (verbs::Device& device : driver_.devices) {
        if (spec->applies_to(device.info)) device.set_down(verbs::DownCause::kFault, !ends);
      }
      return;
    }
    process_.device_dead = true;
    for (verbs::Device& device : driver_.devices) {
      device.set_down_silently(verbs::DownCause::kFault);
      device.announce(IBV_EVENT_DEVICE_FATAL);
    }
    for (const auto& [qpn, qp] : driver_.objects.qps) qp->fail(std::nullopt);
  }

  verbs::Driver& driver_;
  Process& process_;
  const bool loses_power_ = process_.options.faults.has(Mishap::kPowerLoss);
  bool changes_a_file_ = false;
  std::mutex mutex_;
  std::multimap<os::Instant, Appointment> agenda_;
  os::EventLoop::Timer timer_;
};

// Fails the WRs of one QP that a spec has picked at their post. The send lock guards it.
class QpFaults final : public verbs::QpObserver {
 public:
  QpFaults(Faults& faults, const verbs::Device& device) : faults_(faults), device_(device) {}

  void posting(const ibv_send_wr& wr, uint32_t count) override {
    if (const FaultSpec* spec = faults_.count_request(wr.opcode, device_))
      doomed_.emplace(count, spec->result);
  }
  Outcome admit(uint32_t count) override {
    const auto found = doomed_.find(count);
    return found == doomed_.end()
               ? Outcome{}
               : Outcome::failed(static_cast<ibv_wc_status>(found->second), kInjected);
  }
  void finished(uint32_t count, const Outcome&) override { doomed_.erase(count); }
  void emptied(bool) override { doomed_.clear(); }

 private:
  Faults& faults_;
  const verbs::Device& device_;
  std::map<uint32_t, int> doomed_;  // The status to fail with, by the WR's count.
};

std::unique_ptr<verbs::QpObserver> Faults::observe(verbs::Qp& qp) {
  return std::make_unique<QpFaults>(*this, qp.device());
}

}  // namespace

void inject_into(Process& process, const verbs::Call& call) {
  if (!process.device_dead && !process.options.faults.has(Mishap::kVerb)) return;
  const std::string verb = verb_of(&call);
  if (process.device_dead && needs_a_live_device(verb)) refuse(EIO, kInjected);
  if (const FaultSpec* spec =
          process.triggers.fired([&](const FaultSpec& one) { return one.verb == verb; })) {
    refuse(spec->result, kInjected);
  }
}

std::unique_ptr<verbs::Observer> make_faults(verbs::Driver& driver, Process& process) {
  return std::make_unique<Faults>(driver, process);
}

}  // namespace hv::check
