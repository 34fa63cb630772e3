// zlib's CRC-32, and the arithmetic behind it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace hv::roce::crc32 {

// A uint32_t here is a polynomial modulo the CRC's polynomial, with its constant term in the top
// bit.
constexpr uint32_t kPolynomial = 0xedb88320;
constexpr uint32_t kOne = 1U << 31;

constexpr uint32_t product(uint32_t a, uint32_t b) {
  uint32_t sum = 0;
  for (; a != 0; a <<= 1, b = (b >> 1) ^ (b % 2 ? kPolynomial : 0)) sum ^= a & kOne ? b : 0;
  return sum;
}

// Continues `crc` over `bytes`. The CRC of no bytes is 0.
uint32_t extend(uint32_t crc, std::span<const std::byte> bytes);

}  // namespace hv::roce::crc32
