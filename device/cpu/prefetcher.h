#ifndef SHARD8_DEVICE_CPU_PREFETCHER_H_
#define SHARD8_DEVICE_CPU_PREFETCHER_H_

#include <cstddef>
#include <cstdint>

#include "absl/base/attributes.h"
#include "device/cpu/cache.h"
#include "device/cpu/convert.h"

namespace shard8::cpu {

// Brings a block of a matrix into L2, a few cache lines at a time: more would stall the caller.
class Prefetcher {
 public:
  Prefetcher() = default;
  // Rows start at `first`, and are `stride` values apart.
  Prefetcher(View first, int64_t stride, const Block& block)
      : row_(first.as<std::byte>() + BytesOf(first.dtype, block.row * stride + block.col)),
        stride_(BytesOf(first.dtype, stride)),
        row_bytes_(BytesOf(first.dtype, block.cols)),
        rows_(block.rows) {}

  // For the next block of the same size. This one must not have advanced.
  Prefetcher ToTheRight() const {
    Prefetcher next = *this;
    next.row_ += row_bytes_;
    return next;
  }

  // How many calls of `Advance` it takes.
  int64_t turns() const { return rows_ * CeilDiv(row_bytes_, kBytesPerTurn); }

  ABSL_ATTRIBUTE_ALWAYS_INLINE void Advance() {
    if (rows_ == 0) return;
#pragma GCC unroll 4
    for (int64_t line = 0; line < kBytesPerTurn; line += kCacheLine) {
      PrefetchToL2(row_ + offset_ + line);
    }
    offset_ += kBytesPerTurn;
    if (offset_ < row_bytes_) return;
    offset_ = 0;
    row_ += stride_;
    --rows_;
  }

 private:
  static constexpr int64_t kBytesPerTurn = 4 * kCacheLine;

  static int64_t BytesOf(DType dtype, int64_t values) {
    return ElementsFor(dtype, values) * SizeOf(dtype);
  }

  const std::byte* row_ = nullptr;
  int64_t stride_ = 0;
  int64_t row_bytes_ = 0;
  int64_t rows_ = 0;
  int64_t offset_ = 0;
};

}  // namespace shard8::cpu

#endif  // SHARD8_DEVICE_CPU_PREFETCHER_H_
