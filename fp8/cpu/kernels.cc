#include "fp8/kernels.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>

#include "device/cpu/targets.h"
#include "device/cpu/workers.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fp8/cpu/kernels.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "device/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::fp8::HWY_NAMESPACE {
namespace {

using namespace cpu::HWY_NAMESPACE;
using cpu::Range;
using cpu::Workers;

constexpr int64_t kTile = 16;
// Rows that are cast and then transposed while in cache. They fill a cache line of the transpose.
constexpr int64_t kPanel = 64;

struct Tally {
  uint32_t amax = 0;
  uint64_t saturated = 0;
  uint64_t underflowed = 0;
};

HWY_INLINE Words MagnitudeBits(Floats values) { return hn::BitCast(kU, hn::Abs(values)); }

template <DType kFormat, bool kCount, typename T>
void CastRun(const T* from, int64_t count, float scale, uint8_t* to, Tally& tally) {
  constexpr bool kE4M3 = kFormat == DType::kE4M3;
  const float threshold = SaturationThreshold(MaxValue(kFormat));
  Words amax = hn::Zero(kU);
  ForVectors(count, [&](int64_t i, int64_t n) SHARD8_LAMBDA {
    const Floats source = Load(from + i, n);
    amax = hn::Max(amax, MagnitudeBits(source));
    const Floats scaled = hn::Mul(source, Splat(scale));
    const Floats magnitude = hn::Abs(scaled);
    const Words code =
        RoundToCode<kE4M3 ? 3 : 2, kE4M3 ? 7 : 15>(hn::Min(magnitude, Splat(MaxValue(kFormat))));
    const Words sign = hn::And(hn::ShiftRight<24>(hn::BitCast(kU, scaled)), SplatBits(0x80));
    const Words byte =
        hn::IfThenElse(hn::RebindMask(kU, hn::IsNaN(scaled)), SplatBits(0x7F), hn::Or(code, sign));
    StoreLanes(hn::U8FromU32(byte), kU8, to + i, n);
    if constexpr (kCount) {
      tally.saturated += hn::CountTrue(kF, hn::Gt(magnitude, Splat(threshold)));
      tally.underflowed += hn::CountTrue(
          kU, hn::And(hn::Eq(code, hn::Zero(kU)), hn::Ne(MagnitudeBits(source), hn::Zero(kU))));
    }
  });
  tally.amax = std::max(tally.amax, hn::ReduceMax(kU, amax));
}

void CastElements(const CastArgs& args, float scale, int64_t begin, int64_t count, Tally& tally) {
  WithActivationType(args.source.dtype, [&]<typename T>(T) SHARD8_LAMBDA {
    const bool e4m3 = args.to.bytes.dtype == DType::kE4M3;
    const auto plain = e4m3 ? CastRun<DType::kE4M3, false, T> : CastRun<DType::kE5M2, false, T>;
    const auto counting = e4m3 ? CastRun<DType::kE4M3, true, T> : CastRun<DType::kE5M2, true, T>;
    (args.count ? counting : plain)(args.source.as<T>() + begin, count, scale,
                                    args.to.bytes.as<uint8_t>() + begin, tally);
  });
}

// Four perfect shuffles of 16 rows of 16 bytes transpose them. Writes the first `cols` results.
HWY_INLINE void TransposeTile(const uint8_t* from, int64_t from_stride, uint8_t* to,
                              int64_t to_stride, int64_t cols) {
  const hn::Full128<uint8_t> d;
  using Row = hn::Vec<decltype(d)>;
  std::array<Row, kTile> rows;
  HWY_UNROLL(16)
  for (int i = 0; i < kTile; ++i) rows[i] = hn::LoadU(d, from + i * from_stride);
  HWY_UNROLL(4)
  for (int round = 0; round < 4; ++round) {
    const std::array<Row, kTile> old = rows;
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kTile / 2; ++i) {
      rows[2 * i] = hn::InterleaveLower(d, old[i], old[i + kTile / 2]);
      rows[2 * i + 1] = hn::InterleaveUpper(d, old[i], old[i + kTile / 2]);
    }
  }
  HWY_UNROLL(16)
  for (int i = 0; i < kTile; ++i) {
    if (i < cols) hn::StoreU(rows[i], d, to + i * to_stride);
  }
}

