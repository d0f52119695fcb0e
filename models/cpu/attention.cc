// Attention works on one sequence and key head at a time, in tiles of queries. A tile holds a few
// positions of all the query heads that share the key head, and meets only the keys up to its last
// position. Scores have a row for each key and a lane for each query, so the softmax never sums
// across lanes. The products are too small to repay packing their operands.
//
// With BF16 dot products, a word holds two terms of a sum. A matrix is then paired *along* its rows
// if a product sums over its columns, and *across* them if a product sums over its rows.

#include "models/cpu/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "absl/status/status_macros.h"
#include "device/cpu/instruction_set.h"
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

// Without pairs, the two are one matrix of floats.
struct Paired {
  Floats2d along;
  Floats2d across;
};

template <typename T, bool kPairs>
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
    const auto take_paired = [&](int64_t rows) {
      const Floats2d along = take(rows, plan_.dim / kTerms);
      return Paired{along, kPairs ? take(rows / 2, plan_.dim) : along};
    };
    for (Paired* keys : {&k_, &v_}) *keys = take_paired(plan_.keys);
    for (Floats2d* keys : {&dk_, &dv_}) *keys = take(plan_.keys, plan_.dim);
    for (Paired* queries : {&q_, &dy_}) *queries = take_paired(plan_.tile);
    in_lanes_ = take(plan_.dim / kTerms, plan_.tile);
    out_lanes_ = take(plan_.dim, plan_.tile);
    for (Floats2d* scores : {&p_, &dp_}) *scores = take(plan_.keys, plan_.tile);
    mixing_ = kPairs ? take(plan_.keys / 2, plan_.tile) : dp_;
  }

  void Run(const Qkv& in, Rows y, const Qkv* gradients) {
    const bool backward = gradients != nullptr;
    const auto load_keys = [&](Rows from, const Paired& to, bool along, bool across) {
      LoadRows([&](int64_t key) { return Key(from, key); }, shape_.length, to, along, across);
    };
    load_keys(in.k, k_, true, backward);
    load_keys(in.v, v_, backward, !backward);
    if (backward) {
      dk_.Zero();
      dv_.Zero();
    } else {
      mixing_.data = p_.data;  // Nothing needs the scores afterwards.
    }
    for (int64_t first = 0; first < shape_.length * group_; first += plan_.tile) {
      MoveTo(first);
      TimesKeys(in.q, q_, backward, k_, p_);
      Mask();
      backward ? Backward(y, gradients->q) : Forward(y);
    }
    if (!backward) return;
    for (int64_t key = 0; key < shape_.length; ++key) {
      CopyRow(dk_.row(key), Key(gradients->k, key), shape_.head_dim);
      CopyRow(dv_.row(key), Key(gradients->v, key), shape_.head_dim);
    }
  }

 private:
  static constexpr int64_t kTerms = kPairs ? 2 : 1;

  T* Key(Rows all, int64_t key) const {
    return all.row<T>(first_token_ + key) + key_head_ * shape_.head_dim;
  }

  T* Query(Rows all, int64_t query) const {
    return all.row<T>(first_token_ + positions_[query]) + offsets_[query];
  }

  // Copies `count` rows of a head, in the forms that are asked for, and pads them with zeros.
  template <typename RowAt>
  void LoadRows(const RowAt& row_at, int64_t count, const Paired& to, bool along,
                bool across) const {
    const int64_t dim = shape_.head_dim;
    if (to.along.rows != count || plan_.dim != dim) {
      to.along.Zero();
      if (kPairs) to.across.Zero();
    }
    for (int64_t row = 0; row < count; ++row) {
      const T* from = row_at(row);
      if constexpr (kPairs) {
        if (along) std::memcpy(to.along.row(row), from, dim * sizeof(T));
        if (!across || row % 2 == 1) continue;
        PairTwoRows(from, row + 1 < count ? row_at(row + 1) : nullptr, to.across.row(row / 2), dim);
      } else {
        CopyRow(from, to.along.row(row), dim);
      }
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
    p_.rows = dp_.rows = RoundUp(position + 1, 2);
    mixing_.rows = p_.rows / kTerms;
  }

  // Loads the tile of `from` into `rows`, and writes keys x rows^T to `scores`.
  void TimesKeys(Rows from, const Paired& rows, bool also_across, const Paired& keys,
                 const Floats2d& scores) const {
    LoadRows([&](int64_t query) { return Query(from, query); }, queries_, rows, true, also_across);
    Transpose(rows.along, in_lanes_);
    Multiply</*kTransposed=*/false, kPairs>({keys.along.data, scores.rows, keys.along.cols},
                                            in_lanes_, /*add=*/false, scores.data);
  }

  // Writes mixing^T x keys to the tile of `to`. It takes the memory of `dy_`.
  void MixKeys(const Paired& keys, Rows to) const {
    Multiply</*kTransposed=*/true, kPairs>(keys.across, mixing_, /*add=*/false, out_lanes_.data);
    const Floats2d mixed = {dy_.along.data, plan_.tile, plan_.dim};
    Transpose(out_lanes_, mixed);
    for (int64_t query = 0; query < queries_; ++query) {
      CopyRow(mixed.row(query), Query(to, query), shape_.head_dim);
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

  // Stores `scores(at)` in `mixing_`, for the queries from `lane` on.
  template <typename Scores>
  HWY_INLINE void StoreMixing(int64_t lane, const Scores& scores) const {
    const int64_t tile = plan_.tile;
    float* to = mixing_.data + lane;
    for (int64_t at = lane, end = p_.rows * tile; at < end; at += kTerms * tile, to += tile) {
      const Floats first = scores(at);
      Store(kPairs ? RoundToPairs(first, scores(at + tile)) : Rounded(first), to, kLanes);
    }
  }

  static HWY_INLINE Floats Rounded(Floats values) {
    return std::is_same_v<T, Bf16> ? RoundToBf16(values) : values;
  }

  // Replaces the scores at `place`, which is `lane` into a row. Pairs fill the row's first half.
  static HWY_INLINE void StoreAlong(Floats values, float* place, int64_t lane) {
    if constexpr (kPairs) {
      Store(values, reinterpret_cast<Bf16*>(place - lane) + lane, kLanes);
    } else {
      Store(Rounded(values), place, kLanes);
    }
  }

  void Forward(Rows y) const {
    const float* const p = p_.data;
    for (int64_t lane = 0; lane < plan_.tile; lane += kLanes) {
      const Floats inverse = ExponentiateLanes(lane);
      StoreMixing(lane,
                  [&](int64_t at) SHARD8_LAMBDA { return hn::Mul(Load(p + at, kLanes), inverse); });
    }
    MixKeys(v_, y);
  }

  void Backward(Rows dy, Rows dq) const {
    TimesKeys(dy, dy_, true, v_, dp_);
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
      StoreMixing(lane, [&](int64_t at) SHARD8_LAMBDA {
        const Floats probability = hn::Mul(Load(p + at, kLanes), inverse);
        const Floats excess = hn::Sub(Load(dp + at, kLanes), mean);
        const Floats gradient = hn::Mul(hn::Mul(probability, excess), scale);
        StoreAlong(probability, p + at, lane);
        if (kPairs) StoreAlong(gradient, dp + at, lane);  // Otherwise `mixing_` is `dp_`.
        return gradient;
      });
    }
    Multiply</*kTransposed=*/false, kPairs>(p_, dy_.across, /*add=*/true, dv_.data);
    Multiply</*kTransposed=*/false, kPairs>(dp_, q_.across, /*add=*/true, dk_.data);
    MixKeys(k_, dq);
  }

  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  const AttentionShape& shape_;
  const CpuAttentionPlan plan_;
  const int64_t group_;
  const int64_t first_token_;
  const int64_t key_head_;
  const float scale_;
  Paired k_, v_, q_, dy_;
  Floats2d dk_, dv_, in_lanes_, out_lanes_, p_, dp_;
  // What weighs the keys or values, paired across: the scores' gradient, or the probabilities.
  Floats2d mixing_;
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
    const auto run = [&]<typename T, bool kPairs>() SHARD8_LAMBDA {
      for (int64_t task = range.begin; task < range.end; ++task) {
        HeadAttention<T, kPairs>(shape, memory, task)
            .Run(in, Rows::Of(y, in.q.count, in.q.width), gradients);
      }
    };
    if (y.dtype != DType::kBF16) {
      run.template operator()<float, false>();
    } else if (cpu::ChosenBf16Unit().dot_products) {
      run.template operator()<Bf16, true>();
    } else {
      run.template operator()<Bf16, false>();
    }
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
