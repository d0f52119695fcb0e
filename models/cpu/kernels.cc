#include "models/kernels.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "absl/status/status_macros.h"
#include "device/cpu/targets.h"
#include "device/cpu/workers.h"
#include "models/cpu/attention.h"
#include "models/scratch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "models/cpu/kernels.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "models/cpu/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::models::HWY_NAMESPACE {
namespace {

using cpu::Range;
using cpu::Workers;

// Calls `body(T{}, row, part)` for each row, on the stream's threads.
template <typename Body>
HWY_INLINE void ForEachRow(Stream& stream, DType dtype, int64_t rows, int64_t cols,
                           const Body& body) {
  Workers::Of(stream).ForRows(rows, cols, [&](Range range) HWY_ATTR {
    WithActivationType(dtype, [&](auto type) SHARD8_LAMBDA {
      for (int64_t row = range.begin; row < range.end; ++row) body(type, row, range.part);
    });
  });
}

template <int64_t kCount = kLanes, typename... T>
HWY_INLINE void PrefetchNextPages(int64_t index, const T*... arrays) {
  (PrefetchNextPage<kCount>(arrays + index), ...);
}

template <typename T>
HWY_INLINE void AddTo(float* to, const T* from, int64_t count) {
  ForVectors(count, [=](int64_t i, int64_t n) SHARD8_LAMBDA {
    Store(hn::Add(Load(to + i, n), Load(from + i, n)), to + i, n);
  });
}

template <typename T>
HWY_INLINE float InverseRms(const T* x, int64_t width, float epsilon) {
  return 1 / std::sqrt(Dot(x, x, width) / static_cast<float>(width) + epsilon);
}

// With u = x / rms and g = dy * weight: dx = (g - u * mean(g * u)) / rms, and dweight += dy * u.
template <typename T>
HWY_INLINE void RmsNormRowBackward(const RmsNormGradientArgs& args, int64_t row, float* dweight) {
  const int64_t width = args.weight.count;
  const T* weight = args.weight.as<T>();
  const T* x = args.x.as<T>() + row * width;
  const T* dy = args.dy.as<T>() + row * width;
  T* dx = args.dx.as<T>() + row * width;
  const Floats inverse = Splat(InverseRms(x, width, args.epsilon));
  Floats sum = hn::Zero(kF);
  ForVectors(width, [&](int64_t i, int64_t n) SHARD8_LAMBDA {
    PrefetchNextPages(i, x, dy, dx);
    const Floats product = hn::Mul(Load(dy + i, n), hn::Mul(Load(x + i, n), inverse));
    sum = hn::MulAdd(product, Load(weight + i, n), sum);
    Store(hn::Add(Load(dweight + i, n), product), dweight + i, n);
  });
  const Floats mean = Splat(hn::ReduceSum(kF, sum) / static_cast<float>(width));
  ForVectors(width, [=, add = args.add_to_dx](int64_t i, int64_t n) SHARD8_LAMBDA {
    const Floats g = hn::Mul(Load(dy + i, n), Load(weight + i, n));
    const Floats own = hn::Mul(hn::NegMulAdd(hn::Mul(Load(x + i, n), inverse), mean, g), inverse);
    Store(add ? hn::Add(Load(dx + i, n), own) : own, dx + i, n);
  });
}

template <typename T>
HWY_INLINE void RotateHeads(T* row, int64_t heads, int64_t half, const float* angles, float sign) {
  ForVectors(half, [=](int64_t i, int64_t n) SHARD8_LAMBDA {
    const Floats cos = Load(angles + i, n);
    const Floats sin = hn::Mul(Load(angles + half + i, n), Splat(sign));
    for (T* x = row + i; x < row + heads * 2 * half; x += 2 * half) {
      const Floats first = Load(x, n);
      const Floats second = Load(x + half, n);
      Store(hn::Sub(hn::Mul(first, cos), hn::Mul(second, sin)), x, n);
      Store(hn::Add(hn::Mul(second, cos), hn::Mul(first, sin)), x + half, n);
    }
  });
}

HWY_INLINE Floats Sigmoid(Floats x) {
  const Floats small = ExpOfNegative(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfNegativeThenElse(x, small, Splat(1)), hn::Add(Splat(1), small));
}

template <typename T>
HWY_INLINE void SwiGluRow(const T* gate, const T* up, T* y, int64_t width) {
  ForVectors<2 * kLanes>(width, [=](int64_t i, int64_t n) SHARD8_LAMBDA {
    PrefetchNextPages<2 * kLanes>(i, gate, up, y);
    const Split g = LoadSplit(gate + i, n), u = LoadSplit(up + i, n);
    const auto value = [&](int half) SHARD8_LAMBDA {
      return hn::Mul(hn::Mul(g[half], Sigmoid(g[half])), u[half]);
    };
    StoreSplit({value(0), value(1)}, y + i, n);
  });
}

template <typename T>
HWY_INLINE void SwiGluRowBackward(const T* dy, const T* gate, const T* up, T* dgate, T* dup,
                                  int64_t width) {
  ForVectors<2 * kLanes>(width, [=](int64_t i, int64_t n) SHARD8_LAMBDA {
    PrefetchNextPages<2 * kLanes>(i, gate, up, dy);
    const Split g = LoadSplit(gate + i, n), u = LoadSplit(up + i, n), d = LoadSplit(dy + i, n);
    Split of_gate, of_up;
    HWY_UNROLL(2)
    for (int half = 0; half < 2; ++half) {
      const Floats sigmoid = Sigmoid(g[half]);
      const Floats scaled = hn::Mul(d[half], sigmoid);
      const Floats slope = hn::MulAdd(g[half], hn::Sub(Splat(1), sigmoid), Splat(1));
      of_gate[half] = hn::Mul(hn::Mul(scaled, u[half]), slope);
      of_up[half] = hn::Mul(scaled, g[half]);
    }
    StoreSplit(of_gate, dgate + i, n);
    StoreSplit(of_up, dup + i, n);
  });
}

class VectorKernels final : public Kernels {
 public:
  absl::Status Embed(Stream& /*stream*/, View tokens, View table, View y) const override {
    const int64_t width = y.count / tokens.count;
    for (int64_t row = 0; row < tokens.count; ++row) {
      const View from = table.Slice(tokens.as<uint32_t>()[row] * width, width);
      std::memcpy(y.Slice(row * width, width).data, from.data, from.bytes());
    }
    return absl::OkStatus();
  }

