// What the GPU kernels of every layer are written with. Only .cu files include this.

#ifndef SHARD8_DEVICE_CUDA_KERNEL_SUPPORT_H_
#define SHARD8_DEVICE_CUDA_KERNEL_SUPPORT_H_

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <iterator>
#include <type_traits>

#include "absl/status/status.h"
#include "device/cuda/check.h"
#include "device/device.h"
#include "device/scratch.h"

namespace shard8::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kThreads = 256;  // In a block, unless its kernel says otherwise.
inline constexpr int kWarps = kThreads / kWarp;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

struct Bf16 {
  uint16_t bits;
};

struct F16 {
  uint16_t bits;
};

__device__ inline float Widen(float value) { return value; }
__device__ inline float Widen(Bf16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }
__device__ inline float Widen(F16 value) { return __half2float(__half_raw{value.bits}); }

__device__ inline void Narrow(float value, float& to) { to = value; }
__device__ inline void Narrow(float value, Bf16& to) {
  to.bits = static_cast<__nv_bfloat16_raw>(__float2bfloat16_rn(value)).x;
}
__device__ inline void Narrow(float value, F16& to) {
  to.bits = static_cast<__half_raw>(__float2half_rn(value)).x;
}

// Adjacent elements, aligned so that they move in accesses of up to 16 bytes.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  __device__ T& operator[](int i) { return items[i]; }
  __device__ const T& operator[](int i) const { return items[i]; }

  T items[N];
};

template <int N>
using Floats = Pack<float, N>;

// How many elements make 16 bytes.
template <typename T>
inline constexpr int kPackOf = 16 / sizeof(T);

template <int N, typename T>
__device__ Pack<T, N> LoadPack(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <int N, typename T>
__device__ void StorePack(const Pack<T, N>& values, T* to) {
  *reinterpret_cast<Pack<T, N>*>(to) = values;
}

// If `packed`, a pack is whole and aligned. Otherwise only `room` of its elements are there, and
// the others read as zero.
template <int N, typename T>
__device__ Pack<T, N> LoadSome(const T* from, bool packed, int64_t room) {
  // Both branches give words, or the compiler would keep each narrow element in its own register.
  constexpr int kPerWord = 4 / sizeof(T);
  Pack<uint32_t, N / kPerWord> words = {};
  if (packed) {
    words = LoadPack<N / kPerWord>(reinterpret_cast<const uint32_t*>(from));
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      uint32_t bits = 0;
      if (i < room) {
        const T value = from[i];
        memcpy(&bits, &value, sizeof(T));
      }
      words[i / kPerWord] |= bits << (i % kPerWord * 32 / kPerWord);
    }
  }
  Pack<T, N> values;
  memcpy(&values, &words, sizeof(values));
  return values;
}

template <int N, typename T>
__device__ void StoreSome(const Pack<T, N>& values, T* to, bool packed, int64_t room) {
  static_assert(sizeof(values) % sizeof(uint4) == 0);
  if (packed) {
    // The compiler would merge an ordinary store with the narrow ones below.
    uint4 vectors[sizeof(values) / sizeof(uint4)];
    memcpy(vectors, &values, sizeof(values));
#pragma unroll
    for (size_t i = 0; i < std::size(vectors); ++i) {
      __stwb(reinterpret_cast<uint4*>(to) + i, vectors[i]);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < room) to[i] = values[i];
  }
}

template <int N, typename T>
__device__ Floats<N> WidenAll(const Pack<T, N>& stored) {
  Floats<N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = Widen(stored[i]);
  return values;
}

template <typename T, int N>
__device__ Pack<T, N> NarrowAll(const Floats<N>& values) {
  Pack<T, N> stored;
#pragma unroll
  for (int i = 0; i < N; ++i) Narrow(values[i], stored[i]);
  return stored;
}

template <int N, typename T>
__device__ Floats<N> Load(const T* from) {
  return WidenAll(LoadPack<N>(from));
}

template <int N, typename T>
__device__ void Store(const Floats<N>& values, T* to) {
  StorePack(NarrowAll<T>(values), to);
}

// Applies `function` to each position of the packs.
template <int N, typename Function, typename... Rest>
__device__ Floats<N> Map(Function function, const Floats<N>& first, const Rest&... rest) {
  Floats<N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = function(first[i], rest[i]...);
  return values;
}

