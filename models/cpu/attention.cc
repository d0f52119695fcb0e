// Attention works on one sequence and key head at a time, in tiles of queries. A tile holds a few
// positions of all the query heads that share the key head, and its scores stay in cache.

#include "models/cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <type_traits>
#include <vector>

#include "absl/status/status_macros.h"
#include "device/cpu/gemm.h"
#include "device/cpu/targets.h"
#include "device/cpu/workers.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "models/cpu/attention.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "models/cpu/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::models::HWY_NAMESPACE {
namespace {

constexpr int64_t kTileRows = 64;

// Sizes, and one thread's FP32 temporaries.
struct Plan {
  explicit Plan(const AttentionShape& shape)
      : group(shape.heads / shape.key_heads),
        dim(shape.head_dim),
        tile(std::min(shape.length, CeilDiv(kTileRows, group))),
        // The extra cache line keeps rows of scores out of each other's cache sets.
        stride(RoundUp(shape.length, 16) + 16),
        key_floats(RoundUp(shape.length * dim, 16)),
        query_floats(RoundUp(tile * group * dim, 16)),
        score_floats(tile * group * stride) {}

  int64_t floats() const { return 4 * key_floats + 2 * query_floats + 2 * score_floats; }

  int64_t group, dim, tile, stride, key_floats, query_floats, score_floats;
};

template <typename From, typename To>
HWY_INLINE void CopyRows(const From* from, int64_t from_stride, To* to, int64_t to_stride,
                         int64_t rows, int64_t cols) {
  for (int64_t row = 0; row < rows; ++row) {
    ForVectors(cols, [&](int64_t i, int64_t n) SHARD8_LAMBDA {
      Store(Load(from + row * from_stride + i, n), to + row * to_stride + i, n);
    });
  }
}

template <typename T>
class HeadAttention {
 public:
  HeadAttention(const AttentionShape& shape, const Plan& plan, float* memory, int64_t task)
      : shape_(shape),
        plan_(plan),
        first_token_(task / shape.key_heads * shape.length),
        key_head_(task % shape.key_heads),
        scale_(1 / std::sqrt(static_cast<float>(plan.dim))),
        k_(memory),
        v_(k_ + plan.key_floats),
        dk_(v_ + plan.key_floats),
        dv_(dk_ + plan.key_floats),
        q_(dv_ + plan.key_floats),
        y_(q_ + plan.query_floats),
        p_(y_ + plan.query_floats),
        dp_(p_ + plan.score_floats) {}

  absl::Status Run(const Qkv& in, View y, const Qkv* gradients) {
    CopyRows(Keys(in.k), key_stride(), k_, plan_.dim, shape_.length, plan_.dim);
    CopyRows(Keys(in.v), key_stride(), v_, plan_.dim, shape_.length, plan_.dim);
    if (gradients != nullptr) std::fill_n(dk_, 2 * plan_.key_floats, 0.0F);
    for (begin_ = 0; begin_ < shape_.length; begin_ = end_) {
      end_ = std::min(shape_.length, begin_ + plan_.tile);
      LoadQueries(in.q, q_);
      ABSL_RETURN_IF_ERROR(TimesKeys(q_, k_, scale_, p_));
      ABSL_RETURN_IF_ERROR(gradients == nullptr ? Forward(y) : Backward(y, gradients->q));
    }
    if (gradients != nullptr) {
      CopyRows(dk_, plan_.dim, Keys(gradients->k), key_stride(), shape_.length, plan_.dim);
      CopyRows(dv_, plan_.dim, Keys(gradients->v), key_stride(), shape_.length, plan_.dim);
    }
    return absl::OkStatus();
  }

 private:
  int64_t key_stride() const { return shape_.key_heads * plan_.dim; }
  int64_t query_width() const { return plan_.group * plan_.dim; }
  int64_t rows() const { return (end_ - begin_) * plan_.group; }
  int64_t Visible(int64_t row) const { return begin_ + row / plan_.group + 1; }

  T* Keys(View all) const {
    return all.as<T>() + first_token_ * key_stride() + key_head_ * plan_.dim;
  }
  T* Queries(View all) const {
    return all.as<T>() + ((first_token_ + begin_) * shape_.key_heads + key_head_) * query_width();
  }
  void LoadQueries(View from, float* to) const {
    CopyRows(Queries(from), shape_.heads * plan_.dim, to, query_width(), end_ - begin_,
             query_width());
  }
  void StoreQueries(const float* from, View to) const {
    CopyRows(from, query_width(), Queries(to), shape_.heads * plan_.dim, end_ - begin_,
             query_width());
  }

