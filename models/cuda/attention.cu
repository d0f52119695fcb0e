// Attention as batched products around a fused causal softmax. One item of a batch is a sequence
// and a key head. Its queries are the rows of all heads that share that key head.

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "absl/status/status_macros.h"
#include "device/cuda/kernel_support.h"
#include "models/cuda/attention.h"

namespace shard8::models {
namespace {

using namespace cuda;

// Moves between [sequence, position, key head, width] and [item, position, width].
template <typename T>
struct Regroup {
  template <int N>
  __device__ void At(int64_t index) const {
    const int64_t row = index / width;
    const int64_t item = first_item + row / length;
    const int64_t token = item / key_heads * length + row % length;
    T* place = by_token + (token * key_heads + item % key_heads) * width + index % width;
    StorePack(LoadPack<N>(to_items ? place : by_item + index), to_items ? by_item + index : place);
  }

  T* by_token;
  T* by_item;
  bool to_items;
  int64_t first_item, length, key_heads, width;
};

// A warp for each query. With `dp`, it also turns the gradient of the probabilities into `ds`, that
// of the scores. Scores that the query cannot see are never used, and come out as zero.
template <typename T, int N>
struct CausalSoftmax {
  __device__ Floats<N> Scores(const float* row, int64_t i, int64_t visible) const {
    Floats<N> values = Load<N>(row + i);
#pragma unroll
    for (int j = 0; j < N; ++j) values[j] = i + j < visible ? values[j] * scale : -INFINITY;
    return values;
  }

  __device__ void Run() const {
    if (GlobalWarp() >= rows) return;
    const int64_t start = GlobalWarp() * length;
    const int64_t visible = GlobalWarp() / group % length + 1;
    const int64_t first = int64_t{Lane()} * N;
    constexpr int kStride = kWarp * N;

    float max = -FLT_MAX;
    for (int64_t i = first; i < visible; i += kStride) {
      max = Fold(max, Scores(s + start, i, visible), Max());
    }
    max = WarpReduce(max, Max());
    const auto exps = [&](int64_t i) {
      return Map([&](float x) { return expf(x - max); }, Scores(s + start, i, visible));
    };
    const auto times = [](float e, float x) { return e == 0 ? 0 : e * x; };
    float sum = 0;
    float weighted = 0;
    for (int64_t i = first; i < visible; i += kStride) {
      const Floats<N> e = exps(i);
      sum = Fold(sum, e, Plus());
      if (dp != nullptr) weighted = Fold(weighted, Map(times, e, Load<N>(dp + start + i)), Plus());
    }
    const float inverse = 1 / WarpReduce(sum, Plus());
    const float mean = dp == nullptr ? 0 : WarpReduce(weighted, Plus()) * inverse;

    for (int64_t i = first; i < length; i += kStride) {
      Floats<N> probabilities = {};
      Floats<N> gradients = {};
      if (i < visible) {
        probabilities = Map([&](float e) { return e * inverse; }, exps(i));
        if (dp != nullptr) {
          gradients = Map([&](float e, float x) { return times(e, x - mean) * scale; },
                          probabilities, Load<N>(dp + start + i));
        }
      }
      Store(probabilities, p + start + i);
      if (dp != nullptr) Store(gradients, ds + start + i);
    }
  }

  const float* s;
  const float* dp;
  T* p;
  T* ds;
  int64_t rows, length, group;
  float scale;
};

class ItemGroups {
 public:
  ItemGroups(Stream& stream, const AttentionShape& shape, DType dtype, bool backward)
      : stream_(stream), shape_(shape), dtype_(dtype), backward_(backward) {}

  absl::Status Run(const Qkv& in, View y, const Qkv* gradients) {
    const int64_t items = shape_.sequences * shape_.key_heads;
    const int64_t most = std::clamp<int64_t>(kGpuScoreBudget / (rows() * shape_.length), 1, items);
    // A product on the GPU leaves the stream's scratch alone.
    ABSL_ASSIGN_OR_RETURN(const View scratch, stream_.Scratch(DType::kU8, Carve({}, most)));
    Carve(scratch, most);
    for (first_ = 0; first_ < items; first_ += most) {
      count_ = std::min(most, items - first_);
      ABSL_RETURN_IF_ERROR(Move(in.q, q_, true));
      ABSL_RETURN_IF_ERROR(Move(in.k, k_, true));
      ABSL_RETURN_IF_ERROR(Move(in.v, v_, true));
      ABSL_RETURN_IF_ERROR(Multiply(q_, k_.T(), s_));
      ABSL_RETURN_IF_ERROR(backward_ ? Backward(y, *gradients) : Forward(y));
    }
    return absl::OkStatus();
  }

