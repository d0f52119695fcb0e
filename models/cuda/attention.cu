// Attention as batched products around a fused causal softmax. One item of a batch is a sequence
// and a key head. Its queries are the rows of all heads that share that key head, and go in tiles.

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "absl/status/status_macros.h"
#include "device/cuda/kernel_support.h"
#include "models/cuda/gpu_kernels.h"
#include "models/scratch.h"

namespace shard8::models {
namespace {

using namespace cuda;

// Some positions of some items, as [item, position, width].
struct Window {
  __device__ int64_t Item(int64_t index) const { return index / width / positions; }
  __device__ int64_t Position(int64_t index) const { return begin + index / width % positions; }

  // An element's place in [sequence, position, key head, width].
  __device__ int64_t ByToken(int64_t index) const {
    const int64_t item = first_item + Item(index);
    const int64_t token = item / key_heads * length + Position(index);
    return token * stride + item % key_heads * width + index % width;
  }

  int64_t first_item, begin, positions, width, length, key_heads, stride;
};

template <typename T>
struct Regroup {
  template <int N>
  __device__ void At(int64_t index) const {
    T* place = by_token + window.ByToken(index);
    StorePack(LoadPack<N>(to_items ? place : by_item + index), to_items ? by_item + index : place);
  }

  T* by_token;
  T* by_item;
  bool to_items;
  Window window;
};

// Adds a tile's part of the keys' or values' gradient to that of the later tiles. No earlier tile
// sees the positions from `complete` on, so those are rounded and stored.
template <typename T>
struct AddKeyGradient {
  template <int N>
  __device__ void At(int64_t index) const {
    const int64_t position = window.Position(index);
    float* sum = sums + (window.Item(index) * window.length + position) * window.width +
                 index % window.width;
    Floats<N> total = Load<N>(part + index);
    if (window.positions < window.length) total = Map(Plus(), total, Load<N>(sum));
    if (position < complete) {
      Store(total, sum);
    } else {
      Store(total, by_token + window.ByToken(index));
    }
  }

  const float* part;
  float* sums;
  T* by_token;
  int64_t complete;
  Window window;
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
    const int64_t visible = begin + GlobalWarp() / group % (length - begin) + 1;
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
  int64_t rows, begin, length, group;  // The tile has the positions from `begin` to `length`.
  float scale;
};

class Tiles {
 public:
  Tiles(Stream& stream, const AttentionShape& shape, DType dtype, bool backward)
      : stream_(stream),
        shape_(shape),
        plan_(shape, dtype, backward),
        dtype_(dtype),
        backward_(backward) {}

  absl::Status Run(const Qkv& in, Rows y, const Qkv* gradients) {
    // A product on the GPU leaves the stream's scratch alone.
    ABSL_ASSIGN_OR_RETURN(const View scratch, stream_.Scratch(DType::kU8, plan_.bytes));
    plan_ = GpuAttentionPlan(shape_, dtype_, backward_, scratch);
    const int64_t items = shape_.sequences * shape_.key_heads;
    for (first_ = 0; first_ < items; first_ += plan_.items) {
      count_ = std::min(plan_.items, items - first_);
      for (end_ = shape_.length; end_ > 0; end_ = begin_) {
        begin_ = (end_ - 1) / plan_.positions * plan_.positions;
        for (Matrix* queries : {&plan_.q, &plan_.y, &plan_.s, &plan_.p, &plan_.dp, &plan_.ds}) {
          queries->rows = (end_ - begin_) * group();
        }
        plan_.k.rows = plan_.v.rows = plan_.s.cols = plan_.p.cols = plan_.dp.cols = plan_.ds.cols =
            end_;
        ABSL_RETURN_IF_ERROR(Move(in.q, plan_.q, begin_, true));
        ABSL_RETURN_IF_ERROR(Move(in.k, plan_.k, 0, true));
        ABSL_RETURN_IF_ERROR(Move(in.v, plan_.v, 0, true));
        ABSL_RETURN_IF_ERROR(Multiply(plan_.q, plan_.k.T(), plan_.s.view));
        ABSL_RETURN_IF_ERROR(backward_ ? Backward(y, *gradients) : Forward(y));
      }
    }
    return absl::OkStatus();
  }

 private:
  int64_t group() const { return shape_.heads / shape_.key_heads; }

