#include "check/lifetime_rules.hpp"

#include <pthread.h>

#include <unordered_map>

#include "check/reasons.hpp"
#include "os/format.hpp"
#include "verbs/context.hpp"

namespace hv::check {
namespace {

// Programs often leave a few objects to the kernel. So many from one place look like a leak.
constexpr size_t kPile = 100;

constinit os::Relaxed<bool> fork_initialized;

// libibverbs calls ibv_fork_init itself if either variable is set (ibv_fork_init(3)).
bool wants_fork_safety() {
  return fork_initialized || secure_getenv("RDMAV_FORK_SAFE") || secure_getenv("IBV_FORK_SAFE");
}

// The address of a page that holds other data beside the MR's bytes, or 0. Behind an MR that starts
// a mapping of its own, the rest of the last page is unused. So an end counts only below the
// program break, among variables and heap blocks.
uintptr_t shared_page_of(os::Range bytes) {
  if (bytes.begin != os::page_floor(bytes.begin)) return os::page_floor(bytes.begin);
  const bool has_neighbours = bytes.end < reinterpret_cast<uintptr_t>(sbrk(0));
  return has_neighbours && bytes.end != os::page_floor(bytes.end) ? os::page_floor(bytes.end) : 0;
}

class LifetimeRules;

// The rules of each open device, for the exit and fork handlers. It has no destructor, since other
// threads may be in verbs during the exit.
struct OpenRules {
  std::mutex mutex;  // Guards the list, and each LifetimeRules. Only the checker's comes after it.
  LifetimeRules* first = nullptr;
};
constinit OpenRules open_rules;

// Remembers where each object of one device was made.
class LifetimeRules final : public verbs::Observer {
 public:
  explicit LifetimeRules(Checker& checker) : checker_(checker) {
    const std::lock_guard held(open_rules.mutex);
    next = std::exchange(open_rules.first, this);
  }

  ~LifetimeRules() override {
    const std::lock_guard held(open_rules.mutex);
    LifetimeRules** link = &open_rules.first;
    while (*link != this) link = &(*link)->next;
    *link = next;
  }

  void created(const verbs::Object& object) override {
    const Origin origin{checker_.here(), object.kind};
    const std::lock_guard held(open_rules.mutex);
    objects_[&object.owner()].insert_or_assign(&object, origin);
  }

  void destroying(const verbs::Object& object) override {
    const std::lock_guard held(open_rules.mutex);
    objects_[&object.owner()].erase(&object);
  }

  void closing(const verbs::Context& context) override {
    const std::lock_guard held(open_rules.mutex);
    if (const auto closed = objects_.extract(&context))
      report_piles(count_origins(closed.mapped(), {}), "its context is closed");
  }

  void registered(const mr::Region& region) override {
    const mr::Registration& wanted = region.registration();
    // libibverbs does not hide on-demand MRs from a child.
    if (wanted.range.empty() || (wanted.access & IBV_ACCESS_ON_DEMAND)) return;
    const uintptr_t page = shared_page_of(wanted.range);
    if (page == 0) return;
    const SharedPage shared{checker_.here(), page};
    const std::lock_guard held(open_rules.mutex);
    shared_pages_[region.lkey()] = shared;
  }

  void deregistering(const mr::Region& region) override {
    const std::lock_guard held(open_rules.mutex);
    shared_pages_.erase(region.lkey());
  }

  // The caller of these two holds the mutex.
  void exiting() {
    Counts counts;
    for (const auto& [context, objects] : objects_)
      counts = count_origins(objects, std::move(counts));
    report_piles(counts, "the process exits");
  }

  void forking() {
    for (const auto& entry : shared_pages_) {
      checker_.reporter.report({Rule::kForkSharedPage, entry.second.site},
                               [&] { return describe_fork(entry.first, entry.second.address); });
    }
  }

  LifetimeRules* next;

 private:
  using Origin = std::pair<Site, std::string_view>;  // With the object's kind, as in "mr".
  using Objects = std::unordered_map<const verbs::Object*, Origin>;
  using Counts = std::map<Origin, size_t>;

  struct SharedPage {
    Site site;  // Of the MR's registration.
    uintptr_t address;
  };

  static Counts count_origins(const Objects& objects, Counts counts) {
    for (const auto& [object, origin] : objects) ++counts[origin];
    return counts;
  }

  void report_piles(const Counts& counts, const char* when) {
    for (const auto& pile : counts) {
      if (pile.second < kPile) continue;
      const Site site = pile.first.first;
      checker_.reporter.report({Rule::kObjectsPiledUp, site}, [&] {
        const std::string_view kind = pile.first.second;
        return Finding{
            os::format("{} ibv_{} objects from one place are still alive when {}", pile.second,
                       kind == "channel" ? "comp_channel" : kind, when),
            {checker_.reporter.detail("objects", "in " + describe_process(getpid()), "made", site),
             help("destroy each one when it is no longer needed, also after a failed attempt; an "
                  "adapter has only so many")}};
      });
    }
  }

  Finding describe_fork(uint32_t lkey, uintptr_t page) {
    Finding finding{
        os::format("the program forks after ibv_fork_init, and a region shares its page at {:#x} "
                   "with other data; where that call takes effect, the child lacks the whole page",
                   page)};
    checker_.own.describe_region(finding.details, lkey);
    finding.details.push_back(checker_.reporter.detail("fork", "in " + describe_process(getpid()),
                                                       "called", checker_.here()));
    finding.details.push_back(
        help("give registered buffers whole pages of their own, from posix_memalign or mmap"));
    return finding;
  }

  Checker& checker_;
  std::map<const verbs::Context*, Objects> objects_;
  std::map<uint32_t, SharedPage> shared_pages_;  // By the MR's lkey.
};

// A signal's handler may exit or fork while its thread has the mutex, so this waits only briefly.
void tell_open_rules(void (LifetimeRules::*event)()) noexcept try {
  const os::InLibrary in_library;
  std::unique_lock held(open_rules.mutex, std::try_to_lock);
  for (int tries = 0; !held && tries < 100 && !held.try_lock(); ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  if (!held) return;
  for (LifetimeRules* rules = open_rules.first; rules; rules = rules->next) (rules->*event)();
} catch (const std::bad_alloc&) {
  // The notes are lost, and the exit or the fork goes on.
}

// Runs after the program's own destructors, which may destroy objects.
[[gnu::destructor]] void report_piles_at_exit() { tell_open_rules(&LifetimeRules::exiting); }

void before_fork() {
  const os::NoCancel no_cancel;
  if (wants_fork_safety()) tell_open_rules(&LifetimeRules::forking);
}

}  // namespace

std::unique_ptr<verbs::Observer> make_lifetime_rules(Checker& checker) {
  // A child abandons its parent's rules, whose mutex may be held.
  [[maybe_unused]] static const int registered =
      pthread_atfork(before_fork, nullptr, [] { std::construct_at(&open_rules); });
  return std::make_unique<LifetimeRules>(checker);
}

void note_fork_init() { fork_initialized = true; }

}  // namespace hv::check
