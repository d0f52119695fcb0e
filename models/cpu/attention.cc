// Attention works on one sequence and key head at a time, in tiles of queries. A tile holds a few
// positions of all the query heads that share the key head, and meets only the keys up to its last
// position. Scores have a row for each key and a lane for each query, so the softmax never sums
// across lanes. The products are too small to repay packing their operands.

#include "models/cpu/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <type_traits>
#include <utility>

#include "absl/status/status_macros.h"
#include "device/cpu/targets.h"
#include "device/cpu/workers.h"
#include "models/scratch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "models/cpu/attention.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "models/cpu/small_product-inl.h"
#include "models/cpu/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::models::HWY_NAMESPACE {
namespace {

constexpr int64_t kMaxTile = CpuAttentionPlan::kMaxTile;

template <typename From, typename To>
HWY_INLINE void CopyRow(const From* from, To* to, int64_t count) {
  ForVectors(count,
             [=](int64_t i, int64_t n) SHARD8_LAMBDA { Store(Load(from + i, n), to + i, n); });
}

template <typename T>
class HeadAttention {
 public:
  HeadAttention(const AttentionShape& shape, float* memory, int64_t task)
      : shape_(shape),
        plan_(shape, kProductCols),
        group_(shape.heads / shape.key_heads),
        first_token_(task / shape.key_heads * shape.length),
        key_head_(task % shape.key_heads),
        scale_(1 / std::sqrt(static_cast<float>(shape.head_dim))) {
    const auto take = [&](int64_t rows, int64_t cols) {
      return Floats2d{std::exchange(memory, memory + rows * cols), rows, cols};
    };
    for (Floats2d* keys : {&k_, &v_, &dk_, &dv_}) *keys = take(plan_.keys, plan_.dim);
    for (Floats2d* queries : {&q_, &y_}) *queries = take(plan_.tile, plan_.dim);
    for (Floats2d* queries : {&in_lanes_, &out_lanes_}) *queries = take(plan_.dim, plan_.tile);
    for (Floats2d* scores : {&p_, &dp_}) *scores = take(plan_.keys, plan_.tile);
  }

  void Run(const Qkv& in, Rows y, const Qkv* gradients) {
    LoadKeys(in.k, k_);
    LoadKeys(in.v, v_);
    if (gradients != nullptr) {
      dk_.Zero();
      dv_.Zero();
    }
    for (int64_t first = 0; first < shape_.length * group_; first += plan_.tile) {
      MoveTo(first);
      TimesKeys(in.q, q_, k_, p_);
      Mask();
      gradients == nullptr ? Forward(y) : Backward(y, gradients->q);
    }
    if (gradients == nullptr) return;
    for (int64_t key = 0; key < shape_.length; ++key) {
      CopyRow(dk_.row(key), Key(gradients->k, key), shape_.head_dim);
      CopyRow(dv_.row(key), Key(gradients->v, key), shape_.head_dim);
    }
  }

 private:
  T* Key(Rows all, int64_t key) const {
    return all.row<T>(first_token_ + key) + key_head_ * shape_.head_dim;
  }

  T* Query(Rows all, int64_t query) const {
    return all.row<T>(first_token_ + positions_[query]) + offsets_[query];
  }

  void LoadKeys(Rows from, const Floats2d& to) const {
    if (to.rows != shape_.length || to.cols != shape_.head_dim) to.Zero();
    for (int64_t key = 0; key < shape_.length; ++key) {
      CopyRow(Key(from, key), to.row(key), shape_.head_dim);
    }
  }

  // Starts the tile at this query. Lanes past the last one get zeros, and its position.
  void MoveTo(int64_t first) {
    queries_ = std::min(plan_.tile, shape_.length * group_ - first);
    int64_t position = first / group_;
    int64_t head = first % group_;
    for (int64_t query = 0; query < plan_.tile; ++query) {
      positions_[query] = static_cast<uint32_t>(position);
      offsets_[query] = (key_head_ * group_ + head) * shape_.head_dim;
      if (query + 1 < queries_ && ++head == group_) {
        head = 0;
        ++position;
      }
    }
    k_.rows = v_.rows = p_.rows = dp_.rows = RoundUp(position + 1, 2);
  }

  // Loads the tile of `from` into `rows`, and writes keys x rows^T to `scores`.
  void TimesKeys(Rows from, const Floats2d& rows, const Floats2d& keys,
                 const Floats2d& scores) const {
    if (rows.rows != queries_ || rows.cols != shape_.head_dim) rows.Zero();
    for (int64_t query = 0; query < queries_; ++query) {
      CopyRow(Query(from, query), rows.row(query), shape_.head_dim);
    }
    Transpose(rows, in_lanes_);
    Multiply</*kTransposed=*/false>(keys, in_lanes_, /*add=*/false, scores.data);
  }

  // Writes scores^T x keys to the tile of `to`.
  void MixKeys(const Floats2d& scores, const Floats2d& keys, Rows to) const {
    Multiply</*kTransposed=*/true>(keys, scores, /*add=*/false, out_lanes_.data);
    Transpose(out_lanes_, y_);
    for (int64_t query = 0; query < queries_; ++query) {
      CopyRow(y_.row(query), Query(to, query), shape_.head_dim);
    }
  }

