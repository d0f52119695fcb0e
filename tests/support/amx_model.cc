#include "tests/support/amx_model.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <vector>

#include "device/scratch.h"

namespace shard8::testing {
namespace {

constexpr int64_t kTileWords = cpu::PairProduct::kWordMultiple;
constexpr int64_t kCols = 8;  // Every panel is a multiple of this.

float Flushed(float value) {
  return (std::bit_cast<uint32_t>(value) & 0x7F800000) == 0 ? 0 : value;
}

float Term(const void* words, int64_t word, int64_t half) {
  uint16_t bits = 0;
  std::memcpy(&bits, static_cast<const char*>(words) + 4 * word + 2 * half, sizeof(bits));
  return Flushed(std::bit_cast<float>(uint32_t{bits} << 16));
}

using Row = std::array<float, kCols>;

// An instruction sums the first terms of 16 words apart from the second ones.
void AddTile(const float* a, const Row* b, float* sums) {
  std::array<Row, 2> halves = {};
  for (int64_t term = 0; term < 2 * kTileWords; ++term) {
    Row& half = halves[term % 2];
    for (int64_t i = 0; i < kCols; ++i) half[i] = Flushed(half[i] + a[term] * b[term][i]);
  }
  for (int64_t i = 0; i < kCols; ++i) {
    sums[i] = Flushed(sums[i] + Flushed(halves[0][i] + halves[1][i]));
  }
}

}  // namespace

absl::Status MultiplyLikeAmx(const cpu::PairProduct& product) {
  const auto& [rows, cols, words, panel_cols, a, b, sums] = product;
  if (rows % cpu::PairProduct::kRowMultiple != 0 || words % kTileWords != 0 ||
      cols % panel_cols != 0) {
    return absl::InvalidArgumentError("the sizes are not whole tiles");
  }
  const int64_t terms = 2 * words;
  std::vector<float> left(rows * terms);
  for (int64_t i = 0; i < rows * terms; ++i) {
    left[i] = Term(a, i / terms * GemmScratch::kStripStride + i % terms / 2, i % 2);
  }
  std::fill_n(sums, rows * cols, 0.0F);
  std::vector<Row> right(terms);
  for (int64_t col = 0; col < cols; col += kCols) {
    const int64_t first = col / panel_cols * words * panel_cols + col % panel_cols;
    for (int64_t term = 0; term < terms; ++term) {
      for (int64_t i = 0; i < kCols; ++i) {
        right[term][i] = Term(b, first + term / 2 * panel_cols + i, term % 2);
      }
    }
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t term = 0; term < terms; term += 2 * kTileWords) {
        AddTile(&left[row * terms + term], &right[term], sums + row * cols + col);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace shard8::testing
