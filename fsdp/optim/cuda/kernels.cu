// The operations and their order are those of the CPU's kernels, so the bits are too.

#include "device/cuda/kernel_support.h"
#include "fsdp/optim/kernels.h"

namespace shard8::fsdp {
namespace {

using namespace cuda;

// A thread takes one pack at a time, so that a warp takes a block.
static_assert(kOptimizerPack * kWarp == kMomentBlock);
using PackOfFloats = Floats<kOptimizerPack>;

// A thread's elements. Past the end of a tensor `room` is not positive, and the thread only joins
// its warp's shuffles.
struct PackPlace {
  // What is in the padding is not defined, and must reach no block's base.
  __device__ PackOfFloats Masked(PackOfFloats values) const {
#pragma unroll
    for (int j = 0; j < kOptimizerPack; ++j) values[j] = j < room ? values[j] : 0;
    return values;
  }

  template <typename T>
  __device__ PackOfFloats Get(const void* from) const {
    return room > 0 ? Load<kOptimizerPack>(static_cast<const T*>(from) + first) : PackOfFloats{};
  }

  template <typename T>
  __device__ void Put(const Pack<T, kOptimizerPack>& values, void* to) const {
    if (room > 0) StorePack(values, static_cast<T*>(to) + first);
  }

  int64_t first;
  int room;
};

// The next three read and write the packs of a `Stored`.
struct FloatPacks {
  __device__ static PackOfFloats Get(const Stored& stored, PackPlace at) {
    return at.Get<float>(stored.values.data);
  }

  __device__ static void Put(const PackOfFloats& values, const Stored& stored, PackPlace at) {
    at.Put(at.Masked(values), stored.values.data);
  }
};

struct Bf16Packs {
  __device__ static PackOfFloats Get(const Stored& stored, PackPlace at) {
    return at.Get<Bf16>(stored.values.data);
  }

  __device__ static void Put(const PackOfFloats& values, const Stored& stored, PackPlace at) {
    const PackOfFloats masked = at.Masked(values);
    const int64_t index = stored.runs.Distance(at.first);
    Pack<uint16_t, kOptimizerPack> halves;
#pragma unroll
    for (int j = 0; j < kOptimizerPack; ++j) {
      halves[j] = Bf16Code::Encode(masked[j], stored.dither.Random(index + j));
    }
    at.Put(halves, stored.values.data);
  }
};

template <typename Code>
struct CodedPacks {
  __device__ static uint32_t& BaseOf(const Stored& stored, PackPlace at) {
    return static_cast<uint32_t*>(stored.bases.data)[at.first / kMomentBlock];
  }

  __device__ static PackOfFloats Get(const Stored& stored, PackPlace at) {
    PackOfFloats values = {};
    if (at.room <= 0) return values;
    const uint32_t base = BaseOf(stored, at);
    const auto codes =
        LoadPack<kOptimizerPack>(static_cast<const uint8_t*>(stored.values.data) + at.first);
#pragma unroll
    for (int j = 0; j < kOptimizerPack; ++j) values[j] = Code::Decode(codes[j], base);
    return values;
  }

  // Every lane has read the old base by the end of the shuffles.
  __device__ static void Put(const PackOfFloats& values, const Stored& stored, PackPlace at) {
    const PackOfFloats masked = at.Masked(values);
    uint32_t largest = 0;
#pragma unroll
    for (int j = 0; j < kOptimizerPack; ++j) {
      largest = Max()(largest, fp8::MagnitudeBits(masked[j]));
    }
    const uint32_t base = Code::BaseFor(WarpReduce(largest, Max()));
    const int64_t index = stored.runs.Distance(at.first);
    Pack<uint8_t, kOptimizerPack> codes;
#pragma unroll
    for (int j = 0; j < kOptimizerPack; ++j) {
      codes[j] = Code::Encode(masked[j], base, stored.dither.Random(index + j));
    }
    at.Put(codes, stored.values.data);
    if (Lane() == 0) BaseOf(stored, at) = base;
  }
};

template <typename Op>
struct ForEachPack {
  __device__ void Run() const {
    const int in_block = Lane() * kOptimizerPack;
    for (int64_t block = GlobalWarp() * kMomentBlock; block < count;
         block += GlobalThreads() * kOptimizerPack) {
      const int64_t length = count - block < kMomentBlock ? count - block : kMomentBlock;
      op.At({block + in_block, static_cast<int>(length) - in_block});
    }
  }

