#ifndef SHARD8_DEVICE_MATMUL_H_
#define SHARD8_DEVICE_MATMUL_H_

#include <cstdint>

#include "absl/status/status.h"
#include "device/view.h"

namespace shard8 {

// A row-major matrix over a view, or a batch of them stored one after another.
struct Matrix {
  View view;
  int64_t rows = 0;  // As stored, whether or not it is used transposed.
  int64_t cols = 0;
  bool transposed = false;

  Matrix T() const { return {view, rows, cols, !transposed}; }

  int64_t logical_rows() const { return transposed ? cols : rows; }
  int64_t logical_cols() const { return transposed ? rows : cols; }
};

// out = (a_scale * a) x (b_scale * b) + addend, accumulated in FP32 and rounded once.
//
// `a` and `b` have one type, and `out` has that type or FP32. FP8 follows the rules of cuBLASLt on
// every back end, so that what runs on a CPU also runs on a GPU: the two formats mix but for E5M2
// with E5M2, `out` is any wide float, `b` is transposed and `a` is not, and both of `b`'s
// dimensions are multiples of 16.
struct MatmulArgs {
  Matrix a;
  Matrix b;
  View out;     // [a's rows, b's columns]. Must not overlap `a` or `b`.
  View addend;  // Optional, with the type and shape of `out`. May be `out` itself.
  // FP8 only, and then required: one float in device memory, aligned to 16 bytes.
  const float* a_scale = nullptr;
  const float* b_scale = nullptr;
  int64_t batch = 1;
  // FP8 only: lets a GPU skip the promotion of its partial sums to full FP32.
  bool fast_accumulation = false;

  int64_t m() const { return a.logical_rows(); }
  int64_t n() const { return b.logical_cols(); }
  int64_t k() const { return a.logical_cols(); }
};

// What the dimensions of an FP8 product must be multiples of.
inline constexpr int64_t kFp8Multiple = 16;

// Says which of the rules above `args` breaks, if any.
absl::Status CheckMatmul(const MatmulArgs& args);

}  // namespace shard8

#endif  // SHARD8_DEVICE_MATMUL_H_
