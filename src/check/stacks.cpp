#include "check/stacks.hpp"

#include <link.h>
#include <unwind.h>

#include <algorithm>
#include <climits>
#include <span>

#include "check/finding.hpp"
#include "os/format.hpp"

namespace hv::check {
namespace {

constexpr size_t kMaxFrames = 40;  // Including the frames of our own libraries.
constexpr size_t kMaxDepths = 4096;
constexpr size_t kMaxSeenAtADepth = 64;

// Reads a word of the program's stack, which a sanitizer may have poisoned.
[[gnu::no_sanitize_address, gnu::no_sanitize_thread]] uintptr_t word_at(const uintptr_t* slot) {
  return *slot;
}

// One frame in the format of Detail::stack, or nothing for a frame of our own libraries.
std::string frame_text(uintptr_t address) {
  const std::optional<Module> module = module_at(address);
  if (!module) return os::format("{:x} {}", address, kFrameEnd);
  const std::string& name = module->name;
  if (name.ends_with("/libibverbs.so.1") || name.ends_with("/librdmacm.so.1")) return {};
  std::array<char, PATH_MAX> path{};
  const bool found = realpath(name.empty() ? "/proc/self/exe" : name.c_str(), path.data());
  // The call is the instruction before its return address.
  return os::format("{:x} {}{}", address - module->base - 1, found ? path.data() : name.c_str(),
                    kFrameEnd);
}

}  // namespace

// Not by dladdr, which waits for a dlopen whose constructors may be waiting for our caller's locks.
std::optional<Module> module_at(uintptr_t address) {
  struct Search {
    uintptr_t address;
    std::optional<Module> found;
  } search{address};
  const auto look = [](dl_phdr_info* module, size_t, void* data) -> int {
    auto& [wanted, found] = *static_cast<Search*>(data);
    for (const auto& part : std::span(module->dlpi_phdr, module->dlpi_phnum)) {
      if (part.p_type == PT_LOAD && wanted - module->dlpi_addr - part.p_vaddr < part.p_memsz)
        found = {module->dlpi_name, module->dlpi_addr};
    }
    return found.has_value();
  };
  dl_iterate_phdr(look, &search);
  return search.found;
}

std::vector<Stacks::Frame> Stacks::unwind(uintptr_t base) {
  struct Walk {
    std::vector<Frame> frames;
    uintptr_t floor;
  } walk{{}, base};
  walk.frames.reserve(kMaxFrames);
  const auto step = [](_Unwind_Context* context, void* data) {
    auto& [frames, floor] = *static_cast<Walk*>(data);
    const uintptr_t top = _Unwind_GetCFA(context);
    const uintptr_t address = _Unwind_GetIP(context);
    if (top <= floor || address == 0) return _URC_NO_REASON;
    // Look for the return address in the callee's frame. On x86 it is that frame's top word.
    constexpr uintptr_t kLargestFrame = 1 << 16;
    const auto* slot = reinterpret_cast<const uintptr_t*>(top);
    const auto* bottom =
        reinterpret_cast<const uintptr_t*>(top - floor < kLargestFrame ? floor : top - sizeof top);
    while (--slot >= bottom && word_at(slot) != address) {
    }
    frames.push_back({slot >= bottom ? slot : nullptr, address});
    floor = top;
    return frames.size() < kMaxFrames ? _URC_NO_REASON : _URC_END_OF_STACK;
  };
  _Unwind_Backtrace(step, &walk);
  return std::move(walk.frames);
}

// Compares from the innermost frame outwards: once a frame matches, the next one's slot is known to
// be on the stack.
bool Stacks::still_there(const Seen& seen) {
  return std::ranges::all_of(
      seen.frames, [](const Frame& frame) { return word_at(frame.slot) == frame.address; });
}

[[gnu::noinline]] Site Stacks::here() {
  const auto base = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  {
    const std::lock_guard held(lock_);
    if (const auto depth = seen_.find(base); depth != seen_.end()) {
      const auto known = std::ranges::find_if(depth->second, still_there);
      if (known != depth->second.end()) return known->site;
    }
  }
  std::vector<Frame> frames = unwind(base);
  const Site site = name(frames);
  if (frames.empty() || std::ranges::count(frames, nullptr, &Frame::slot) > 0) return site;
  const std::lock_guard held(lock_);
  if (seen_.size() == kMaxDepths) seen_.clear();
  std::vector<Seen>& others = seen_[base];
  if (others.size() == kMaxSeenAtADepth) others.erase(others.begin());
  others.push_back({std::move(frames), site});
  return site;
}

Site Stacks::of(std::span<void* const> addresses) {
  std::vector<Frame> frames;
  for (void* address : addresses) frames.push_back({nullptr, reinterpret_cast<uintptr_t>(address)});
  return name(frames);
}

Site Stacks::name(const std::vector<Frame>& frames) {
  std::vector<uintptr_t> addresses(frames.size());
  std::ranges::transform(frames, addresses.begin(), &Frame::address);
  std::unique_lock held(lock_);
  if (const auto known = sites_.find(addresses); known != sites_.end()) return known->second;
  if (texts_.size() > UINT16_MAX) return 0;
  held.unlock();
  // Resolve the modules now, before a dlclose. That takes the loader's lock, so ours is released.
  std::string text;
  for (const uintptr_t address : addresses) text += frame_text(address);
  held.lock();
  if (texts_.size() > UINT16_MAX) return 0;
  const auto [entry, added] =
      sites_.emplace(std::move(addresses), static_cast<Site>(texts_.size()));
  if (added) texts_.push_back(std::move(text));
  return entry->second;
}

std::string Stacks::text(Site site) {
  const std::lock_guard held(lock_);
  return texts_.at(site);
}

}  // namespace hv::check
