#include <cfloat>

#include "absl/status/status_macros.h"
#include "device/cuda/kernel_support.h"
#include "models/cuda/attention.h"
#include "models/kernels.h"
#include "models/scratch.h"

namespace shard8::models {
namespace {

using namespace cuda;

template <typename T>
struct EmbedOp {
  template <int N>
  __device__ void At(int64_t i) const {
    StorePack(LoadPack<N>(table + tokens[i / width] * width + i % width), y + i);
  }

  const uint32_t* tokens;
  const T* table;
  T* y;
  int64_t width;
};

// A warp for each position and stripe of columns. The warp at a token's first position adds up all
// of its positions in order, which needs no atomics and gives the same bits in every run.
template <typename T, int N>
struct EmbedGradient {
  __device__ void Run() const {
    const int64_t position = GlobalWarp() % count;
    const int64_t stripe = GlobalWarp() / count * kWarp * N;
    const int64_t col = stripe + int64_t{Lane()} * N;
    const int64_t token = tokens[position];
    if (stripe >= width || token == pad_token) return;
    float* out = table_gradient + token * width + col;
    Floats<N> sum = {};
    for (int64_t base = 0; base < count; base += kWarp) {
      uint32_t same =
          __ballot_sync(kAllLanes, base + Lane() < count && tokens[base + Lane()] == token);
      for (; same != 0; same &= same - 1) {
        const int64_t other = base + __ffs(static_cast<int>(same)) - 1;
        if (other < position) return;
        if (col >= width) continue;
        sum =
            Map(Plus(), other == position ? Load<N>(out) : sum, Load<N>(dy + other * width + col));
      }
    }
    if (col < width) Store(sum, out);
  }

  const uint32_t* tokens;
  const T* dy;
  float* table_gradient;
  int64_t count, width, pad_token;
};

template <int N, typename T>
__device__ float InverseRms(const T* row, int64_t width, float epsilon) {
  float sum = 0;
  for (int64_t i = int64_t{Lane()} * N; i < width; i += kWarp * N) {
    sum = Fold(sum, Load<N>(row + i), [](float total, float x) { return fmaf(x, x, total); });
  }
  return 1 / sqrtf(WarpReduce(sum, Plus()) / static_cast<float>(width) + epsilon);
}

// A warp for each row, here and in the next kernel.
template <typename T, int N>
struct RmsNormRows {
  __device__ void Run() const {
    if (GlobalWarp() >= rows) return;
    const int64_t start = GlobalWarp() * width;
    const float inverse = InverseRms<N>(x + start, width, epsilon);
    const auto normalise = [&](float value, float scale) { return value * inverse * scale; };
    for (int64_t i = int64_t{Lane()} * N; i < width; i += kWarp * N) {
      Store(Map(normalise, Load<N>(x + start + i), Load<N>(weight + i)), y + start + i);
    }
  }

  const T *x, *weight;
  T* y;
  int64_t rows, width;
  float epsilon;
};

// With u = x / rms and g = dy * weight: dx = (g - u * mean(g * u)) / rms.
template <typename T, int N>
struct RmsNormInputGradient {
  __device__ void Run() const {
    if (GlobalWarp() >= rows) return;
    const int64_t start = GlobalWarp() * width;
    const float inverse = InverseRms<N>(x + start, width, epsilon);
    if (Lane() == 0) inverses[GlobalWarp()] = inverse;
    const auto of_row = [&](auto function, int64_t i) {
      return Map([&](float value, float gradient,
                     float scale) { return function(value * inverse, gradient * scale); },
                 Load<N>(x + start + i), Load<N>(dy + start + i), Load<N>(weight + i));
    };
    float sum = 0;
    for (int64_t i = int64_t{Lane()} * N; i < width; i += kWarp * N) {
      sum = Fold(sum, of_row([](float u, float g) { return u * g; }, i), Plus());
    }
    const float mean = WarpReduce(sum, Plus()) / static_cast<float>(width);
    for (int64_t i = int64_t{Lane()} * N; i < width; i += kWarp * N) {
      const Floats<N> own =
          of_row([&](float u, float g) { return fmaf(-u, mean, g) * inverse; }, i);
      Store(add ? Map(Plus(), Load<N>(dx + start + i), own) : own, dx + start + i);
    }
  }

