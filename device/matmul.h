// The arguments of `Stream::Matmul`, as plain values. `CheckMatmul` is thread-safe.

#ifndef SHARD8_DEVICE_MATMUL_H_
#define SHARD8_DEVICE_MATMUL_H_

#include <cstdint>

#include "absl/status/status.h"
#include "device/scales.h"
#include "device/view.h"

namespace shard8 {

// A row-major matrix over a view, or a batch of them stored one after another.
struct Matrix {
  View view;
  int64_t rows = 0;  // As stored, whether or not it is used transposed. FP4 counts its values.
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
// dimensions are multiples of 16. FP4 follows the rules of FP8, but multiplies only FP4, has scales
// in `kVector16` or `kVector32`, and needs `emulate` on a GPU.
//
// `m`, `n` and `k` may be 0, and a matrix with no elements needs no memory and no scales. With `k`
// of 0, `out` becomes the addend, or zeros.
struct MatmulArgs {
  Matrix a;
  Matrix b;
  View out;     // [a's rows, b's columns]. Must not overlap `a` or `b`.
  View addend;  // Optional, with the type and shape of `out`. May be `out` itself.
  // FP8 only, and then required, for the matrices as stored. Both have one mode, except that
  // `kBlock128` pairs only with `kVector128`.
  Scales a_scale;
  Scales b_scale;
  int64_t batch = 1;
  // FP8 only, and not with blocks of 128: lets a GPU skip promoting its partial sums to FP32.
  bool fast_accumulation = false;
  // FP8 only: rounds the scaled operands to BF16 and multiplies those, into BF16 or FP32. It serves
  // any scale mode on any device. FP4, and scales that are powers of two, lose nothing by it.
  bool emulate = false;

  int64_t m() const { return a.logical_rows(); }
  int64_t n() const { return b.logical_cols(); }
  int64_t k() const { return a.logical_cols(); }
};

// Says which of the rules above `args` breaks, if any.
absl::Status CheckMatmul(const MatmulArgs& args);

}  // namespace shard8

#endif  // SHARD8_DEVICE_MATMUL_H_
