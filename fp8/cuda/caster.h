// What the GPU's casts share. Only .cu files include this.

#ifndef SHARD8_FP8_CUDA_CASTER_H_
#define SHARD8_FP8_CUDA_CASTER_H_

#include <cuda_fp8.h>

#include "device/cuda/kernel_support.h"
#include "fp8/kernels.h"

namespace shard8::fp8::gpu {

using namespace cuda;

// A thread handles runs of 16 elements, which are 16 bytes of FP8.
constexpr int kRun = 16;
using Bytes = Pack<uint32_t, kRun / 4>;

// With `kPacked`, a run is aligned and either whole or empty. Missing elements read as zero.
template <bool kPacked, typename T>
__device__ Pack<T, kRun> LoadRun(const T* from, int64_t valid) {
  Pack<T, kRun> run = {};
  if constexpr (kPacked) {
    if (valid > 0) run = LoadPack<kRun>(from);
  } else {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < valid) run[i] = from[i];
    }
  }
  return run;
}

template <bool kPacked>
__device__ void StoreRun(const Bytes& bytes, uint8_t* to, int64_t valid) {
  if constexpr (kPacked) {
    if (valid > 0) StorePack(bytes, reinterpret_cast<uint32_t*>(to));
  } else {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < valid) to[i] = bytes[i / 4] >> (i % 4 * 8);
    }
  }
}

__device__ inline uint32_t MagnitudeBits(float value) {
  return __float_as_uint(value) & 0x7FFFFFFF;
}

template <typename T>
__device__ uint32_t AmaxOf(const Pack<T, kRun>& run) {
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) largest = Larger(largest, MagnitudeBits(Widen(run[i])));
  return largest;
}

// One thread's share of a cast.
class Caster {
 public:
  __device__ explicit Caster(const CastArgs& args) : args_(args) {}

  // Casts the run that starts at the source's element `first`. `scales(i)` is its element `i`'s.
  template <typename T, typename ScaleLoader>
  __device__ Bytes Cast(const Pack<T, kRun>& run, int64_t first, const ScaleLoader& scales) {
    const DType format = args_.to.bytes.dtype;
    amax_ = Larger(amax_, AmaxOf(run));
    Floats<kRun> scaled;
#pragma unroll
    for (int i = 0; i < kRun; ++i) scaled[i] = Widen(run[i]) * scales(i);
    if (args_.count) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        saturated_ += fabsf(scaled[i]) > SaturationThreshold(MaxValue(format)) ? 1 : 0;
      }
    }
    if (args_.dither.on) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) scaled[i] = args_.dither.Round(scaled[i], first + i, format);
    }
    const Bytes bytes =
        format == DType::kE4M3 ? Encode<__NV_E4M3>(scaled) : Encode<__NV_E5M2>(scaled);
    if (!args_.count) return bytes;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const uint32_t code = (bytes[i / 4] >> (i % 4 * 8)) & 0x7F;
      underflowed_ += code == 0 && MagnitudeBits(Widen(run[i])) != 0 ? 1 : 0;
    }
    return bytes;
  }

  template <typename T>
  __device__ Bytes Cast(const Pack<T, kRun>& run, int64_t first, float scale) {
    return Cast(run, first, [scale](int) { return scale; });
  }

  // All threads of the block call this. `casts` is how often each element was cast.
  __device__ void Publish(int casts = 1) const {
    TensorState& state = *args_.to.state;
    const uint32_t amax = BlockReduce(amax_, Max());
    if (threadIdx.x == 0) atomicMax(&state.amax, amax);
    if (!args_.count) return;
    if (GlobalThread() == 0) state.elements = casts * args_.source.count;
    AddUp(saturated_, state.saturated);
    AddUp(underflowed_, state.underflowed);
  }

 private:
  template <__nv_fp8_interpretation_t kFormat>
  __device__ static Bytes Encode(const Floats<kRun>& values) {
    Bytes bytes = {};
#pragma unroll
    for (int i = 0; i < kRun; i += 2) {
      const uint32_t pair =
          __nv_cvt_float2_to_fp8x2(float2{values[i], values[i + 1]}, __NV_SATFINITE, kFormat);
      bytes[i / 4] |= pair << (i % 4 * 8);
    }
    return bytes;
  }

  __device__ static void AddUp(uint32_t count, uint64_t& total) {
    using Counter = unsigned long long;  // NOLINT(google-runtime-int): what atomicAdd takes.
    count = BlockReduce(count, Plus());
    if (threadIdx.x == 0) atomicAdd(reinterpret_cast<Counter*>(&total), Counter{count});
  }

  const CastArgs& args_;
  uint32_t amax_ = 0;
  uint32_t saturated_ = 0;
  uint32_t underflowed_ = 0;
};

