// Big-endian bit fields, for every header that goes on a network. The two classes take the same
// calls, so a layout is described only once: io(24, qpn, 8, depth) reads or writes two fields. The
// caller keeps within the buffer.
//
// Packets are coded on the data path, so a field of whole bytes is one copy and one byte swap.
#pragma once

#include <endian.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace hv::os {

class BitReader {
 public:
  explicit BitReader(std::span<const std::byte> buffer) : buffer_(buffer.data()) {}

  template <class Field, class... More>
  void operator()(unsigned bits, Field& field, More&&... more) {
    field = static_cast<Field>(read(bits));
    if constexpr (sizeof...(more) > 0) (*this)(more...);
  }
  void bytes(std::span<uint8_t> field) {
    std::memcpy(field.data(), buffer_ + at_ / 8, field.size());
    at_ += 8 * field.size();
  }
  void skip(unsigned bits) { at_ += bits; }
  void ones(unsigned bits) { at_ += bits; }
  [[nodiscard]] size_t bytes_done() const { return at_ / 8; }

 private:
  uint64_t read(unsigned bits) {
    uint64_t value = 0;
    if (at_ % 8 == 0 && bits % 8 == 0) {
      std::memcpy(reinterpret_cast<std::byte*>(&value + 1) - bits / 8, buffer_ + at_ / 8, bits / 8);
      at_ += bits;
      return be64toh(value);
    }
    for (unsigned part = 0; bits > 0; bits -= part, at_ += part) {
      const auto left = static_cast<unsigned>(8 - at_ % 8);
      part = std::min(bits, left);
      value =
          value << part | (static_cast<unsigned>(buffer_[at_ / 8]) >> (left - part)) % (1U << part);
    }
    return value;
  }

  const std::byte* buffer_;
  size_t at_ = 0;  // In bits.
};

// It sets every bit that it passes, so the buffer need not be cleared first.
class BitWriter {
 public:
  explicit BitWriter(std::span<std::byte> buffer) : buffer_(buffer.data()) {}

  template <class Field, class... More>
  void operator()(unsigned bits, Field field, More... more) {
    write(bits, static_cast<uint64_t>(field));
    if constexpr (sizeof...(more) > 0) (*this)(more...);
  }
  void bytes(std::span<const uint8_t> field) {
    std::memcpy(buffer_ + at_ / 8, field.data(), field.size());
    at_ += 8 * field.size();
  }
  void skip(unsigned bits) {
    for (; bits > 64; bits -= 64) write(64, 0);
    write(bits, 0);
  }
  void ones(unsigned bits) { write(bits, UINT64_MAX); }
  [[nodiscard]] size_t bytes_done() const { return at_ / 8; }

 private:
  void write(unsigned bits, uint64_t value) {
    if (at_ % 8 == 0 && bits % 8 == 0) {
      value = htobe64(value);
      std::memcpy(buffer_ + at_ / 8, reinterpret_cast<std::byte*>(&value + 1) - bits / 8, bits / 8);
      at_ += bits;
      return;
    }
    for (unsigned part = 0; bits > 0; bits -= part, at_ += part) {
      const auto left = static_cast<unsigned>(8 - at_ % 8);
      part = std::min(bits, left);
      const auto field =
          static_cast<std::byte>((value >> (bits - part)) % (1U << part) << (left - part));
      buffer_[at_ / 8] = left == 8 ? field : buffer_[at_ / 8] | field;
    }
  }

  std::byte* buffer_;
  size_t at_ = 0;  // In bits.
};

}  // namespace hv::os