  const T *x, *weight, *dy;
  T* dx;
  float* inverses;
  int64_t rows, width;
  float epsilon;
  bool add;
};

// The weight's gradient from each band of rows, as [band, column].
template <typename T>
struct RmsNormBandSums {
  template <int N>
  __device__ void At(int64_t index) const {
    const int64_t first = index / width * kBandRows;
    Floats<N> sum = {};
    for (int64_t row = first; row < first + kBandRows && row < rows; ++row) {
      const int64_t i = row * width + index % width;
      const float inverse = inverses[row];
      sum = Map([&](float total, float value, float g) { return total + g * (value * inverse); },
                sum, Load<N>(x + i), Load<N>(dy + i));
    }
    Store(sum, sums + index);
  }

  const T *x, *dy;
  const float* inverses;
  float* sums;
  int64_t rows, width;
};

struct SumBands {
  template <int N>
  __device__ void At(int64_t col) const {
    float sum = accumulate ? total[col] : 0;
#pragma unroll 8
    for (int64_t band = 0; band < bands; ++band) sum += sums[band * width + col];
    total[col] = sum;
  }

  const float* sums;
  float* total;
  int64_t bands, width;
  bool accumulate;
};

// Counts the pairs of [token, query heads and then key heads, half a head].
template <typename T>
struct RopeOp {
  template <int N>
  __device__ void At(int64_t index) const {
    const int64_t half = shape.head_dim / 2;
    const int64_t head = index / half % (shape.heads + shape.key_heads);
    const int64_t token = index / half / (shape.heads + shape.key_heads);
    T* x = head < shape.heads ? q + (token * shape.heads + head) * shape.head_dim
                              : k + (token * shape.key_heads + head - shape.heads) * shape.head_dim;
    x += index % half;
    const float* angles = table + token % shape.length * shape.head_dim + index % half;
    const Floats<N> cos = Load<N>(angles);
    const Floats<N> sin = Load<N>(angles + half);
    const Floats<N> first = Load<N>(x);
    const Floats<N> second = Load<N>(x + half);
    const auto turn = [](float direction) {
      return [=](float own, float other, float c, float s) {
        return own * c + other * (s * direction);
      };
    };
    Store(Map(turn(-sign), first, second, cos, sin), x);
    Store(Map(turn(sign), second, first, cos, sin), x + half);
  }

  AttentionShape shape;
  const float* table;
  float sign;
  T *q, *k;
};

__device__ inline float Sigmoid(float x) {
  const float small = expf(-fabsf(x));
  return (x < 0 ? small : 1) / (1 + small);
}

template <typename T>
struct SwiGluOp {
  template <int N>
  __device__ void At(int64_t i) const {
    Store(Map([](float g, float u) { return g * Sigmoid(g) * u; }, Load<N>(gate + i),
              Load<N>(up + i)),
          y + i);
  }

  const T *gate, *up;
  T* y;
};

template <typename T>
struct SwiGluGradientOp {
  template <int N>
  __device__ void At(int64_t i) const {
    const Floats<N> gradient = Load<N>(dy + i);
    Floats<N> g = Load<N>(gate + i);
    Floats<N> u = Load<N>(up + i);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const float sigmoid = Sigmoid(g[j]);
      const float scaled = gradient[j] * sigmoid;
      const float dgate = scaled * u[j] * fmaf(g[j], 1 - sigmoid, 1);
      u[j] = scaled * g[j];
      g[j] = dgate;
    }
    Store(g, gate + i);
    Store(u, up + i);
  }

