// Memory of each kind that programs register, and patterns that show where bytes came from.
#pragma once

#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace hv::test {

using Bytes = std::span<uint8_t>;

inline const uint32_t kPage = getpagesize();

// The pattern of seed 0 is all zeros. Any other has no zero, and depends on the position.
void fill(Bytes bytes, uint32_t seed);
bool holds(Bytes bytes, uint32_t seed);

inline uint64_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

enum class Memory {
  kPages,       // private, anonymous and page-aligned
  kHeap,        // from malloc, at an odd address
  kStack,       // on the main thread's stack; one such buffer at a time
  kSharedFile,  // a shared mapping of a temporary file
};

// Reads as zeros at first.
class Buffer {
 public:
  explicit Buffer(size_t size, Memory memory = Memory::kPages);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  uint8_t* data() const { return bytes_.data(); }
  size_t size() const { return bytes_.size(); }
  Bytes all() const { return bytes_; }
  Bytes part(size_t offset, size_t length) const;
  uint64_t& word(size_t offset) const;
  const std::string& path() const { return path_; }

  static void lend_stack(Bytes stack);

 private:
  Memory memory_;
  Bytes bytes_;
  std::string path_;
};

// A value that processes forked later share with this one. It starts as zeros.
template <class T>
class Shared {
 public:
  T* get() const { return reinterpret_cast<T*>(buffer_.data()); }
  T* operator->() const { return get(); }

 private:
  Buffer buffer_{sizeof(T), Memory::kSharedFile};
};

}  // namespace hv::test