  Op op;
  int64_t count;
};

template <typename Op>
absl::Status LaunchPacks(Stream& stream, const Stored& stored, const Op& op) {
  const int64_t count = stored.values.count;
  return Launch(stream, BlocksFor(CeilDiv(count, kOptimizerPack)), ForEachPack<Op>{op, count});
}

template <typename Weights, typename Means, typename Squares>
struct AdamWOp {
  __device__ void At(PackPlace at) const {
    const PackOfFloats gradient = at.Get<float>(args.gradients);
    PackOfFloats mean = Means::Get(args.means, at);
    PackOfFloats square = Squares::Get(args.squares, at);
    PackOfFloats weight = Weights::Get(args.weights, at);
#pragma unroll
    for (int j = 0; j < kOptimizerPack; ++j) {
      const float g = gradient[j] * args.gradient_scale;
      mean[j] += args.one_minus_beta1 * (g - mean[j]);
      square[j] = args.beta2 * square[j] + args.one_minus_beta2 * g * g;
      const float denominator = sqrtf(square[j]) * args.square_correction + args.epsilon;
      weight[j] = weight[j] * args.decay - args.step_size * mean[j] / denominator;
    }
    Weights::Put(weight, args.weights, at);
    Means::Put(mean, args.means, at);
    Squares::Put(square, args.squares, at);
  }

  AdamWArgs args;
};

template <typename Means>
struct MomentumOp {
  __device__ void At(PackPlace at) const {
    PackOfFloats update = at.Get<float>(args.gradients);
    PackOfFloats mean = Means::Get(args.means, at);
#pragma unroll
    for (int j = 0; j < kOptimizerPack; ++j) {
      const float g = update[j] * args.gradient_scale;
      mean[j] += args.one_minus_beta * (g - mean[j]);
      update[j] = g + args.beta * (mean[j] - g);
    }
    at.Put(NarrowAll<Bf16>(at.Masked(update)), args.update.data);
    Means::Put(mean, args.means, at);
  }

  MomentumArgs args;
};

template <typename Weights>
struct DescentOp {
  __device__ void At(PackPlace at) const {
    const auto descend = [&](float weight, float update) {
      return weight * args.decay - args.step_size * update;
    };
    Weights::Put(Map(descend, Weights::Get(args.weights, at), at.Get<Bf16>(args.update.data)),
                 args.weights, at);
  }

  DescentArgs args;
};

struct NormalizeOp {
  template <int N>
  __device__ void At(int64_t i) const {
    Bf16 rounded;
    Narrow(sqrtf(*squares), rounded);
    const float norm = Max()(epsilon, Widen(rounded));
    Store(Map([&](float value) { return value / norm; }, Load<N>(x + i)), x + i);
  }

  Bf16* x;
  const float* squares;
  float epsilon;
};

struct CombineOp {
  template <int N>
  __device__ void At(int64_t i) const {
    Store(Map([&](float first, float second) { return a * first + b * second; }, Load<N>(x + i),
              Load<N>(y + i)),
          to + i);
  }

  float a, b;
  const Bf16* x;
  const float* y;
  Bf16* to;
};

// These call `body` with the packs of weights, or of means and squares.
template <typename Body>
absl::Status WithWeightPacks(const Stored& weights, const Body& body) {
  return weights.values.dtype == DType::kBF16 ? body(Bf16Packs{}) : body(FloatPacks{});
}

template <typename Body>
absl::Status WithMomentPacks(const Stored& means, const Body& body) {
  if (means.values.dtype == DType::kU8) {
    return body(CodedPacks<MeanCode>{}, CodedPacks<SquareCode>{});
  }
  return WithWeightPacks(means, [&](auto packs) { return body(packs, packs); });
}

class GpuOptimizerKernels final : public OptimizerKernels {
 public:
  absl::Status AdamW(Stream& stream, const AdamWArgs& args) const override {
    return WithWeightPacks(args.weights, [&]<typename W>(W) {
      return WithMomentPacks(args.means, [&]<typename M, typename S>(M, S) {
        return LaunchPacks(stream, args.weights, AdamWOp<W, M, S>{args});
      });
    });
  }

  absl::Status Momentum(Stream& stream, const MomentumArgs& args) const override {
    return WithMomentPacks(args.means, [&]<typename M, typename S>(M, S) {
      return LaunchPacks(stream, args.means, MomentumOp<M>{args});
    });
  }

  absl::Status Descend(Stream& stream, const DescentArgs& args) const override {
    return WithWeightPacks(args.weights, [&]<typename W>(W) {
      return LaunchPacks(stream, args.weights, DescentOp<W>{args});
    });
  }

  absl::Status Normalize(Stream& stream, View x, const float* squares,
                         float epsilon) const override {
    return LaunchElementwise<8>(stream, x.count, /*packed=*/true,
                                NormalizeOp{x.as<Bf16>(), squares, epsilon});
  }

  absl::Status Combine(Stream& stream, float a, View x, float b, const float* y,
                       View to) const override {
    return LaunchElementwise<8>(stream, x.count, /*packed=*/true,
                                CombineOp{a, b, x.as<Bf16>(), y, to.as<Bf16>()});
  }
};

}  // namespace

const OptimizerKernels* CudaOptimizerKernels() {
  static const GpuOptimizerKernels kKernels;
  return &kKernels;
}

}  // namespace shard8::fsdp
