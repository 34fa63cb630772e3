#include "support/buffer.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "support/failure.hpp"

namespace hv::test {
namespace {

constexpr size_t kHeapSkew = 3;

Bytes lent_stack;

uint64_t pattern_word(size_t index, uint32_t seed) {
  if (seed == 0) return 0;
  const uint64_t mixed = (index + (uint64_t{seed} << 32)) * 0x9e3779b97f4a7c15;
  return (mixed ^ (mixed >> 29)) | 0x0101010101010101;
}

uint8_t* map(size_t size, int flags, int file) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, file, 0);
  require(start != MAP_FAILED, "mmap");
  return static_cast<uint8_t*>(start);
}

uint8_t* map_new_file(size_t size, std::string& path) {
  const char* folder = getenv("TMPDIR");
  path = std::string(folder != nullptr ? folder : "/tmp") + "/verbs-test-XXXXXX";
  const int file = mkstemp(path.data());
  require(file >= 0, "mkstemp");
  require_zero(ftruncate(file, static_cast<off_t>(size)), "ftruncate");
  uint8_t* start = map(size, MAP_SHARED, file);
  close(file);
  return start;
}

}  // namespace

void fill(Bytes bytes, uint32_t seed) {
  const size_t words = bytes.size() / 8;
  for (size_t i = 0; i < words; ++i) {
    const uint64_t word = pattern_word(i, seed);
    memcpy(bytes.data() + 8 * i, &word, 8);
  }
  const uint64_t last = pattern_word(words, seed);
  memcpy(bytes.data() + 8 * words, &last, bytes.size() % 8);
}

bool holds(Bytes bytes, uint32_t seed) {
  const size_t words = bytes.size() / 8;
  for (size_t i = 0; i < words; ++i) {
    uint64_t word = 0;
    memcpy(&word, bytes.data() + 8 * i, 8);
    if (word != pattern_word(i, seed)) return false;
  }
  const uint64_t last = pattern_word(words, seed);
  return memcmp(bytes.data() + 8 * words, &last, bytes.size() % 8) == 0;
}

Buffer::Buffer(size_t size, Memory memory) : memory_(memory) {
  switch (memory) {
    case Memory::kPages:
      bytes_ = {map(size, MAP_PRIVATE | MAP_ANONYMOUS, -1), size};
      break;
    case Memory::kHeap:
      bytes_ = {static_cast<uint8_t*>(calloc(size + kHeapSkew, 1)), size + kHeapSkew};
      bytes_ = bytes_.subspan(kHeapSkew);
      break;
    case Memory::kStack:
      if (size > lent_stack.size()) throw std::length_error("too large for the stack");
      bytes_ = lent_stack.first(size);
      fill(bytes_, 0);
      break;
    case Memory::kSharedFile:
      bytes_ = {map_new_file(size, path_), size};
      break;
  }
}

Buffer::~Buffer() {
  if (memory_ == Memory::kHeap) {
    free(data() - kHeapSkew);
  } else if (memory_ != Memory::kStack) {
    munmap(data(), size());
  }
  if (!path_.empty()) unlink(path_.c_str());
}

Bytes Buffer::part(size_t offset, size_t length) const {
  if (offset > size() || length > size() - offset) throw std::out_of_range("outside the buffer");
  return bytes_.subspan(offset, length);
}

uint64_t& Buffer::word(size_t offset) const {
  return *reinterpret_cast<uint64_t*>(part(offset, 8).data());
}

void Buffer::lend_stack(Bytes stack) { lent_stack = stack; }

}  // namespace hv::test
