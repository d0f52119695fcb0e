// Products of small, padded matrices, read where they lie. Their elements are floats or, with
// `kPairs`, words of two BF16 terms. Highway includes this file once for each instruction set.

#if defined(SHARD8_MODELS_CPU_SMALL_PRODUCT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARD8_MODELS_CPU_SMALL_PRODUCT_INL_H_
#undef SHARD8_MODELS_CPU_SMALL_PRODUCT_INL_H_
#else
#define SHARD8_MODELS_CPU_SMALL_PRODUCT_INL_H_
#endif

#include <algorithm>
#include <cstdint>

#include "device/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::models::HWY_NAMESPACE {

using namespace cpu::HWY_NAMESPACE;

inline constexpr int64_t kProductCols = 2 * kLanes;

// Row-major, with an even number of rows and a multiple of `kProductCols` columns.
struct Floats2d {
  float* data = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;

  float* row(int64_t index) const { return data + index * cols; }
  void Zero() const { std::fill_n(data, rows * cols, 0.0F); }
};

// Both sides are multiples of `kLanes`.
inline void Transpose(const Floats2d from, const Floats2d to) {
  for (int64_t row = 0; row < from.rows; row += kLanes) {
    for (int64_t col = 0; col < from.cols; col += kLanes) {
      TransposeSquare(from.row(row) + col, from.cols, to.row(col) + row, to.cols);
    }
  }
}

// `kRows` rows of a product. `a` points at the first one's first factor.
template <bool kTransposed, bool kPairs, int kRows>
HWY_INLINE void MultiplyRows(const float* a, int64_t a_cols, const Floats2d b, bool add,
                             float* out) {
  for (int64_t col = 0; col < b.cols; col += kProductCols) {
    Tile<kRows, 2, kPairs> tile;
    for (int64_t i = 0; i < b.rows; ++i) {
      tile.Add(a + (kTransposed ? i * a_cols : i), kTransposed ? 1 : a_cols, b.row(i) + col);
    }
    tile.Emit([=](int row, int64_t lane, Floats sums) SHARD8_LAMBDA {
      float* to = out + row * b.cols + col + lane;
      Store(add ? hn::Add(Load(to, kLanes), sums) : sums, to, kLanes);
    });
  }
}

// Writes a x b or a^T x b to `out`, or adds it. The rows of `b` give the depth.
template <bool kTransposed, bool kPairs>
HWY_NOINLINE void Multiply(const Floats2d a, const Floats2d b, bool add, float* out) {
  constexpr int kRows = HWY_REGISTERS >= 32 ? 8 : 6;
  constexpr int64_t kDepth = 64;  // This many rows of `b` stay in the L1 cache.
  const int64_t rows = kTransposed ? a.cols : a.rows;
  for (int64_t done = 0; done < b.rows; done += kDepth, add = true) {
    const Floats2d part = {b.row(done), std::min(kDepth, b.rows - done), b.cols};
    int64_t row = 0;
    const auto in_runs_of = [&]<int kRun>() SHARD8_LAMBDA {
      for (; row + kRun <= rows; row += kRun) {
        MultiplyRows<kTransposed, kPairs, kRun>(kTransposed ? a.row(done) + row : a.row(row) + done,
                                                a.cols, part, add, out + row * b.cols);
      }
    };
    in_runs_of.template operator()<kRows>();
    in_runs_of.template operator()<4>();
    in_runs_of.template operator()<2>();
  }
}

}  // namespace shard8::models::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SHARD8_MODELS_CPU_SMALL_PRODUCT_INL_H_
