// Reaches this process's registered bytes as an adapter reaches pinned pages: whatever the program
// has done to their mappings, an access raises no signal, and ignores their protection.
#pragma once

#include "mr/copy.hpp"
#include "mr/keys.hpp"
#include "os/fd.hpp"
#include "os/pages.hpp"

#ifdef __SANITIZE_THREAD__
extern "C" {
void AnnotateIgnoreReadsBegin(const char* file, int line);
void AnnotateIgnoreReadsEnd(const char* file, int line);
}
#endif

namespace hv::mr {

// Hides a thread's accesses from ThreadSanitizer while it lives, as an adapter's DMA is hidden. A
// program may order its own accesses against them through its peer, which the sanitizer cannot see.
class [[maybe_unused]] Dma {
#ifdef __SANITIZE_THREAD__
 public:
  // Despite their names, these two cover writes as well.
  Dma() { AnnotateIgnoreReadsBegin(__FILE__, __LINE__); }
  ~Dma() { AnnotateIgnoreReadsEnd(__FILE__, __LINE__); }
  Dma(const Dma&) = delete;
  Dma& operator=(const Dma&) = delete;
#endif
};

using os::fault_in;

// Copies to and from this process's MRs, by plain accesses unless the MR has cautions. It is
// thread-safe, and has no lock. The caller's hazard pointer keeps an extent's MR registered. Each
// result is 0 or an errno.
class OwnMemory {
 public:
  // `thread` is a thread of this process that outlives this object.
  explicit OwnMemory(pid_t thread);

  // The last bytes land last, since programs poll them.
  int write(const Extent& to, const std::byte* from, size_t length) {
    const Dma dma;
    if (const uint32_t cautions = to.cautions(length)) [[unlikely]]
      return copy_cautiously(to, cautions,
                             {true, to.address, const_cast<std::byte*>(from), length});
    copy_in_order(to.data(), from, length);
    return 0;
  }

  int read(const Extent& from, std::byte* to, size_t length) {
    const Dma dma;
    if (const uint32_t cautions = from.cautions(length)) [[unlikely]]
      return copy_cautiously(from, cautions, {false, from.address, to, length});
    copy_in_order(to, from.data(), length);
    return 0;
  }

  int apply(const Extent& word, const Atomic& atomic, uint64_t& before) {
    const Dma dma;
    if (const uint32_t cautions = word.cautions(8)) [[unlikely]]
      return apply_cautiously(word, cautions, atomic, before);
    before = atomic.apply(word.data());
    return 0;
  }

 private:
  // One copy between the registered bytes at `address` and `buffer`. `write` copies into the
  // former.
  struct Copy {
    [[nodiscard]] os::Range bytes() const { return {address, address + length}; }
    [[nodiscard]] Copy first(size_t count) const { return {write, address, buffer, count}; }
    [[nodiscard]] Copy after(size_t count) const {
      return {write, address + count, buffer + count, length - count};
    }

    bool write;
    uint64_t address;
    std::byte* buffer;
    size_t length;
  };

  int copy_cautiously(const Extent& extent, uint32_t cautions, const Copy& copy);
  int apply_cautiously(const Extent& word, uint32_t cautions, const Atomic& atomic,
                       uint64_t& before);
  // copy_by_kernel() respects the pages' protection. copy_by_force() and copy_by_file() ignore it.
  bool copy_by_kernel(const Copy& copy);
  bool copy_by_force(Copy copy, bool maybe_shared);
  // Returns how many bytes it copied.
  [[nodiscard]] size_t copy_by_file(const Copy& copy) const;

  pid_t thread_;
  // /proc/self/mem. It is opened early, since setuid or PR_SET_DUMPABLE makes root its owner.
  os::Fd file_;
  os::Relaxed<bool> sandboxed_;  // process_vm_readv and process_vm_writev are refused.
};

}  // namespace hv::mr