  const T* dy;
  T *gate, *up;
};

// A block for each row.
template <typename T, int N>
struct CrossEntropyRows {
  __device__ void Run() const {
    T* row = logits + blockIdx.x * width;
    const int64_t target = targets[blockIdx.x];
    const float target_logit = Widen(row[target]);
    const int64_t first = int64_t{threadIdx.x} * N;
    float max = -FLT_MAX;
    for (int64_t i = first; i < width; i += kThreads * N) max = Fold(max, Load<N>(row + i), Max());
    max = BlockReduce(max, Max());
    const auto exps = [&](int64_t i) {
      return Map([&](float x) { return expf(x - max); }, Load<N>(row + i));
    };
    float sum = 0;
    for (int64_t i = first; i < width; i += kThreads * N) sum = Fold(sum, exps(i), Plus());
    sum = BlockReduce(sum, Plus());
    if (threadIdx.x == 0) losses[blockIdx.x] = logf(sum) + (max - target_logit);
    const float scale = 1 / (sum * static_cast<float>(gridDim.x));
    for (int64_t i = first; i < width; i += kThreads * N) {
      Floats<N> values = exps(i);
#pragma unroll
      for (int j = 0; j < N; ++j) values[j] = (values[j] - (i + j == target ? sum : 0)) * scale;
      Store(values, row + i);
    }
  }

  T* logits;
  const uint32_t* targets;
  float* losses;
  int64_t width;
};

struct AddMean {
  __device__ void Run() const {
    double sum = 0;
    for (int64_t i = threadIdx.x; i < count; i += kThreads) sum += values[i];
    sum = BlockReduce(sum, Plus());
    if (threadIdx.x == 0) *total += static_cast<float>(sum / static_cast<double>(count));
  }

  const float* values;
  int64_t count;
  float* total;
};

// Launches `make(type)` over `count` elements in rows of `width`.
template <typename Make>
absl::Status LaunchOverRows(Stream& stream, DType dtype, int64_t count, int64_t width, bool aligned,
                            const Make& make) {
  return WithActivationType(dtype, [&](auto type) {
    constexpr int kSize = kPackOf<decltype(type)>;
    return LaunchElementwise<kSize>(stream, count, aligned && width % kSize == 0, make(type));
  });
}

class GpuKernels final : public Kernels {
 public:
  absl::Status Embed(Stream& stream, View tokens, View table, View y) const override {
    const int64_t width = y.count / tokens.count;
    return LaunchOverRows(
        stream, y.dtype, y.count, width, Aligned({table.data, y.data}), [&]<typename T>(T) {
          return EmbedOp<T>{tokens.as<uint32_t>(), table.as<T>(), y.as<T>(), width};
        });
  }

  absl::Status EmbedBackward(Stream& stream, const EmbeddingGradientArgs& args) const override {
    if (!args.accumulate) {
      ABSL_RETURN_IF_ERROR(stream.Zero(args.table_gradient));
    }
    const int64_t count = args.tokens.count;
    const int64_t width = args.dy.count / count;
    const bool aligned = Aligned({args.dy.data, args.table_gradient.data});
    return WithRowPacks(args.dy.dtype, width, aligned, [&]<typename T, int N>(T, PackSize<N>) {
      return Launch(
          stream, CeilDiv(count * CeilDiv(width, kWarp * N), kWarps),
          EmbedGradient<T, N>{args.tokens.as<uint32_t>(), args.dy.as<T>(),
                              args.table_gradient.as<float>(), count, width, args.pad_token});
    });
  }

  absl::Status RmsNorm(Stream& stream, View x, View weight, float epsilon, View y) const override {
    const int64_t rows = x.count / weight.count;
    const bool aligned = Aligned({x.data, weight.data, y.data});
    return WithRowPacks(x.dtype, weight.count, aligned, [&]<typename T, int N>(T, PackSize<N>) {
      return Launch(
          stream, CeilDiv(rows, kWarps),
          RmsNormRows<T, N>{x.as<T>(), weight.as<T>(), y.as<T>(), rows, weight.count, epsilon});
    });
  }

