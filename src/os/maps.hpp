// Reads this process's mappings, without allocating: the shim calls it from inside allocators.
#pragma once

#include <sys/types.h>

#include <array>
#include <optional>
#include <string_view>

#include "os/fd.hpp"
#include "os/mapping.hpp"

namespace hv::os {

// One mapping, as a line of /proc/PID/maps describes it.
struct Vma {
  Range range;
  int protection = 0;
  bool shared = false;
  dev_t device = 0;
  ino_t inode = 0;
  uint64_t offset = 0;

  [[nodiscard]] bool anonymous() const { return !shared && inode == 0; }
  // The part that lies in `bounds`.
  [[nodiscard]] Vma within(Range bounds) const {
    Vma part = *this;
    part.range = range & bounds;
    part.offset += part.range.begin - range.begin;
    return part;
  }
};

// A cursor over a process's mappings, for one thread at a time.
class Maps {
 public:
  // Linux 6.11 answers a query for one address. Older kernels only list everything as text.
  enum class Method { kQuery, kText };
  explicit Maps(Method method = Method::kQuery);
  // Reads another process's mappings, or ours for a long time: it works while that thread lives. It
  // throws if it is short of descriptors or memory.
  Maps(pid_t process, pid_t thread);

  // False, with errno set, if the mappings cannot be read.
  explicit operator bool() const { return static_cast<bool>(fd_); }

  [[nodiscard]] Method method() const { return method_; }

  // The first mapping that ends after `address`. Until rewind(), addresses may only grow.
  std::optional<Vma> next(uintptr_t address);
  void rewind();

  // Calls `callback` with the part of each mapping that lies in `range`, in order.
  template <class Callback>
  void for_each(Range range, Callback callback) {
    while (!range.empty()) {
      const std::optional<Vma> vma = next(range.begin);
      if (!vma || vma->range.begin >= range.end) return;
      callback(vma->within(range));
      range.begin = vma->range.end;
    }
  }

 private:
  std::optional<Vma> query(uintptr_t address);
  std::optional<Vma> read_line();

  Fd fd_;
  Method method_;
  std::optional<Vma> last_;
  std::array<char, 2048> buffer_;
  std::string_view unread_;
};

// True for a shared mapping of a file on a mounted file system, unlike anonymous shared memory, a
// memfd or System V's.
bool maps_named_file(const Vma& vma);

constexpr Range kAllAddresses{0, ~uintptr_t{0}};

}  // namespace hv::os