 private:
  int64_t group() const { return shape_.heads / shape_.key_heads; }
  int64_t rows() const { return shape_.length * group(); }

  // Lays the temporaries of `items` items out in `memory`, if given, and returns their bytes.
  int64_t Carve(View memory, int64_t items) {
    int64_t bytes = 0;
    const auto take = [&](DType dtype, int64_t height, int64_t width) {
      const View view = {memory.empty() ? nullptr : memory.Slice(bytes, 0).data, dtype,
                         items * height * width};
      bytes += RoundUp(view.bytes(), kAlignment);
      return Matrix{view, height, width};
    };
    for (Matrix* queries : {&q_, &y_}) *queries = take(dtype_, rows(), shape_.head_dim);
    for (Matrix* keys : {&k_, &v_}) *keys = take(dtype_, shape_.length, shape_.head_dim);
    s_ = take(DType::kF32, rows(), shape_.length);
    p_ = take(dtype_, rows(), shape_.length);
    if (backward_) {
      dp_ = take(DType::kF32, rows(), shape_.length);
      ds_ = take(dtype_, rows(), shape_.length);
    }
    return bytes;
  }

  absl::Status Move(View by_token, const Matrix& by_item, bool to_items) const {
    const int64_t width = by_item.rows * by_item.cols / shape_.length;
    return WithActivationType(dtype_, [&](auto type) {
      using T = decltype(type);
      return LaunchElementwise<kPackOf<T>>(
          stream_, count_ * shape_.length * width,
          width % kPackOf<T> == 0 && Aligned({by_token.data}),
          Regroup<T>{by_token.as<T>(), by_item.view.as<T>(), to_items, first_, shape_.length,
                     shape_.key_heads, width});
    });
  }

  absl::Status Multiply(const Matrix& a, const Matrix& b, const Matrix& out) const {
    return stream_.Matmul({.a = a, .b = b, .out = out.view, .batch = count_});
  }

  absl::Status Softmax() const {
    const float scale = 1 / std::sqrt(static_cast<float>(shape_.head_dim));
    return WithRowPacks(dtype_, shape_.length, /*aligned=*/true, [&](auto type, auto size) {
      using T = decltype(type);
      return Launch(stream_, CeilDiv(count_ * rows(), kWarps),
                    CausalSoftmax<T, decltype(size)::value>{
                        s_.view.as<float>(), dp_.view.as<float>(), p_.view.as<T>(),
                        ds_.view.as<T>(), count_ * rows(), shape_.length, group(), scale});
    });
  }

  absl::Status Forward(View y) const {
    ABSL_RETURN_IF_ERROR(Softmax());
    ABSL_RETURN_IF_ERROR(Multiply(p_, v_, y_));
    return Move(y, y_, false);
  }

  // Each gradient takes the place of a temporary that is no longer needed.
  absl::Status Backward(View dy, const Qkv& gradients) const {
    ABSL_RETURN_IF_ERROR(Move(dy, y_, true));
    ABSL_RETURN_IF_ERROR(Multiply(y_, v_.T(), dp_));
    ABSL_RETURN_IF_ERROR(Softmax());
    ABSL_RETURN_IF_ERROR(Multiply(p_.T(), y_, v_));
    ABSL_RETURN_IF_ERROR(Multiply(ds_, k_, y_));
    ABSL_RETURN_IF_ERROR(Multiply(ds_.T(), q_, k_));
    ABSL_RETURN_IF_ERROR(Move(gradients.q, y_, false));
    ABSL_RETURN_IF_ERROR(Move(gradients.k, k_, false));
    return Move(gradients.v, v_, false);
  }

  Stream& stream_;
  const AttentionShape& shape_;
  const DType dtype_;
  const bool backward_;
  Matrix q_, k_, v_, y_, s_, p_, dp_, ds_;
  int64_t first_ = 0;
  int64_t count_ = 0;
};

}  // namespace

absl::Status GpuAttention(Stream& stream, const AttentionShape& shape, const Qkv& in, View y,
                          const Qkv* gradients) {
  return ItemGroups(stream, shape, y.dtype, gradients != nullptr).Run(in, y, gradients);
}

}  // namespace shard8::models
