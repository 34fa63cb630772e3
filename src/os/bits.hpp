// Big-endian bit fields. The two classes take the same calls, so a layout is described only once:
// io(24, qpn, 8, depth) reads or writes two fields. The caller keeps within the buffer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace hv::os {

class BitReader {
 public:
  explicit BitReader(std::span<const std::byte> buffer) : buffer_(buffer) {}

  template <class Field, class... More>
  void operator()(unsigned bits, Field& field, More&&... more) {
    field = static_cast<Field>(read(bits));
    if constexpr (sizeof...(more) > 0) (*this)(more...);
  }
  void bytes(std::span<uint8_t> field) {
    for (uint8_t& byte : field) (*this)(8, byte);
  }
  void skip(unsigned bits) { at_ += bits; }
  void ones(unsigned bits) { at_ += bits; }

 private:
  [[gnu::noinline]] uint64_t read(unsigned bits) {
    uint64_t value = 0;
    for (; bits > 0; --bits, ++at_) {
      value = value << 1 | (static_cast<unsigned>(buffer_[at_ / 8]) >> (7 - at_ % 8) & 1);
    }
    return value;
  }

  std::span<const std::byte> buffer_;
  size_t at_ = 0;
};

// The buffer must start as zeros.
class BitWriter {
 public:
  explicit BitWriter(std::span<std::byte> buffer) : buffer_(buffer) {}

  template <class Field, class... More>
  void operator()(unsigned bits, Field field, More... more) {
    write(bits, static_cast<uint64_t>(field));
    if constexpr (sizeof...(more) > 0) (*this)(more...);
  }
  void bytes(std::span<const uint8_t> field) {
    for (const uint8_t byte : field) write(8, byte);
  }
  void skip(unsigned bits) { at_ += bits; }
  void ones(unsigned bits) { write(bits, UINT64_MAX); }

 private:
  [[gnu::noinline]] void write(unsigned bits, uint64_t value) {
    for (; bits > 0; --bits, ++at_) {
      buffer_[at_ / 8] |= static_cast<std::byte>((value >> (bits - 1) & 1) << (7 - at_ % 8));
    }
  }

  std::span<std::byte> buffer_;
  size_t at_ = 0;
};

}  // namespace hv::os
