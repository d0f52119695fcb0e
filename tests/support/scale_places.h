// cuBLASLt's layouts of scales, restated from its manual and sharing nothing with the library.

#ifndef SHARD8_TESTS_SUPPORT_SCALE_PLACES_H_
#define SHARD8_TESTS_SUPPORT_SCALE_PLACES_H_

#include <cmath>
#include <cstdint>

namespace shard8::testing {

// For a matrix with rows of `k` elements. `i` is a row, and `j` an element of it.
inline int64_t Vector128Place(int64_t rows, int64_t i, int64_t j) { return i + j / 128 * rows; }

inline int64_t Block128Place(int64_t k, int64_t i, int64_t j) {
  return j / 128 + i / 128 * ((k + 511) / 512 * 4);
}

inline int64_t Vector32Place(int64_t k, int64_t i, int64_t j) {
  const int64_t c = j / 32;
  const int64_t c4 = (k + 127) / 128 * 4;
  return i / 128 * 128 * c4 + c / 4 * 512 + i % 32 * 16 + i % 128 / 32 * 4 + c % 4;
}

inline float DecodeE8M0(int code) { return code == 255 ? NAN : std::ldexp(1.0F, code - 127); }

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_SUPPORT_SCALE_PLACES_H_
