// What the GPU's casts share. Only .cu files include this.

#ifndef SHARD8_FP8_CUDA_CASTER_H_
#define SHARD8_FP8_CUDA_CASTER_H_

#include "device/cuda/kernel_support.h"
#include "fp8/cuda/tile_writer.h"
#include "fp8/kernels.h"

namespace shard8::fp8::gpu {

using namespace cuda;

static_assert(kThreads == kBlockThreads);

// A thread handles runs of 16 elements, which are 16 bytes of FP8.
constexpr int kRun = 16;
using Bytes = Pack<uint32_t, kRun / 4>;

// Spares most of the atomics on an address that many threads raise. A stale read only costs one.
__device__ inline void Raise(uint32_t* largest, uint32_t value) {
  if (value > *largest) atomicMax(largest, value);
}

__device__ inline void NoteScale(TensorState& state, float scale) {
  Raise(&state.scale_max, ToBits(scale));
  Raise(&state.inverted_scale_min, ~ToBits(scale));
}

// With `kPacked`, a run is aligned and either whole or empty. Missing elements read as zero.
template <bool kPacked, typename T>
__device__ Pack<T, kRun> LoadRun(const T* from, int64_t valid) {
  Pack<T, kRun> run = {};
  if (!kPacked || valid > 0) run = LoadSome<kRun>(from, kPacked, valid);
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

template <typename T>
__device__ uint32_t AmaxOf(const Pack<T, kRun>& run) {
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) largest = Larger(largest, MagnitudeBits(Widen(run[i])));
  return largest;
}

// Casts the run that starts at the source's element `first`. `scales(i)` is its element `i`'s.
template <typename T, typename ScaleLoader>
__device__ Bytes Encode(Encoder& encoder, const Pack<T, kRun>& run, int64_t first,
                        const ScaleLoader& scales) {
  Bytes bytes;
#pragma unroll
  for (int at = 0; at < kRun; at += 8) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = Widen(run[at + i]);
    const uint2 codes = encoder.Encode(values, first + at, [&](int i) { return scales(at + i); });
    bytes[at / 4] = codes.x;
    bytes[at / 4 + 1] = codes.y;
  }
  return bytes;
}

template <typename T>
__device__ Bytes Encode(Encoder& encoder, const Pack<T, kRun>& run, int64_t first, float scale) {
  return Encode(encoder, run, first, [scale](int) { return scale; });
}

// A block's square of a matrix. Each thread has a run in four adjacent rows.
class Square {
 public:
  static constexpr int kSide = 128;
  static constexpr int kRows = 4;
  static constexpr int kRuns = kSide / kRun;
  static_assert(kRuns * kSide / kRows == kThreads);

  SHARD8_HOST_DEVICE static int64_t Count(const Tensor& tensor) {
    return Tile<>::Count(tensor.rows, tensor.cols);
  }

  __device__ Square(const Tensor& tensor, uint32_t index)
      : tensor_(tensor), corner_(Tile<>::At(index, tensor.cols)) {}

  __device__ int64_t top() const { return corner_.top; }
  __device__ int64_t left() const { return corner_.left; }
  // This thread's first row and column within the square.
  __device__ static int row() { return static_cast<int>(threadIdx.x / kRuns * kRows); }
  __device__ static int col() { return static_cast<int>(threadIdx.x % kRuns * kRun); }

  // Where this thread's run in its row `i` starts, and how many elements are left in that row.
  __device__ int64_t Offset(int i) const {
    return (top() + row() + i) * tensor_.cols + left() + col();
  }
  __device__ int64_t Valid(int i) const {
    return top() + row() + i < tensor_.rows ? tensor_.cols - left() - col() : 0;
  }

 private:
  const Tensor& tensor_;
  const Tile<> corner_;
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