  void Mask() const {
    for (int64_t key = positions_[0] + 1; key < p_.rows; ++key) {
      for (int64_t lane = 0; lane < plan_.tile; lane += kLanes) {
        const auto later = hn::Lt(hn::LoadU(kU, &positions_[lane]), SplatBits(key));
        Store(hn::IfThenElse(hn::RebindMask(kF, later), Splat(-kInfinity),
                             Load(p_.row(key) + lane, kLanes)),
              p_.row(key) + lane, kLanes);
      }
    }
  }

  // Calls `body(at)` with the offset of each key's scores for the queries from `lane` on.
  template <typename Body>
  HWY_INLINE void ForKeys(int64_t lane, const Body& body) const {
    const int64_t tile = plan_.tile;
    for (int64_t at = lane, end = p_.rows * tile; at < end; at += tile) body(at);
  }

  // Replaces the scores of `kLanes` queries by their exponentials, and returns 1 over their sums.
  HWY_INLINE Floats ExponentiateLanes(int64_t lane) const {
    float* const p = p_.data;
    Floats max = Splat(-kInfinity);
    Floats other = max;  // Taking turns halves the wait for the last maximum.
    ForKeys(lane, [&](int64_t at) SHARD8_LAMBDA {
      max = std::exchange(other, hn::Max(max, Load(p + at, kLanes)));
    });
    max = hn::Max(max, other);
    const Floats scale = Splat(scale_);
    Floats sum = hn::Zero(kF);
    ForKeys(lane, [&](int64_t at) SHARD8_LAMBDA {
      const Floats value = ExpOfNegative(hn::Mul(hn::Sub(Load(p + at, kLanes), max), scale));
      sum = hn::Add(sum, value);
      Store(value, p + at, kLanes);
    });
    return hn::Div(Splat(1), sum);
  }

  static HWY_INLINE void StoreRounded(Floats values, float* to) {
    Store(std::is_same_v<T, Bf16> ? RoundToBf16(values) : values, to, kLanes);
  }

  void Forward(Rows y) const {
    float* const p = p_.data;
    for (int64_t lane = 0; lane < plan_.tile; lane += kLanes) {
      const Floats inverse = ExponentiateLanes(lane);
      ForKeys(lane, [&](int64_t at) SHARD8_LAMBDA {
        StoreRounded(hn::Mul(Load(p + at, kLanes), inverse), p + at);
      });
    }
    MixKeys(p_, v_, y);
  }

  void Backward(Rows dy, Rows dq) const {
    TimesKeys(dy, y_, v_, dp_);
    float* const p = p_.data;
    float* const dp = dp_.data;
    const Floats scale = Splat(scale_);
    for (int64_t lane = 0; lane < plan_.tile; lane += kLanes) {
      const Floats inverse = ExponentiateLanes(lane);
      Floats mean = hn::Zero(kF);
      ForKeys(lane, [&](int64_t at) SHARD8_LAMBDA {
        mean = hn::MulAdd(Load(p + at, kLanes), Load(dp + at, kLanes), mean);
      });
      mean = hn::Mul(mean, inverse);
      ForKeys(lane, [&](int64_t at) SHARD8_LAMBDA {
        const Floats probability = hn::Mul(Load(p + at, kLanes), inverse);
        const Floats excess = hn::Sub(Load(dp + at, kLanes), mean);
        StoreRounded(hn::Mul(hn::Mul(probability, excess), scale), dp + at);
        StoreRounded(probability, p + at);
      });
    }
    Multiply</*kTransposed=*/false>(p_, y_, /*add=*/true, dv_.data);
    Multiply</*kTransposed=*/false>(dp_, q_, /*add=*/true, dk_.data);
    MixKeys(dp_, k_, dq);
  }

  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  const AttentionShape& shape_;
  const CpuAttentionPlan plan_;
  const int64_t group_;
  const int64_t first_token_;
  const int64_t key_head_;
  const float scale_;
  Floats2d k_, v_, dk_, dv_, q_, y_, in_lanes_, out_lanes_, p_, dp_;
  // The current tile's queries: how many, their positions, and where they lie in their rows.
  int64_t queries_ = 0;
  std::array<uint32_t, kMaxTile> positions_ = {};
  std::array<int64_t, kMaxTile> offsets_ = {};
};

absl::Status RunAttention(Stream& stream, const AttentionShape& shape, const Qkv& in, View y,
                          const Qkv* gradients) {
  cpu::Workers& workers = cpu::Workers::Of(stream);
  const CpuAttentionPlan plan(shape, kProductCols);
  ABSL_ASSIGN_OR_RETURN(const View scratch,
                        stream.Scratch(DType::kF32, plan.FloatsFor(workers.size())));
  workers.For(plan.tasks, 1, [&](cpu::Range range) HWY_ATTR {
    float* memory = scratch.as<float>() + plan.floats() * range.part;
    WithActivationType(y.dtype, [&]<typename T>(T) SHARD8_LAMBDA {
      for (int64_t task = range.begin; task < range.end; ++task) {
        HeadAttention<T>(shape, memory, task)
            .Run(in, Rows::Of(y, in.q.count, in.q.width), gradients);
      }
    });
  });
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