struct Plus {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// Combines `total` with each element in turn.
template <int N, typename Op>
__device__ float Fold(float total, const Floats<N>& values, Op op) {
#pragma unroll
  for (int i = 0; i < N; ++i) total = op(total, values[i]);
  return total;
}

// All lanes call this, and all get the result. The order is fixed, so the bits are too.
template <typename T, typename Op>
__device__ T WarpReduce(T value, Op op) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = op(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// The same for all threads of a block.
template <int kBlock = kThreads, typename T, typename Op>
__device__ T BlockReduce(T value, Op op) {
  __shared__ T partial[kBlock / kWarp];
  value = WarpReduce(value, op);
  __syncthreads();  // The previous call's readers are done.
  if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = partial[0];
#pragma unroll
  for (int warp = 1; warp < kBlock / kWarp; ++warp) value = op(value, partial[warp]);
  return value;
}

__device__ inline int64_t GlobalThread() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ inline int64_t GlobalThreads() { return int64_t{gridDim.x} * kThreads; }
__device__ inline int64_t GlobalWarp() { return GlobalThread() / kWarp; }
__device__ inline int Lane() { return static_cast<int>(threadIdx.x % kWarp); }

// A kernel is a struct of arguments with a `Run` method, whose name a profiler shows. It may
// declare its own `kBlock`.
template <typename Kernel>
inline constexpr int kBlockOf = kThreads;
template <typename Kernel>
  requires requires { Kernel::kBlock; }
inline constexpr int kBlockOf<Kernel> = Kernel::kBlock;

// Half of what a multiprocessor of an H100 holds, which leaves a thread 64 registers.
inline constexpr int kResidentThreads = 1024;

template <typename Kernel>
__global__ void __launch_bounds__(kBlockOf<Kernel>, kResidentThreads / kBlockOf<Kernel>)
    Entry(const __grid_constant__ Kernel kernel) {
  kernel.Run();
}

template <typename Kernel>
absl::Status Launch(Stream& stream, int64_t blocks, const Kernel& kernel) {
  if (blocks == 0) return absl::OkStatus();
  if (blocks > INT32_MAX) return absl::InvalidArgumentError("a tensor is too large for one kernel");
  if (absl::Status status = Activate(stream.device().ordinal()); !status.ok()) return status;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(kBlockOf<Kernel>);
  config.stream = static_cast<cudaStream_t>(stream.native_handle());
  return Check(cudaLaunchKernelEx(&config, Entry<Kernel>, kernel), "cannot launch a kernel");
}

// For a kernel that strides over `count` items, enough blocks to fill any GPU several times over.
inline int64_t BlocksFor(int64_t count) {
  return std::min<int64_t>(CeilDiv(count, kThreads), kMaxGridBlocks);
}

inline bool Aligned(std::initializer_list<const void*> pointers) {
  return std::all_of(pointers.begin(), pointers.end(), [](const void* pointer) {
    return reinterpret_cast<uintptr_t>(pointer) % 16 == 0;
  });
}

template <int N, typename Op>
struct Elementwise {
  __device__ void Run() const {
    for (int64_t i = GlobalThread(); i < packs; i += GlobalThreads()) op.template At<N>(i * N);
    for (int64_t i = packs * N + GlobalThread(); i < count; i += GlobalThreads()) {
      op.template At<1>(i);
    }
  }

  Op op;
  int64_t packs;
  int64_t count;
};

// Calls `op.At<N>(index)` for each pack of [0, count), and `op.At<1>(index)` for each element left.
// Unless `packed`, all are left.
template <int N, typename Op>
absl::Status LaunchElementwise(Stream& stream, int64_t count, bool packed, const Op& op) {
  return Launch(stream, BlocksFor(packed ? CeilDiv(count, N) : count),
                Elementwise<N, Op>{op, packed ? count / N : 0, count});
}

// Calls `body` with a value of the C++ type that stands for `dtype`: FP32 or BF16.
template <typename Body>
absl::Status WithActivationType(DType dtype, const Body& body) {
  return dtype == DType::kBF16 ? body(Bf16{}) : body(float{});
}

// The same, also for FP16.
template <typename Body>
absl::Status WithWideType(DType dtype, const Body& body) {
  return dtype == DType::kF16 ? body(F16{}) : WithActivationType(dtype, body);
}

template <int N>
using PackSize = std::integral_constant<int, N>;

// `WithActivationType` that also passes the `PackSize` in which rows of `width` elements can move.
template <typename Body>
absl::Status WithRowPacks(DType dtype, int64_t width, bool aligned, const Body& body) {
  return WithActivationType(dtype, [&](auto type) {
    constexpr int kSize = kPackOf<decltype(type)>;
    return aligned && width % kSize == 0 ? body(type, PackSize<kSize>{})
                                         : body(type, PackSize<1>{});
  });
}

}  // namespace shard8::cuda

#endif  // SHARD8_DEVICE_CUDA_KERNEL_SUPPORT_H_
