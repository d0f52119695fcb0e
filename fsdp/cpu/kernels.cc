#include "fsdp/kernels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <mutex>
#include <numeric>
#include <vector>

#include "device/cpu/targets.h"
#include "device/cpu/workers.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fsdp/cpu/kernels.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "device/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::fsdp::HWY_NAMESPACE {
namespace {

using namespace cpu::HWY_NAMESPACE;
using cpu::Range;
using cpu::Workers;

// Short sums in FP32 and the long one in FP64 are as fast as FP32 alone, and lose no small terms.
double SumSquaresOf(float* values, int64_t count, float divisor) {
  constexpr int64_t kRun = 512;
  double total = 0;
  for (int64_t begin = 0; begin < count; begin += kRun) {
    Floats sum = hn::Zero(kF);
    ForVectors(std::min(kRun, count - begin), [&](int64_t i, int64_t n) SHARD8_LAMBDA {
      Floats value = Load(values + begin + i, n);
      if (divisor != 1) Store(value = hn::Div(value, Splat(divisor)), values + begin + i, n);
      sum = hn::MulAdd(value, value, sum);
    });
    total += hn::ReduceSum(kF, sum);
  }
  return total;
}

class VectorKernels final : public Kernels {
 public:
  absl::Status DivideAndCast(Stream& stream, View from, float divisor, View to) const override {
    WithWideType(to.dtype, [&]<typename T>(T) SHARD8_LAMBDA {
      ForElements(stream, from.count, [=](int64_t i, int64_t n) SHARD8_LAMBDA {
        Store(hn::Div(Load(from.as<float>() + i, n), Splat(divisor)), to.as<T>() + i, n);
      });
    });
    return absl::OkStatus();
  }

  absl::Status Accumulate(Stream& stream, View from, bool add, View to) const override {
    WithWideType(from.dtype, [&]<typename From>(From) SHARD8_LAMBDA {
      WithWideType(to.dtype, [&]<typename To>(To) SHARD8_LAMBDA {
        ForElements(stream, from.count, [=](int64_t i, int64_t n) SHARD8_LAMBDA {
          const Floats value = Load(from.as<From>() + i, n);
          To* out = to.as<To>() + i;
          Store(add ? hn::Add(Load(out, n), value) : value, out, n);
        });
      });
    });
    return absl::OkStatus();
  }

  absl::Status Sqrt(Stream& stream, View values) const override {
    ForElements(stream, values.count, [=](int64_t i, int64_t n) SHARD8_LAMBDA {
      Store(hn::Sqrt(Load(values.as<float>() + i, n)), values.as<float>() + i, n);
    });
    return absl::OkStatus();
  }

  absl::Status AddInOrder(Stream& stream, View pieces, float divisor, bool add,
                          View to) const override {
    ForElements(stream, to.count, [=](int64_t i, int64_t n) SHARD8_LAMBDA {
      Floats total = add ? Load(to.as<float>() + i, n) : hn::Zero(kF);
      for (int64_t at = i; at < pieces.count; at += to.count) {
        total = hn::Add(total, hn::Div(Load(pieces.as<float>() + at, n), Splat(divisor)));
      }
      Store(total, to.as<float>() + i, n);
    });
    return absl::OkStatus();
  }

  absl::Status BinSquares(Stream& stream, View values, uint64_t* bins) const override {
    std::mutex mutex;
    Workers::Of(stream).For(values.count, cpu::kGrain, [&](Range range) {
      // Neighbours often share a bin. Four copies keep their additions from waiting for each other.
      std::array<std::array<uint64_t, 4>, kSquareBins> own = {};
      for (int64_t i = range.begin; i < range.end; ++i) {
        const auto bits = std::bit_cast<uint32_t>(values.as<float>()[i] * values.as<float>()[i]);
        own[BinOf(bits)][i & 3] += SignificandOf(bits);
      }
      const std::lock_guard lock(mutex);
      for (int bin = 0; bin < kSquareBins; ++bin) {
        bins[bin] = std::accumulate(own[bin].begin(), own[bin].end(), bins[bin]);
      }
    });
    return absl::OkStatus();
  }

  absl::Status SumSquares(Stream& stream, View values, float divisor, float* sum) const override {
    Workers& workers = Workers::Of(stream);
    std::vector<double> sums(workers.size());
    workers.For(values.count, cpu::kGrain, [&](Range range) {
      sums[range.part] = SumSquaresOf(values.as<float>() + range.begin, range.size(), divisor);
    });
    *sum = static_cast<float>(std::accumulate(sums.begin(), sums.end(), 0.0));
    return absl::OkStatus();
  }
};

const Kernels* GetKernels() {
  static const VectorKernels kKernels;
  return &kKernels;
}

}  // namespace
}  // namespace shard8::fsdp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shard8::fsdp {

HWY_EXPORT(GetKernels);
const Kernels* CpuKernels() { return HWY_DYNAMIC_DISPATCH(GetKernels)(); }

}  // namespace shard8::fsdp
#endif
