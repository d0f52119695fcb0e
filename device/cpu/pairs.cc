#include "device/cpu/pairs.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "device/cpu/targets.h"
#include "device/scratch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/pairs.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "device/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<int16_t> kTerms;
constexpr hn::Rebind<int8_t, hn::ScalableTag<int16_t>> kCodes;
using Terms = hn::Vec<hn::ScalableTag<int16_t>>;

// The BF16 bits of each code without its sign.
using Table = std::array<int16_t, 128>;

Table TableOf(DType format) {
  std::array<uint8_t, 128> codes = {};
  std::iota(codes.begin(), codes.end(), 0);
  std::array<float, 128> values = {};
  Widen({codes.data(), format, std::ssize(codes)}, values.data());
  Table table = {};
  std::ranges::transform(values, table.begin(), [](float value) {
    return static_cast<int16_t>(std::bit_cast<uint32_t>(value) >> 16 & 0x7FFF);
  });
  return table;
}

HWY_INLINE Terms LookUp(const Table& table, Terms codes) {
  if constexpr (4 * hn::MaxLanes(kTerms) == Table().size()) {
    const auto indices = hn::IndicesFromVec(kTerms, hn::And(codes, hn::Set(kTerms, 63)));
    const auto half = [&](int first) SHARD8_LAMBDA {
      return hn::TwoTablesLookupLanes(kTerms, hn::LoadU(kTerms, &table[first]),
                                      hn::LoadU(kTerms, &table[first + 32]), indices);
    };
    return hn::IfThenElse(hn::TestBit(codes, hn::Set(kTerms, 64)), half(64), half(0));
  } else {  // Only tests multiply pairs without AVX-512.
    std::array<int16_t, 2 * kLanes> lanes = {};
    hn::StoreU(codes, kTerms, lanes.data());
    for (int16_t& lane : lanes) lane = table[lane & 127];
    return hn::LoadU(kTerms, lanes.data());
  }
}

// `terms(elements)` turns a vector of `D` into BF16.
template <typename D, typename Convert>
HWY_INLINE void PairEachRow(D d, const Matrix& from, Block block, float* to, int64_t stride,
                            const Convert& terms) {
  const int64_t from_stride = from.cols;
  const auto* row = from.view.as<hn::TFromD<D>>() + block.row * from_stride + block.col;
  for (int64_t done = 0; done < block.rows; ++done, row += from_stride, to += stride) {
    ForVectors<2 * kLanes>(block.cols, [&](int64_t col, int64_t n) SHARD8_LAMBDA {
      Store(hn::BitCast(kF, terms(LoadLanes(d, row + col, n))), to + col / 2, CeilDiv(n, 2));
    });
  }
}

HWY_INLINE void PairFp4(const Operand& from, const Block& block, float* to, int64_t stride) {
  const Operand source = from.scales_exactly() ? from : Operand{from.matrix};
  std::array<float, 2 * GemmScratch::kDepth> values;
  for (int64_t row = 0; row < block.rows; ++row, to += stride) {
    WidenBlock(source, {block.row + row, 1, block.col, block.cols}, values.data(), 0);
    ForVectors(block.cols / 2, [&](int64_t i, int64_t n) SHARD8_LAMBDA {
      const auto halves = [&](int64_t at) SHARD8_LAMBDA {
        return hn::BitCast(kTerms, hn::LoadU(kF, &values[at]));
      };
      const Terms first = halves(2 * i);
      const Terms second = 2 * n > kLanes ? halves(2 * i + kLanes) : first;
      Store(hn::BitCast(kF, hn::ConcatOdd(kTerms, second, first)), to + i, n);
    });
  }
}

void PairColumnVectors(const Operand& operand, const Block& block, float* to, int64_t stride) {
  const Matrix& from = operand.matrix;
  if (IsFp4(from.view.dtype)) return PairFp4(operand, block, to, stride);
  if (from.view.dtype == DType::kBF16) {
    PairEachRow(kTerms, from, block, to, stride, [](Terms terms) SHARD8_LAMBDA { return terms; });
    return;
  }
  static const Table kE4M3 = TableOf(DType::kE4M3);
  static const Table kE5M2 = TableOf(DType::kE5M2);
  const Table table = from.view.dtype == DType::kE4M3 ? kE4M3 : kE5M2;  // Kept in registers.
  PairEachRow(kCodes, from, block, to, stride, [&](auto bytes) SHARD8_LAMBDA {
    const Terms codes = hn::PromoteTo(kTerms, bytes);
    return hn::OrAnd(LookUp(table, codes), codes, hn::SignBit(kTerms));
  });
}

void PairRowVectors(const Matrix& from, const Block& block, float* to, int64_t stride) {
  for (int64_t row = 0; row < block.rows; row += 2, to += stride) {
    const Bf16* first = from.view.as<Bf16>() + (block.row + row) * from.cols + block.col;
    PairTwoRows(first, row + 1 < block.rows ? first + from.cols : nullptr, to, block.cols);
  }
}

}  // namespace
}  // namespace shard8::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shard8::cpu {

HWY_EXPORT(PairColumnVectors);
HWY_EXPORT(PairRowVectors);

void PairColumns(const Operand& from, const Block& block, float* to, int64_t stride) {
  HWY_DYNAMIC_DISPATCH(PairColumnVectors)(from, block, to, stride);
}

void PairRows(const Matrix& from, const Block& block, float* to, int64_t stride) {
  HWY_DYNAMIC_DISPATCH(PairRowVectors)(from, block, to, stride);
}

}  // namespace shard8::cpu
#endif
