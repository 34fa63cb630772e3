#include "check/sanitizers.hpp"

#include "check/names.hpp"
#include "os/format.hpp"
#include "os/valgrind.hpp"
#include "verbs/qp.hpp"

// From <sanitizer/asan_interface.h> and <sanitizer/tsan_interface.h>. They are weak, and so null in
// a program without that runtime.
#pragma GCC visibility push(default)
extern "C" {
[[gnu::weak]] void* __asan_region_is_poisoned(void* begin, size_t size);
[[gnu::weak]] const char* __asan_locate_address(void* address, char* name, size_t name_size,
                                                void** object, size_t* object_size);
[[gnu::weak]] size_t __asan_get_alloc_stack(void* address, void** trace, size_t size, int* thread);
[[gnu::weak]] size_t __asan_get_free_stack(void* address, void** trace, size_t size, int* thread);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
}
#pragma GCC visibility pop

namespace hv::check {
namespace {

// A sanitized build of the library is there to test the usual paths, and its own locks.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kLibraryIsSanitized = true;
#else
constexpr bool kLibraryIsSanitized = false;
#endif

bool has_asan() { return !kLibraryIsSanitized && __asan_region_is_poisoned != nullptr; }

// ThreadSanitizer keeps a vector clock for each address that is released, and never reads there.
// A receive may complete on any QP of its SRQ, so its address is chosen by its wr_id. Receives that
// share an address only gain order.
void* clock_of_receive(uint64_t wr_id) {
  static std::array<uint64_t, 1024> clocks;
  return &clocks[(wr_id * 0x9e3779b97f4a7c15 >> 32) % clocks.size()];
}

void* clock_of_sends(uint32_t qpn) {
  static std::array<uint64_t, kMaxQp> clocks;
  return &clocks[index_of(qpn)];
}

// Orders one QP's completions behind their posts. It has no state to guard.
class QpThreadOrder final : public verbs::QpObserver {
 public:
  explicit QpThreadOrder(uint32_t qpn) : qpn_(qpn) {}

  void posting(const ibv_send_wr&, uint32_t) override { __tsan_release(clock_of_sends(qpn_)); }

  void polled(const queue::Completion& completion, ibv_wc&) override {
    if (!completion.is_receive()) return __tsan_acquire(clock_of_sends(qpn_));
    __tsan_acquire(clock_of_receive(completion.wr_id));
    // A message from this process also follows its send's post.
    if (const uint32_t sender = completion.cqe.src_qp; block_of(sender) == block_of(qpn_))
      __tsan_acquire(clock_of_sends(sender));
  }

 private:
  const uint32_t qpn_;
};

class ThreadOrder final : public verbs::Observer {
 public:
  std::unique_ptr<verbs::QpObserver> observe(verbs::Qp& qp) override {
    return std::make_unique<QpThreadOrder>(qp.number());
  }
  void posting(const ibv_recv_wr& wr, uint16_t&) override {
    __tsan_release(clock_of_receive(wr.wr_id));
  }
};

}  // namespace

const char* memory_tool() {
  if (has_asan()) return "AddressSanitizer";
  return os::valgrind::runs_memcheck() ? "valgrind" : nullptr;
}

std::optional<uintptr_t> first_unaddressable(os::Range bytes) {
  const uintptr_t first =
      has_asan()
          ? reinterpret_cast<uintptr_t>(__asan_region_is_poisoned(bytes.data(), bytes.size()))
          : os::valgrind::check_addressable(bytes.data(), bytes.size());
  return first != 0 ? std::optional(first) : std::nullopt;
}

Surroundings surroundings_of(uintptr_t address, Reporter& reporter, bool overwritten) {
  if (!has_asan()) return {};
  auto* pointer = reinterpret_cast<void*>(address);
  std::array<char, 128> name{};
  void* begin = nullptr;
  size_t size = 0;
  const std::string_view kind =
      __asan_locate_address(pointer, name.data(), name.size(), &begin, &size);
  if (!begin) return {};
  const auto first = reinterpret_cast<uintptr_t>(begin);
  const os::Range object{first, first + size};

  Surroundings found;
  const auto add_stack = [&](auto* get_stack, const char* action) {
    std::array<void*, 32> trace{};
    int thread = 0;
    const size_t frames = get_stack(pointer, trace.data(), trace.size(), &thread);
    if (frames == 0) return false;
    const bool first_line = found.details.empty();
    found.details.push_back(reporter.detail(
        first_line ? "block" : "", first_line ? os::format("{:#x} + {} bytes", first, size) : "",
        action, reporter.stacks.of(std::span(trace).first(frames))));
    return true;
  };
  std::string what = os::format("the variable {:?}", name.data());
  if (kind == "heap") {
    add_stack(__asan_get_alloc_stack, "allocated");
    const bool inside = object.contains(address);
    // AddressSanitizer keeps a free's stack in the first bytes of the block itself.
    const bool freed = !(inside && overwritten) && add_stack(__asan_get_free_stack, "freed");
    what = freed    ? "a freed heap block"
           : inside ? "a freed or poisoned heap block"
                    : "a heap block";
  }
  const std::string side = object.contains(address) ? "inside"
                           : address < first        ? counted(first - address, "byte") + " before"
                           : address == object.end
                               ? "right after"
                               : counted(address - object.end, "byte") + " after";
  found.place = os::format("{} {} of {}", side, what, counted(size, "byte"));
  return found;
}

std::unique_ptr<verbs::Observer> make_thread_order() {
  if (kLibraryIsSanitized || !__tsan_acquire || !__tsan_release) return nullptr;
  return std::make_unique<ThreadOrder>();
}

}  // namespace hv::check
