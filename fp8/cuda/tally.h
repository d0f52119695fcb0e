// Not public. How every GPU kernel reports what its cast saw.

#ifndef SHARD8_FP8_CUDA_TALLY_H_
#define SHARD8_FP8_CUDA_TALLY_H_

#include <cuda_runtime.h>

#include <cstdint>

#include "fp8/cast_target.h"

namespace shard8::fp8::gpu {

inline constexpr int kBlockThreads = 256;

// What one thread's share of a cast has seen.
class Tally {
 public:
  __device__ explicit Tally(const CastTarget& target) : target_(target) {}

  __device__ const CastTarget& target() const { return target_; }

  __device__ void NoteMagnitude(uint32_t bits) { amax_ = Larger(amax_, bits); }

  // `value` times `scale` has become the magnitude `rounded`.
  __device__ void Count(float value, float scale, float rounded, DType format) {
    const float scaled = fabsf(value * scale);
    const float error = rounded == 0 ? value : __fdividef(scaled - rounded, scale);
    saturated_ += rounded != 0 && scaled > SaturationThreshold(MaxValue(format)) ? 1 : 0;
    underflowed_ += rounded == 0 && value != 0 ? 1 : 0;
    energy_ += value * value;
    error_ += error * error;
  }

  // All threads of a block call this once. `elements` is how many the whole grid has cast.
  // `scale` is the tensor's, or zero if its blocks have their own.
  __device__ void Publish(uint64_t elements, float scale) const {
    const uint32_t amax = OverBlock(amax_, [](uint32_t a, uint32_t b) { return Larger(a, b); });
    uint32_t saturated = 0;
    uint32_t underflowed = 0;
    float energy = 0;
    float error = 0;
    if (target_.count) {
      const auto plus = [](auto a, auto b) { return a + b; };
      saturated = OverBlock(saturated_, plus);
      underflowed = OverBlock(underflowed_, plus);
      energy = OverBlock(energy_, plus);
      error = OverBlock(error_, plus);
    }
    if (threadIdx.x != 0) return;
    const auto add_counts = [&](auto& totals) {
      if (blockIdx.x == 0) Add(totals.elements, elements);
      Add(totals.saturated, saturated);
      Add(totals.underflowed, underflowed);
      Add(totals.energy, energy);
      Add(totals.error, error);
    };
    TensorState& state = *target_.to.state;
    if (blockIdx.x == 0 && scale != 0) SetScale(state, scale);
    if (target_.slots == 0) {
      atomicMax(&state.amax, amax);
      if (target_.count) add_counts(state);
    }
    for (int i = 0; i < target_.slots; ++i) {
      SlotRecord& record = *target_.records[i];
      atomicMax(&record.amax, amax);
      if (target_.count) add_counts(*target_.counts[i]);
      if (blockIdx.x != 0) continue;
      record.ran = 1;
      atomicMax(&record.scale_max, ToBits(scale));
      atomicMax(&record.inverted_scale_min, ~ToBits(scale));
    }
  }

 private:
  // Only thread 0 gets the result.
  template <typename T, typename Op>
  __device__ static T OverBlock(T value, Op op) {
    __shared__ T of_warps[kBlockThreads / 32];
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
      value = op(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
    }
    __syncthreads();  // Thread 0 has read those of the previous call.
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    for (int warp = 1; warp < kBlockThreads / 32 && threadIdx.x == 0; ++warp) {
      value = op(value, of_warps[warp]);
    }
    return value;
  }

  __device__ static void Add(uint64_t& total, uint64_t count) {
    using Counter = unsigned long long;  // NOLINT(google-runtime-int): what atomicAdd takes.
    atomicAdd(reinterpret_cast<Counter*>(&total), Counter{count});
  }

  __device__ static void Add(ExactSum& total, float value) {
    const ExactSum::Term term = ExactSum::TermOf(value);
    Add(total.bins[term.bin], term.amount);
  }

  const CastTarget& target_;
  uint32_t amax_ = 0;
  uint32_t saturated_ = 0;
  uint32_t underflowed_ = 0;
  float energy_ = 0;
  float error_ = 0;
};

}  // namespace shard8::fp8::gpu

#endif  // SHARD8_FP8_CUDA_TALLY_H_