// A block's square of a matrix. Each thread has a run in four adjacent rows, so that both the
// matrix and its transpose move in whole 128-byte lines.
class Tile {
 public:
  static constexpr int kSide = 128;
  static constexpr int kRows = 4;
  static constexpr int kRuns = kSide / kRun;
  static_assert(kRuns * kSide / kRows == kThreads);

  static int64_t Count(const Tensor& tensor) {
    return CeilDiv(tensor.rows, kSide) * CeilDiv(tensor.cols, kSide);
  }

  __device__ explicit Tile(const Tensor& tensor)
      : tensor_(tensor), run_(threadIdx.x % kRuns), quad_(threadIdx.x / kRuns) {
    const auto across = static_cast<uint32_t>(CeilDiv(tensor.cols, kSide));
    top_ = int64_t{blockIdx.x / across} * kSide;
    left_ = int64_t{blockIdx.x % across} * kSide;
  }

  __device__ int64_t top() const { return top_; }
  __device__ int64_t left() const { return left_; }
  // This thread's first row and column within the tile.
  __device__ int row() const { return quad_ * kRows; }
  __device__ int col() const { return run_ * kRun; }

  // Where this thread's run in its row `i` starts, and how many elements are left in that row.
  __device__ int64_t Offset(int i) const {
    return (top_ + quad_ * kRows + i) * tensor_.cols + left_ + run_ * kRun;
  }
  __device__ int64_t Valid(int i) const {
    return top_ + quad_ * kRows + i < tensor_.rows ? tensor_.cols - left_ - run_ * kRun : 0;
  }

  template <typename T, bool kPacked>
  __device__ Pack<Pack<T, kRun>, kRows> Load(View source) const {
    Pack<Pack<T, kRun>, kRows> runs;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      runs[i] = LoadRun<kPacked>(static_cast<const T*>(source.data) + Offset(i), Valid(i));
    }
    return runs;
  }

  template <bool kPacked>
  __device__ void Store(int i, const Bytes& bytes) const {
    StoreRun<kPacked>(bytes, static_cast<uint8_t*>(tensor_.bytes.data) + Offset(i), Valid(i));
  }

  // All threads of the block call this.
  template <bool kPacked>
  __device__ void StoreTransposed(const Pack<Bytes, kRows>& rows) const {
    // A word holds four rows of one column. Runs are permuted within a column by the column's own
    // run, so that a warp's stores fall into 32 different banks.
    __shared__ Bytes columns[kSide][kRuns];
#pragma unroll
    for (int col = 0; col < kRun; ++col) {
      const uint32_t pick = 0x40 + 0x11 * (col % 4);
      const uint32_t upper = __byte_perm(rows[0][col / 4], rows[1][col / 4], pick);
      const uint32_t lower = __byte_perm(rows[2][col / 4], rows[3][col / 4], pick);
      columns[run_ * kRun + col][(quad_ / 4) ^ run_][quad_ % 4] = __byte_perm(upper, lower, 0x5410);
    }
    __syncthreads();
    const int64_t stride = RoundUp(tensor_.rows, kFp8Multiple);
    const int64_t row = top_ + run_ * kRun;
    auto* to = static_cast<uint8_t*>(tensor_.transposed.data);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int col = quad_ + i * (kSide / kRows);
      if (left_ + col >= tensor_.cols) break;
      const Bytes bytes = columns[col][run_ ^ (col / kRun)];
      StoreRun<kPacked>(bytes, to + (left_ + col) * stride + row, stride - row);
    }
  }

 private:
  const Tensor& tensor_;
  const int run_;
  const int quad_;
  int64_t top_;
  int64_t left_;
};

// Calls `body` with the source's type, and whether runs can be packed.
template <typename Body>
absl::Status WithRuns(DType dtype, bool packed, const Body& body) {
  return WithActivationType(dtype, [&](auto type) {
    return packed ? body(type, std::true_type()) : body(type, std::false_type());
  });
}

}  // namespace shard8::fp8::gpu

#endif  // SHARD8_FP8_CUDA_CASTER_H_