  // scores = alpha * queries x keys^T
  absl::Status TimesKeys(const float* queries, const float* keys, float alpha,
                         float* scores) const {
    return cpu::RunGemm({rows(),
                         end_,
                         plan_.dim,
                         {queries, plan_.dim},
                         {keys, plan_.dim, true},
                         scores,
                         plan_.stride,
                         alpha});
  }
  // queries = scores x keys
  absl::Status MixKeys(const float* scores, const float* keys, float* queries) const {
    return cpu::RunGemm(
        {rows(), plan_.dim, end_, {scores, plan_.stride}, {keys, plan_.dim}, queries, plan_.dim});
  }
  // keys += scores^T x queries
  absl::Status AddToKeys(const float* scores, const float* queries, float* keys) const {
    return cpu::RunGemm({end_,
                         plan_.dim,
                         rows(),
                         {scores, plan_.stride, true},
                         {queries, plan_.dim},
                         keys,
                         plan_.dim,
                         1,
                         1});
  }

  static HWY_INLINE Floats Rounded(Floats values) {
    return std::is_same_v<T, Bf16> ? RoundToBf16(values) : values;
  }

  // Stores `value(index)` for the keys that a row sees, and zero for the rest of the tile.
  template <typename Value>
  HWY_INLINE void StoreVisible(float* row, int64_t visible, const Value& value) const {
    for (int64_t i = 0; i < end_; i += kLanes) {
      const auto seen = hn::FirstN(kF, std::max<int64_t>(visible - i, 0));
      Store(hn::IfThenElseZero(seen, Rounded(value(i))), row + i, kLanes);
    }
  }

  absl::Status Forward(View y) {
    for (int64_t row = 0; row < rows(); ++row) {
      float* p = p_ + row * plan_.stride;
      const Floats inverse = Splat(1 / Exponentiate(p, Visible(row), p).sum);
      StoreVisible(p, Visible(row),
                   [&](int64_t i) SHARD8_LAMBDA { return hn::Mul(Load(p + i, kLanes), inverse); });
    }
    ABSL_RETURN_IF_ERROR(MixKeys(p_, v_, y_));
    StoreQueries(y_, y);
    return absl::OkStatus();
  }

  absl::Status Backward(View dy, View dq) {
    LoadQueries(dy, y_);
    ABSL_RETURN_IF_ERROR(TimesKeys(y_, v_, 1, dp_));
    for (int64_t row = 0; row < rows(); ++row) {
      float* p = p_ + row * plan_.stride;
      float* dp = dp_ + row * plan_.stride;
      const float inverse = 1 / Exponentiate(p, Visible(row), p).sum;
      const Floats mean = Splat(Dot(p, dp, Visible(row)) * inverse);
      const auto probability = [&](int64_t i) SHARD8_LAMBDA {
        return hn::Mul(Load(p + i, kLanes), Splat(inverse));
      };
      StoreVisible(dp, Visible(row), [&](int64_t i) SHARD8_LAMBDA {
        return hn::Mul(hn::Mul(probability(i), hn::Sub(Load(dp + i, kLanes), mean)), Splat(scale_));
      });
      StoreVisible(p, Visible(row), probability);
    }
    ABSL_RETURN_IF_ERROR(AddToKeys(p_, y_, dv_));
    ABSL_RETURN_IF_ERROR(AddToKeys(dp_, q_, dk_));
    ABSL_RETURN_IF_ERROR(MixKeys(dp_, k_, y_));
    StoreQueries(y_, dq);
    return absl::OkStatus();
  }

  const AttentionShape& shape_;
  const Plan& plan_;
  const int64_t first_token_;
  const int64_t key_head_;
  const float scale_;
  float *k_, *v_, *dk_, *dv_, *q_, *y_, *p_, *dp_;
  int64_t begin_ = 0;  // The positions of the current tile.
  int64_t end_ = 0;
};

absl::Status RunAttention(Stream& stream, const AttentionShape& shape, const Qkv& in, View y,
                          const Qkv* gradients) {
  cpu::Workers& workers = cpu::Workers::Of(stream);
  const Plan plan(shape);
  const int64_t tasks = shape.sequences * shape.key_heads;
  std::vector<absl::Status> statuses(std::min<int64_t>(workers.size(), tasks));
  ABSL_ASSIGN_OR_RETURN(const View scratch,
                        stream.Scratch(DType::kF32, plan.floats() * std::ssize(statuses)));
  workers.For(tasks, 1, [&](cpu::Range range) HWY_ATTR {
    float* memory = scratch.as<float>() + plan.floats() * range.part;
    WithActivationType(y.dtype, [&]<typename T>(T) SHARD8_LAMBDA {
      for (int64_t task = range.begin; task < range.end; ++task) {
        statuses[range.part].Update(
            HeadAttention<T>(shape, plan, memory, task).Run(in, y, gradients));
      }
    });
  });
  for (const absl::Status& status : statuses) ABSL_RETURN_IF_ERROR(status);
  return absl::OkStatus();
}

}  // namespace
}  // namespace shard8::models::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shard8::models {

HWY_EXPORT(RunAttention);

absl::Status CpuAttention(Stream& stream, const AttentionShape& shape, const Qkv& in, View y,
                          const Qkv* gradients) {
  return HWY_DYNAMIC_DISPATCH(RunAttention)(stream, shape, in, y, gradients);
}

}  // namespace shard8::models
#endif
