// Reaches the registered bytes of one process: through mapped pages where it has moved them onto
// its segment, and by process_vm_writev and process_vm_readv elsewhere.
#pragma once

#include <cstring>
#include <mutex>

#include "memory/keys.hpp"
#include "os/mapping.hpp"

namespace hv::memory {

// Keeps a copy behind those of earlier requests. It pairs with the fences of the program that owns
// the memory, and on x86 is no instruction.
inline void follow_earlier_copies() { std::atomic_thread_fence(std::memory_order_acq_rel); }

// Copies so that the last bytes land last, since programs poll them.
inline void copy_in_order(std::byte* to, const std::byte* from, size_t length) {
  follow_earlier_copies();
  const size_t body = length > 8 ? length - 8 : 0;
  if (body > 0) std::memmove(to, from, body);
  // Each release pairs with whatever fence the polling program has, and keeps these in order.
  const auto store = [&]<class Word>(size_t at, Word word) {
    std::memcpy(&word, from + at, sizeof word);
    __atomic_store_n(reinterpret_cast<Word*>(to + at), word, __ATOMIC_RELEASE);
    return sizeof word;
  };
  if (length >= 8 && reinterpret_cast<uintptr_t>(to + body) % 8 == 0) [[likely]] {
    store(body, uint64_t{});
    return;
  }
  for (size_t at = body; at < length;) {
    const auto fits = [&](size_t width) {
      return length - at >= width && reinterpret_cast<uintptr_t>(to + at) % width == 0;
    };
    at += fits(8)   ? store(at, uint64_t{})
          : fits(4) ? store(at, uint32_t{})
          : fits(2) ? store(at, uint16_t{})
                    : store(at, uint8_t{});
  }
}

// Takes the page faults that an access to our own `bytes` would. False if it would get a signal.
bool fault_in(os::Range bytes, bool write);

// Thread-safe. The caller's visit keeps an extent's region registered. Results are errno values.
class Reach {
 public:
  // A write of up to this many bytes may come from memory that is not registered.
  static constexpr size_t kLongestUnregistered = 1024;

  Reach(pid_t process, int segment_fd, const SpanTable& spans, bool own = false);
  ~Reach();
  Reach(const Reach&) = delete;
  Reach& operator=(const Reach&) = delete;

  // Which of the owner's pages we map through a span.
  os::Range pages(uint64_t span) { return window(span).pages; }

  // Our address of the bytes, or null unless all are mapped.
  std::byte* mapped(const Extent& extent, size_t length) {
    const Window& view = window(extent.span);
    const uint64_t start = extent.address - view.pages.begin;
    const size_t size = view.pages.end - view.pages.begin;
    return start < size && length <= size - start ? view.first + start : nullptr;
  }

  int write(const Extent& to, const std::byte* from, size_t length) {
    std::byte* place = mapped(to, length);
    if (!place) return transfer(true, to, const_cast<std::byte*>(from), length);
    copy_in_order(place, from, length);
    return 0;
  }

  int read(const Extent& from, std::byte* to, size_t length) {
    const std::byte* place = mapped(from, length);
    if (!place) return transfer(false, from, to, length);
    copy_in_order(to, place, length);
    return 0;
  }

 private:
  // Our mapping of a span. All zeros is an empty one.
  struct Window {
    std::atomic<uint64_t> span;
    os::Range pages;  // In the owner.
    std::byte* first;
    os::Mapping mapping;
  };

  const Window& window(uint64_t span) {
    const Window& found = windows()[span % kMaxSpans];
    // Pairs with the release in open_window().
    return found.span.load(std::memory_order_acquire) == span ? found : open_window(span);
  }
  [[nodiscard]] Window* windows() const { return reinterpret_cast<Window*>(table_.data()); }

  const Window& open_window(uint64_t span);
  int transfer(bool write, const Extent& remote, std::byte* local, size_t length);
  int system_copy(bool write, uint64_t remote, std::byte* local, size_t length) const;
  int system_copy_pieces(bool write, uint64_t remote, std::byte* local, size_t length) const;

  pid_t process_;
  bool own_;
  int segment_fd_;
  const SpanTable& spans_;
  os::Mapping table_;
  std::mutex opening_;
  uint32_t windows_used_ = 0;
};

}  // namespace hv::memory