  absl::Status EmbedBackward(Stream& stream, const EmbeddingGradientArgs& args) const override {
    if (!args.accumulate) {
      ABSL_RETURN_IF_ERROR(stream.Zero(args.table_gradient));
    }
    const int64_t width = args.dy.count / args.tokens.count;
    WithActivationType(args.dy.dtype, [&]<typename T>(T) SHARD8_LAMBDA {
      for (int64_t row = 0; row < args.tokens.count; ++row) {
        const int64_t token = args.tokens.as<uint32_t>()[row];
        if (token == args.pad_token) continue;
        AddTo(args.table_gradient.as<float>() + token * width, args.dy.as<T>() + row * width,
              width);
      }
    });
    return absl::OkStatus();
  }

  absl::Status RmsNorm(Stream& stream, View x, View weight, float epsilon,
                       const Output& y) const override {
    const int64_t width = weight.count;
    ForEachRow(stream, x.dtype, x.count / width, width,
               [&]<typename T>(T, int64_t row, int /*part*/) SHARD8_LAMBDA {
                 const T* in = x.as<T>() + row * width;
                 T* out = y.wide.row<T>(row);
                 const Floats inverse = Splat(InverseRms(in, width, epsilon));
                 ForVectors(width, [=](int64_t i, int64_t n) SHARD8_LAMBDA {
                   PrefetchNextPages(i, in, out);
                   const Floats unit = hn::Mul(Load(in + i, n), inverse);
                   Store(hn::Mul(unit, Load(weight.as<T>() + i, n)), out + i, n);
                 });
               });
    return absl::OkStatus();
  }

  absl::Status RmsNormBackward(Stream& stream, const RmsNormGradientArgs& args) const override {
    const int64_t width = args.weight.count;
    const int64_t stride = CpuRowFloats(width);
    const int parts = Workers::Of(stream).size();
    ABSL_ASSIGN_OR_RETURN(const View sums, stream.Scratch(DType::kF32, parts * stride));
    ABSL_RETURN_IF_ERROR(stream.Zero(sums));
    ForEachRow(stream, args.x.dtype, args.x.count / width, width,
               [&]<typename T>(T, int64_t row, int part) SHARD8_LAMBDA {
                 RmsNormRowBackward<T>(args, row, sums.as<float>() + part * stride);
               });
    for (int part = 1; part < parts; ++part) {
      AddTo(sums.as<float>(), sums.as<float>() + part * stride, width);
    }
    const View sum = sums.First(args.weight_gradient.count);
    return args.accumulate ? Add(stream, sum, args.weight_gradient)
                           : stream.Copy(sum, args.weight_gradient);
  }