  // Runs `make(T{}, window)` over the positions from `begin` to the tile's end.
  template <typename Make>
  absl::Status ForWindow(Rows by_token, int64_t begin, int64_t width, const Make& make) const {
    const Window window = {first_,           begin,          end_ - begin, width, shape_.length,
                           shape_.key_heads, by_token.stride};
    return WithActivationType(dtype_, [&]<typename T>(T type) {
      return LaunchElementwise<kPackOf<T>>(
          stream_, count_ * window.positions * width,
          (width | by_token.stride) % kPackOf<T> == 0 && Aligned({by_token.data}),
          make(type, window));
    });
  }

  absl::Status Move(Rows by_token, const Matrix& by_item, int64_t begin, bool to_items) const {
    return ForWindow(by_token, begin, by_item.rows * by_item.cols / (end_ - begin),
                     [&]<typename T>(T, const Window& window) {
                       return Regroup<T>{by_token.row<T>(0), by_item.view.as<T>(), to_items,
                                         window};
                     });
  }

  absl::Status Multiply(const Matrix& a, const Matrix& b, View out) const {
    return stream_.Matmul({.a = a, .b = b, .out = out, .batch = count_});
  }

  absl::Status AddToKeys(const Matrix& scores, const Matrix& queries, View sums,
                         Rows by_token) const {
    ABSL_RETURN_IF_ERROR(Multiply(scores.T(), queries, plan_.part));
    return ForWindow(by_token, 0, shape_.head_dim, [&]<typename T>(T, const Window& window) {
      return AddKeyGradient<T>{plan_.part.as<float>(), sums.as<float>(), by_token.row<T>(0), begin_,
                               window};
    });
  }

  absl::Status Softmax() const {
    const float scale = 1 / std::sqrt(static_cast<float>(shape_.head_dim));
    return WithRowPacks(dtype_, end_, /*aligned=*/true, [&](auto type, auto size) {
      using T = decltype(type);
      return Launch(
          stream_, CeilDiv(count_ * plan_.s.rows, kWarps),
          CausalSoftmax<T, decltype(size)::value>{
              plan_.s.view.as<float>(), plan_.dp.view.as<float>(), plan_.p.view.as<T>(),
              plan_.ds.view.as<T>(), count_ * plan_.s.rows, begin_, end_, group(), scale});
    });
  }

  absl::Status Forward(Rows y) const {
    ABSL_RETURN_IF_ERROR(Softmax());
    ABSL_RETURN_IF_ERROR(Multiply(plan_.p, plan_.v, plan_.y.view));
    return Move(y, plan_.y, begin_, false);
  }

  absl::Status Backward(Rows dy, const Qkv& gradients) const {
    ABSL_RETURN_IF_ERROR(Move(dy, plan_.y, begin_, true));
    ABSL_RETURN_IF_ERROR(Multiply(plan_.y, plan_.v.T(), plan_.dp.view));
    ABSL_RETURN_IF_ERROR(Softmax());
    ABSL_RETURN_IF_ERROR(AddToKeys(plan_.p, plan_.y, plan_.dv, gradients.v));
    ABSL_RETURN_IF_ERROR(AddToKeys(plan_.ds, plan_.q, plan_.dk, gradients.k));
    ABSL_RETURN_IF_ERROR(Multiply(plan_.ds, plan_.k, plan_.y.view));
    return Move(gradients.q, plan_.y, begin_, false);
  }

  Stream& stream_;
  const AttentionShape& shape_;
  GpuAttentionPlan plan_;
  const DType dtype_;
  const bool backward_;
  int64_t first_ = 0;  // The current items, and the positions of their tile.
  int64_t count_ = 0;
  int64_t begin_ = 0;
  int64_t end_ = 0;
};

}  // namespace

absl::Status GpuKernels::Attention(Stream& stream, const AttentionShape& shape, const Qkv& in,
                                   View y) const {
  return Tiles(stream, shape, y.dtype, /*backward=*/false)
      .Run(in, Rows::Of(y, in.q.count, in.q.width), nullptr);
}

absl::Status GpuKernels::AttentionBackward(Stream& stream, const AttentionShape& shape,
                                           const Qkv& in, View dy, const Qkv& gradients) const {
  return Tiles(stream, shape, dy.dtype, /*backward=*/true)
      .Run(in, Rows::Of(dy, in.q.count, in.q.width), &gradients);
}

}  // namespace shard8::models
