// Matrix operations that fit in registers. Highway includes this file once for each instruction
// set.

#if defined(SHARD8_DEVICE_CPU_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARD8_DEVICE_CPU_TILE_INL_H_
#undef SHARD8_DEVICE_CPU_TILE_INL_H_
#else
#define SHARD8_DEVICE_CPU_TILE_INL_H_
#endif

#include <array>
#include <cstdint>

#include "device/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::cpu::HWY_NAMESPACE {

// sums + a * b, where a lane of `a` and `b` is a float or, with `kPairs`, two BF16 terms.
template <bool kPairs>
HWY_INLINE Floats AddProducts(Floats a, Floats b, Floats sums) {
  if constexpr (!kPairs) return hn::MulAdd(a, b, sums);
#if HWY_TARGET == HWY_AVX3
  // The intrinsic would need all kernels compiled for one more instruction set.
  auto raw = sums.raw;  // Given the member itself, GCC copies registers and spills one.
  asm("vdpbf16ps %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
  return Floats{raw};
#else
  // The same sum, so that tests can multiply pairs on any processor.
  const Split left = SplitPairs(hn::BitCast(kU, a)), right = SplitPairs(hn::BitCast(kU, b));
  return hn::MulAdd(left[0], right[0], hn::MulAdd(left[1], right[1], sums));
#endif
}

// The sums of a product, as `kRows` rows of `kVectors` vectors.
template <int kRows, int kVectors, bool kPairs = false>
class Tile {
 public:
  HWY_INLINE Tile() {
    ForEach([this](int row, int vector) SHARD8_LAMBDA { sums_[row][vector] = hn::Zero(kF); });
  }

  // Adds the outer product of a column, whose elements are `stride` apart, and a row.
  HWY_INLINE void Add(const float* column, int64_t stride, const float* row) {
    std::array<Floats, kVectors> right;
    HWY_UNROLL(16)
    for (int vector = 0; vector < kVectors; ++vector) {
      right[vector] = hn::LoadU(kF, row + vector * kLanes);
    }
    ForEach([&](int i, int vector) SHARD8_LAMBDA {
      sums_[i][vector] =
          AddProducts<kPairs>(Splat(column[i * stride]), right[vector], sums_[i][vector]);
    });
  }

  // Calls `take(row, column, sums)` for each vector.
  template <typename Take>
  HWY_INLINE void Emit(const Take& take) const {
    ForEach([&](int row, int vector)
                SHARD8_LAMBDA { take(row, vector * kLanes, sums_[row][vector]); });
  }

 private:
  template <typename Body>
  static HWY_INLINE void ForEach(const Body& body) {
    HWY_UNROLL(16)
    for (int row = 0; row < kRows; ++row) {
      HWY_UNROLL(16)
      for (int vector = 0; vector < kVectors; ++vector) body(row, vector);
    }
  }

  std::array<std::array<Floats, kVectors>, kRows> sums_;
};

// Exchanges the odd runs of `kRun` lanes in `first` with the even ones in `second`.
template <int kRun>
HWY_INLINE void ExchangeRuns(Floats& first, Floats& second) {
  const Floats a = first;
  const Floats b = second;
  if constexpr (kRun == 1) {
    first = hn::InterleaveEven(kF, a, b);
    second = hn::InterleaveOdd(kF, a, b);
  } else if constexpr (2 * kRun == kLanes) {
    first = hn::ConcatLowerLower(kF, b, a);
    second = hn::ConcatUpperUpper(kF, b, a);
  } else if constexpr (kRun == 2) {
    const hn::ScalableTag<double> pairs;
    first =
        hn::BitCast(kF, hn::InterleaveLower(pairs, hn::BitCast(pairs, a), hn::BitCast(pairs, b)));
    second =
        hn::BitCast(kF, hn::InterleaveUpper(pairs, hn::BitCast(pairs, a), hn::BitCast(pairs, b)));
  } else {
    static_assert(kRun == 4);
    first = hn::InterleaveEvenBlocks(kF, a, b);
    second = hn::InterleaveOddBlocks(kF, a, b);
  }
}

template <int kRun = 1>
HWY_INLINE void TransposeVectors(std::array<Floats, kLanes>& rows) {
  HWY_UNROLL(16)
  for (int i = 0; i < kLanes; ++i) {
    if ((i & kRun) == 0) ExchangeRuns<kRun>(rows[i], rows[i + kRun]);
  }
  if constexpr (2 * kRun < kLanes) TransposeVectors<2 * kRun>(rows);
}

// Transposes a square of `kLanes` rows.
HWY_INLINE void TransposeSquare(const float* from, int64_t from_stride, float* to,
                                int64_t to_stride) {
  std::array<Floats, kLanes> rows;
  HWY_UNROLL(16)
  for (int i = 0; i < kLanes; ++i) rows[i] = hn::LoadU(kF, from + i * from_stride);
  TransposeVectors(rows);
  HWY_UNROLL(16)
  for (int i = 0; i < kLanes; ++i) hn::StoreU(rows[i], kF, to + i * to_stride);
}

}  // namespace shard8::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SHARD8_DEVICE_CPU_TILE_INL_H_