  absl::Status Rope(Stream& stream, const AttentionShape& shape, const float* table, bool inverse,
                    const Qkv& qkv, absl::Span<const fp8::CastTarget> /*casts*/) const override {
    const int64_t dim = shape.head_dim;
    const float sign = inverse ? -1 : 1;
    ForEachRow(stream, qkv.q.dtype, shape.sequences * shape.length, shape.heads * dim,
               [&]<typename T>(T, int64_t row, int /*part*/) SHARD8_LAMBDA {
                 const float* angles = table + row % shape.length * dim;
                 RotateHeads(qkv.q.row<T>(row), shape.heads, dim / 2, angles, sign);
                 RotateHeads(qkv.k.row<T>(row), shape.key_heads, dim / 2, angles, sign);
               });
    return absl::OkStatus();
  }

  absl::Status Attention(Stream& stream, const AttentionShape& shape, const Qkv& in,
                         View y) const override {
    return CpuAttention(stream, shape, in, y, nullptr);
  }

  absl::Status AttentionBackward(Stream& stream, const AttentionShape& shape, const Qkv& in,
                                 View dy, const Qkv& gradients) const override {
    return CpuAttention(stream, shape, in, dy, &gradients);
  }

  absl::Status SwiGlu(Stream& stream, Rows gate, Rows up, const Output& y) const override {
    ForEachRow(stream, gate.dtype, gate.count, gate.width,
               [&]<typename T>(T, int64_t row, int /*part*/) SHARD8_LAMBDA {
                 SwiGluRow(gate.row<T>(row), up.row<T>(row), y.wide.row<T>(row), gate.width);
               });
    return absl::OkStatus();
  }

  absl::Status SwiGluBackward(Stream& stream, View dy, Rows gate, Rows up, const Output& dgate,
                              const Output& dup) const override {
    ForEachRow(stream, gate.dtype, gate.count, gate.width,
               [&]<typename T>(T, int64_t row, int /*part*/) SHARD8_LAMBDA {
                 SwiGluRowBackward(dy.as<T>() + row * gate.width, gate.row<T>(row), up.row<T>(row),
                                   dgate.wide.row<T>(row), dup.wide.row<T>(row), gate.width);
               });
    return absl::OkStatus();
  }

  absl::Status Add(Stream& /*stream*/, View from, View to) const override {
    AddTo(to.as<float>(), from.as<float>(), to.count);
    return absl::OkStatus();
  }

  absl::Status Scale(Stream& /*stream*/, View values, float factor) const override {
    WithActivationType(values.dtype, [&]<typename T>(T) SHARD8_LAMBDA {
      T* const all = values.as<T>();
      ForVectors(values.count, [=](int64_t i, int64_t n) SHARD8_LAMBDA {
        Store(hn::Mul(Load(all + i, n), Splat(factor)), all + i, n);
      });
    });
    return absl::OkStatus();
  }

  absl::Status CrossEntropy(Stream& stream, const CrossEntropyArgs& args) const override {
    const int64_t rows = args.targets.count;
    const int64_t width = args.logits.count / rows;
    const int64_t stride = CpuRowFloats(width);
    std::vector<double> losses(Workers::Of(stream).size());
    ABSL_ASSIGN_OR_RETURN(const View scratch,
                          stream.Scratch(DType::kF32, std::ssize(losses) * stride));
    ForEachRow(stream, args.logits.dtype, rows, width,
               [&]<typename T>(T, int64_t row, int part) SHARD8_LAMBDA {
                 T* logits = args.logits.as<T>() + row * width;
                 float* exps = scratch.as<float>() + part * stride;
                 const int64_t target = args.targets.as<uint32_t>()[row];
                 if (target == kNoTarget) {
                   std::fill_n(logits, width, T{});
                   return;
                 }
                 const auto [max, sum] = Exponentiate(logits, width, exps);
                 losses[part] += std::log(sum) + (max - hn::GetLane(Load(logits + target, 1)));
                 exps[target] -= sum;
                 const Floats scale = Splat(1 / (sum * static_cast<float>(args.divisor)));
                 ForVectors(width, [=](int64_t i, int64_t n) SHARD8_LAMBDA {
                   Store(hn::Mul(Load(exps + i, n), scale), logits + i, n);
                 });
               });
    *args.loss +=
        static_cast<float>(std::accumulate(losses.begin(), losses.end(), 0.0) / args.divisor);
    return absl::OkStatus();
  }
};

const Kernels* GetKernels() {
  static const VectorKernels kKernels;
  return &kKernels;
}

}  // namespace
}  // namespace shard8::models::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shard8::models {

HWY_EXPORT(GetKernels);
const Kernels* CpuKernels() { return HWY_DYNAMIC_DISPATCH(GetKernels)(); }

}  // namespace shard8::models
#endif
