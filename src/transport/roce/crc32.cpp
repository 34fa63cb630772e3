#include "transport/roce/crc32.hpp"

#include <isa-l/crc.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace hv::roce::crc32 {
namespace {

uint32_t by_library(uint32_t crc, const void* bytes, size_t size) {
  return size == 0 ? crc : crc32_gzip_refl(crc, static_cast<const unsigned char*>(bytes), size);
}

#ifdef __x86_64__
// ISA-L multiplies 512 bits at a time or else 128, so with only AVX2 it runs at half the speed.
const bool folds_faster = (__builtin_cpu_init(), __builtin_cpu_supports("vpclmulqdq")) &&
                          __builtin_cpu_supports("avx2") && !__builtin_cpu_supports("avx512f");
constexpr size_t kStride = 4 * sizeof(__m256i);

// x to the given power, in the form that a carry-less multiplication of reflected operands needs.
constexpr int64_t factor(size_t power) {
  uint32_t result = kOne;
  while (power-- > 0) result = product(result, kOne >> 1);
  return int64_t{result} << 1;
}

[[gnu::target("avx2")]] __m256i load(const std::byte* bytes, size_t index) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(bytes + index * sizeof(__m256i)));
}

// Moves `bytes` forward by `kDistance` bytes, modulo the polynomial, and adds the result to `onto`.
template <size_t kDistance>
[[gnu::target("avx2,vpclmulqdq")]] __m256i fold(__m256i bytes, __m256i onto) {
  constexpr int64_t kEarlier = factor(8 * kDistance + 32);
  constexpr int64_t kLater = factor(8 * kDistance - 32);
  const __m256i factors = _mm256_set_epi64x(kLater, kEarlier, kLater, kEarlier);
  return _mm256_clmulepi64_epi128(bytes, factors, 0x00) ^
         _mm256_clmulepi64_epi128(bytes, factors, 0x11) ^ onto;
}

// Folds whole strides into 32 bytes that have the same CRC, and has ISA-L compute the CRC of those
// bytes.
[[gnu::target("avx2,vpclmulqdq")]] uint32_t by_folding(uint32_t crc, const std::byte* bytes,
                                                       size_t strides) {
  __m256i a = load(bytes, 0) ^ _mm256_set_epi64x(0, 0, 0, ~crc);
  __m256i b = load(bytes, 1);
  __m256i c = load(bytes, 2);
  __m256i d = load(bytes, 3);
  while (--strides > 0) {
    bytes += kStride;
    a = fold<kStride>(a, load(bytes, 0));
    b = fold<kStride>(b, load(bytes, 1));
    c = fold<kStride>(c, load(bytes, 2));
    d = fold<kStride>(d, load(bytes, 3));
  }
  const __m256i rest = fold<32>(fold<64>(a, c), fold<64>(b, d));
  return by_library(~0U, &rest, sizeof rest);
}
#endif

}  // namespace

uint32_t extend(uint32_t crc, std::span<const std::byte> bytes) {
#ifdef __x86_64__
  if (bytes.size() >= 2 * kStride && folds_faster) {
    crc = by_folding(crc, bytes.data(), bytes.size() / kStride);
    bytes = bytes.last(bytes.size() % kStride);
  }
#endif
  return by_library(crc, bytes.data(), bytes.size());
}

}  // namespace hv::roce::crc32