  absl::Status RmsNormBackward(Stream& stream, const RmsNormGradientArgs& args) const override {
    const int64_t width = args.weight.count;
    const int64_t rows = args.x.count / width;
    const int64_t bands = CeilDiv(rows, kBandRows);
    ABSL_ASSIGN_OR_RETURN(const View scratch,
                          stream.Scratch(DType::kF32, GpuNormFloats(rows, width)));
    float* sums = scratch.as<float>();
    float* inverses = sums + bands * width;
    const bool aligned = Aligned({args.x.data, args.weight.data, args.dy.data, args.dx.data});
    const auto input_gradient = [&]<typename T, int N>(T, PackSize<N>) {
      return Launch(stream, CeilDiv(rows, kWarps),
                    RmsNormInputGradient<T, N>{args.x.as<T>(), args.weight.as<T>(), args.dy.as<T>(),
                                               args.dx.as<T>(), inverses, rows, width, args.epsilon,
                                               args.add_to_dx});
    };
    ABSL_RETURN_IF_ERROR(WithRowPacks(args.x.dtype, width, aligned, input_gradient));
    if (args.weight_gradient.empty()) return absl::OkStatus();
    const auto band_sums = [&]<typename T>(T) {
      return RmsNormBandSums<T>{args.x.as<T>(), args.dy.as<T>(), inverses, sums, rows, width};
    };
    ABSL_RETURN_IF_ERROR(
        LaunchOverRows(stream, args.x.dtype, bands * width, width, aligned, band_sums));
    return LaunchElementwise<1>(
        stream, width, false,
        SumBands{sums, args.weight_gradient.as<float>(), bands, width, args.accumulate});
  }

  absl::Status Rope(Stream& stream, const AttentionShape& shape, const float* table, bool inverse,
                    View q, View k) const override {
    const int64_t half = shape.head_dim / 2;
    const int64_t pairs = shape.sequences * shape.length * (shape.heads + shape.key_heads) * half;
    return LaunchOverRows(
        stream, q.dtype, pairs, half, Aligned({table, q.data, k.data}), [&]<typename T>(T) {
          return RopeOp<T>{shape, table, inverse ? -1.0F : 1.0F, q.as<T>(), k.as<T>()};
        });
  }

  absl::Status Attention(Stream& stream, const AttentionShape& shape, const Qkv& in,
                         View y) const override {
    return GpuAttention(stream, shape, in, y, nullptr);
  }

  absl::Status AttentionBackward(Stream& stream, const AttentionShape& shape, const Qkv& in,
                                 View dy, const Qkv& gradients) const override {
    return GpuAttention(stream, shape, in, dy, &gradients);
  }

  absl::Status SwiGlu(Stream& stream, View gate, View up, View y) const override {
    return WithActivationType(y.dtype, [&]<typename T>(T) {
      return LaunchElementwise<kPackOf<T>>(stream, y.count, Aligned({gate.data, up.data, y.data}),
                                           SwiGluOp<T>{gate.as<T>(), up.as<T>(), y.as<T>()});
    });
  }

  absl::Status SwiGluBackward(Stream& stream, View dy, View gate, View up) const override {
    return WithActivationType(dy.dtype, [&]<typename T>(T) {
      return LaunchElementwise<kPackOf<T>>(
          stream, dy.count, Aligned({dy.data, gate.data, up.data}),
          SwiGluGradientOp<T>{dy.as<T>(), gate.as<T>(), up.as<T>()});
    });
  }

  absl::Status CrossEntropy(Stream& stream, const CrossEntropyArgs& args) const override {
    const int64_t rows = args.targets.count;
    const int64_t width = args.logits.count / rows;
    ABSL_ASSIGN_OR_RETURN(const View losses, stream.Scratch(DType::kF32, rows));
    const auto by_row = [&]<typename T, int N>(T, PackSize<N>) {
      return Launch(stream, rows,
                    CrossEntropyRows<T, N>{args.logits.as<T>(), args.targets.as<uint32_t>(),
                                           losses.as<float>(), width});
    };
    ABSL_RETURN_IF_ERROR(
        WithRowPacks(args.logits.dtype, width, Aligned({args.logits.data}), by_row));
    return Launch(stream, 1, AddMean{losses.as<float>(), rows, args.loss});
  }
};

}  // namespace

const Kernels* CudaKernels() {
  static const GpuKernels kKernels;
  return &kKernels;
}

}  // namespace shard8::models
