// Opening and closing devices, and what a fork or an exit does to them.

#include <cstring>

#include "abi/device_list.hpp"
#include "abi/entry.hpp"
#include "check/lifetime_rules.hpp"
#include "check/options.hpp"
#include "cm/manager.hpp"
#include "mr/shareable.hpp"
#include "os/complain.hpp"
#include "os/format.hpp"
#include "shim/aligned.hpp"
#include "shim/leaving.hpp"
#include "shim/memory.hpp"
#include "transport/links.hpp"

namespace hv::abi {
namespace {

// The driver and the layers on top of it. They exist while the process has any device open.
struct Running {
  ~Running() { driver.loop.stop(); }
  // True if the program has closed the driver's descriptors.
  [[nodiscard]] bool lost() const { return driver.segment.lost(); }
  // For a process that is about to leave the devices. Returns until when it should stay, to answer
  // retransmits.
  os::Instant wind_down() {
    shm::collect_counts(driver.shared, *driver.links.page());
    return links.wind_down();
  }

  const Settings settings = Settings::from_environment(check::Options::review);
  verbs::Driver driver{settings, check::Options(settings).profile};
  transport::Links links{check::with_observers(driver), settings};
  cm::Manager manager{driver};
  Running* abandoned_before = nullptr;
};

// The process's open contexts, guarded by `mutex`. It has no destructor, since at exit other
// threads may still be using a device.
struct OpenState {
  std::mutex mutex;
  Running* running = nullptr;    // Not null while a context is open.
  Running* abandoned = nullptr;  // Kept in a list, so that leak checkers find them.
  size_t contexts = 0;
  os::Published<verbs::Context*> newest;
  os::Relaxed<pid_t> opened_in;
} process;

// Runs `work` on the driver, if there is a usable one, in a process that is exiting or closing its
// descriptors.
template <class Work>
void with_running_device(Work work) {
  // The child of a vfork or of a bare clone sees its parent's device.
  if (process.opened_in != getpid()) return;
  const os::InLibrary in_library;
  const os::NoCancel no_cancel;
  // This may run in a signal handler, and the interrupted code may hold the mutex for ever.
  const os::Instant end = os::Clock::now() + std::chrono::milliseconds(100);
  std::unique_lock lock(process.mutex, std::defer_lock);
  for (os::Backoff backoff; !lock.try_lock(); backoff.pause()) {
    if (os::Clock::now() >= end) return;
  }
  if (process.running && !process.running->lost()) work(*process.running);
}

Running* start() {
  try {
    return new Running;
  } catch (const BadSetting& bad) {
    os::complain("bad setting", bad.what());
    refuse(EINVAL, {Reason::kBadValue, "a HOSTVERBS_ variable"});
  } catch (const os::Error& refusal) {
    os::complain("cannot open the device",
                 os::format("{}: {}", refusal.subject, strerrordesc_np(refusal.error)).c_str());
    throw;
  }
}

// The name is missing only if the program has changed HOSTVERBS_DEVICE since it made its list.
verbs::Device& device_named(std::string_view name) {
  for (verbs::Device& device : process.running->driver.devices) {
    if (device.info.name != name) continue;
    if (device.port.addresses().empty()) {
      os::complain(os::format("{} is down", name).c_str(),
                   os::format("no interface has {}", device.info.address.text()).c_str());
    }
    return device;
  }
  refuse(ENODEV, {Reason::kBadValue, "device"});
}

void stop_if_unused() {
  if (process.contexts > 0) return;
  process.running->driver.regions.await_events();
  std::this_thread::sleep_until(process.running->wind_down());
  shim::first_descriptor = -1;
  delete std::exchange(process.running, nullptr);
  mr::shareable::keep_arena(false);
}

// On hardware the kernel would send the last ACKs and DREQs of an exiting process. Here the process
// must.
[[gnu::destructor]] void at_exit() {
  with_running_device([](Running& running) {
    status([&] {
      const os::Instant until = running.wind_down();
      running.manager.say_goodbye();
      std::this_thread::sleep_until(until);
    });
  });
}

// Makes every later call on the existing contexts and their objects fail.
void abandon_contexts() {
  for (verbs::Context* context = process.newest; context; context = context->older) {
    disown_cq_ops(context->verbs);
    disown_qp_ops(context->verbs);
  }
  verbs::Context::generation = verbs::Context::generation + 1;
}

// The child abandons its parent's objects, whose locks and containers may be in any state.
void after_fork_in_child() {
  shim::first_descriptor = -1;
  os::close_uninherited();
  abandon_contexts();
  std::construct_at(&process);
  verbs::Handle::after_fork_in_child();
  check::after_fork_in_child();
}

// Registered at load time, so that this handler runs first in a child, and later handlers may open
// a device.
[[gnu::constructor]] void watch_forks() { pthread_atfork(nullptr, nullptr, after_fork_in_child); }

}  // namespace

// The driver is leaked, since destroying it would write to descriptors that now belong to the
// program. Its thread has stopped already; or, if the shim did not see the descriptors close, stops
// when it next wakes.
void abandon_device_if_lost() {
  const std::lock_guard lock(process.mutex);
  if (!process.running || !process.running->lost()) return;
  abandon_contexts();
  shim::first_descriptor = -1;
  process.running->driver.loop.abandon();
  process.running->abandoned_before = process.abandoned;
  process.abandoned = std::exchange(process.running, nullptr);
  process.contexts = 0;
  process.newest = nullptr;
}

HV_EXPORT ibv_context* ibv_open_device(ibv_device* found) {
  return pointer([&] {
    if (!is_listed(found)) refuse(ENODEV, {Reason::kBadValue, "device"});
    // Both probes may take the dynamic loader's lock, whose holder could be waiting for
    // `process.mutex`. So they come first.
    shim::probe_memory_wrappers();
    shim::probe_aligned_wrappers();
    abandon_device_if_lost();
    const std::lock_guard lock(process.mutex);
    if (!process.running) process.running = start();
    process.opened_in = getpid();
    shim::first_descriptor = process.running->driver.segment.fd();
    mr::shareable::keep_arena(true);
    verbs::Context* context = nullptr;
    try {
      context = new verbs::Context(process.running->driver, device_named(found->name));
    } catch (const std::exception&) {
      stop_if_unused();
      throw;
    }
    ++process.contexts;
    shim::share_aligned_allocations(process.running->settings.memory == MemoryMode::kShare);
    context->verbs.context.device = found;
    add_device_ops(context->verbs);
    add_memory_ops(context->verbs);
    add_cq_ops(context->verbs);
    add_qp_ops(context->verbs);
    if (context->driver.observers) add_observed_ops(context->verbs);
    context->older = process.newest.peek();
    process.newest = context;
    return context->handle();
  });
}

HV_EXPORT int ibv_close_device(ibv_context* context) {
  abandon_device_if_lost();
  return zero_or_minus_one([&] {
    verbs::Context* closed = &verbs::Context::known(context);
    if (closed->inherited()) return;  // As on hardware, a child's close does not affect the parent.
    std::unique_lock lock(process.mutex);
    os::Published<verbs::Context*>* link = &process.newest;
    while (*link && *link != closed) link = &link->peek()->older;
    *link = closed->older.peek();
    lock.unlock();
    delete closed;
    lock.lock();
    --process.contexts;
    stop_if_unused();
  });
}

// No page is pinned, so fork() needs no preparation.
HV_EXPORT int ibv_fork_init() {
  check::note_fork_init();
  return 0;
}
HV_EXPORT ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }
HV_EXPORT int ibv_dontfork_range(void*, size_t) { return 0; }
HV_EXPORT int ibv_dofork_range(void*, size_t) { return 0; }

}  // namespace hv::abi

void hv::shim::before_leaving() noexcept {
  abi::with_running_device(
      [](abi::Running& running) { std::this_thread::sleep_until(running.wind_down()); });
}

void hv::shim::before_closing_all() noexcept {
  const int error = errno;
  abi::with_running_device([](abi::Running& running) {
    std::this_thread::sleep_until(running.wind_down());
    first_descriptor = -1;
    running.driver.loop.stop();
  });
  errno = error;
}