void TransposeRows(const Tensor& tensor, int64_t begin, int64_t end) {
  const int64_t stride = tensor.padded_rows();
  for (int64_t col = 0; col < tensor.cols; col += kTile) {
    const int64_t cols = std::min(kTile, tensor.cols - col);
    for (int64_t row = begin; row < end; row += kTile) {
      const int64_t rows = std::min(kTile, end - row);
      const uint8_t* from = tensor.bytes.as<uint8_t>() + row * tensor.cols + col;
      uint8_t* to = tensor.transposed.as<uint8_t>() + col * stride + row;
      if (rows == kTile && cols == kTile) {
        TransposeTile(from, tensor.cols, to, stride, kTile);
        continue;
      }
      std::array<uint8_t, kTile * kTile> padded = {};
      for (int64_t i = 0; i < rows; ++i) {
        std::memcpy(&padded[i * kTile], from + i * tensor.cols, cols);
      }
      TransposeTile(padded.data(), kTile, to, stride, cols);
    }
  }
}

void ForPanels(Stream& stream, const Tensor& tensor, absl::FunctionRef<void(Range)> work) {
  const int64_t grain = RoundUp(CeilDiv(cpu::kGrain, tensor.cols), kPanel);
  Workers::Of(stream).For(tensor.rows, grain, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; row += kPanel) {
      work({rows.part, row, std::min(rows.end, row + kPanel)});
    }
  });
}

class VectorKernels final : public Kernels {
 public:
  absl::Status Amax(Stream& stream, View source, uint32_t* amax) const override {
    std::mutex mutex;
    Workers::Of(stream).For(source.count, cpu::kGrain, [&](Range range) HWY_ATTR {
      Words largest = hn::Zero(kU);
      WithActivationType(source.dtype, [&]<typename T>(T) SHARD8_LAMBDA {
        ForVectors(range.size(), [&](int64_t i, int64_t n) SHARD8_LAMBDA {
          largest = hn::Max(largest, MagnitudeBits(Load(source.as<T>() + range.begin + i, n)));
        });
      });
      const std::lock_guard lock(mutex);
      *amax = std::max(*amax, hn::ReduceMax(kU, largest));
    });
    return absl::OkStatus();
  }

  absl::Status Cast(Stream& stream, const CastArgs& args) const override {
    const Tensor& to = args.to;
    TensorState& state = *to.state;
    state.scale = args.scale.Resolve();
    state.inverse_scale = 1.0F / state.scale;
    state.elements = args.count ? args.source.count : 0;
    std::mutex mutex;
    const auto cast = [&](int64_t begin, int64_t count) {
      Tally tally;
      CastElements(args, state.scale, begin, count, tally);
      const std::lock_guard lock(mutex);
      state.amax = std::max(state.amax, tally.amax);
      state.saturated += tally.saturated;
      state.underflowed += tally.underflowed;
    };
    if (to.transposed.empty() || args.source.empty()) {
      Workers::Of(stream).For(args.source.count, cpu::kGrain,
                              [&](Range range) { cast(range.begin, range.size()); });
    } else {
      ForPanels(stream, to, [&](Range rows) {
        cast(rows.begin * to.cols, rows.size() * to.cols);
        TransposeRows(to, rows.begin, rows.end);
      });
    }
    return absl::OkStatus();
  }

  absl::Status Transpose(Stream& stream, const Tensor& tensor) const override {
    ForPanels(stream, tensor, [&](Range rows) { TransposeRows(tensor, rows.begin, rows.end); });
    return absl::OkStatus();
  }

  absl::Status Record(Stream& /*stream*/, const TensorState* states, int count, SlotRecord* records,
                      SlotCounts* counts) const override {
    for (int i = 0; i < count; ++i) {
      Merge(states[i], records[i], counts == nullptr ? nullptr : counts + i);
    }
    return absl::OkStatus();
  }

  absl::Status Update(Stream& /*stream*/, const UpdateArgs& args) const override {
    for (int i = 0; i < args.count; ++i) {
      if (!args.Append(i)) continue;
      const uint32_t* history = args.HistoryOf(i);
      Words largest = hn::Zero(kU);
      ForVectors(args.length, [&](int64_t at, int64_t n) SHARD8_LAMBDA {
        largest = hn::Max(largest, LoadLanes(kU, history + at, n));
      });
      args.SetScale(i, hn::ReduceMax(kU, largest));
    }
    return absl::OkStatus();
  }
};

const Kernels* GetKernels() {
  static const VectorKernels kKernels;
  return &kKernels;
}

}  // namespace
}  // namespace shard8::fp8::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shard8::fp8 {

HWY_EXPORT(GetKernels);
const Kernels* CpuKernels() { return HWY_DYNAMIC_DISPATCH(GetKernels)(); }

}  // namespace shard8::fp8
#endif
