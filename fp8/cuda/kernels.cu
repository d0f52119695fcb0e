#include <cuda_fp8.h>

#include "device/cuda/kernel_support.h"
#include "fp8/kernels.h"

namespace shard8::fp8 {
namespace {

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

// One thread's share of a cast.
class Caster {
 public:
  __device__ explicit Caster(const CastArgs& args) : args_(args), scale_(args.scale.Resolve()) {}

  template <typename T>
  __device__ Bytes Cast(const Pack<T, kRun>& run) {
    Floats<kRun> scaled;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      amax_ = Max()(amax_, MagnitudeBits(Widen(run[i])));
      scaled[i] = Widen(run[i]) * scale_;
    }
    const DType format = args_.to.bytes.dtype;
    const Bytes bytes =
        format == DType::kE4M3 ? Encode<__NV_E4M3>(scaled) : Encode<__NV_E5M2>(scaled);
    if (!args_.count) return bytes;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const uint32_t code = (bytes[i / 4] >> (i % 4 * 8)) & 0x7F;
      saturated_ += fabsf(scaled[i]) > SaturationThreshold(MaxValue(format)) ? 1 : 0;
      underflowed_ += code == 0 && MagnitudeBits(Widen(run[i])) != 0 ? 1 : 0;
    }
    return bytes;
  }

  // All threads of the block call this.
  __device__ void Publish() const {
    TensorState& state = *args_.to.state;
    const uint32_t amax = BlockReduce(amax_, Max());
    if (threadIdx.x == 0) atomicMax(&state.amax, amax);
    if (GlobalThread() == 0) {
      state.scale = scale_;
      state.inverse_scale = 1.0F / scale_;
      state.elements = args_.count ? args_.source.count : 0;
    }
    if (!args_.count) return;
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
  const float scale_;
  uint32_t amax_ = 0;
  uint32_t saturated_ = 0;
  uint32_t underflowed_ = 0;
};

template <typename T, bool kPacked>
struct CastFlat {
  __device__ void Run() const {
    Caster caster(args);
    const auto* from = static_cast<const T*>(args.source.data);
    auto* to = static_cast<uint8_t*>(args.to.bytes.data);
    const int64_t count = args.source.count;
    for (int64_t i = GlobalThread() * kRun; i < count; i += GlobalThreads() * kRun) {
      StoreRun<kPacked>(caster.Cast(LoadRun<kPacked>(from + i, count - i)), to + i, count - i);
    }
    caster.Publish();
  }

  CastArgs args;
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

  // Where this thread's run in its row `i` starts, and how many elements are left in that row.
  __device__ int64_t Offset(int i) const {
    return (top_ + quad_ * kRows + i) * tensor_.cols + left_ + run_ * kRun;
  }
  __device__ int64_t Valid(int i) const {
    return top_ + quad_ * kRows + i < tensor_.rows ? tensor_.cols - left_ - run_ * kRun : 0;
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

template <typename T, bool kPacked>
struct CastAndTranspose {
  __device__ void Run() const {
    const Tile tile(args.to);
    Pack<Pack<T, kRun>, Tile::kRows> source;
#pragma unroll
    for (int i = 0; i < Tile::kRows; ++i) {
      source[i] =
          LoadRun<kPacked>(static_cast<const T*>(args.source.data) + tile.Offset(i), tile.Valid(i));
    }
    Caster caster(args);
    Pack<Bytes, Tile::kRows> rows;
#pragma unroll
    for (int i = 0; i < Tile::kRows; ++i) {
      rows[i] = caster.Cast(source[i]);
      StoreRun<kPacked>(rows[i], static_cast<uint8_t*>(args.to.bytes.data) + tile.Offset(i),
                        tile.Valid(i));
    }
    tile.StoreTransposed<kPacked>(rows);
    caster.Publish();
  }

  CastArgs args;
};

template <bool kPacked>
struct TransposeBytes {
  __device__ void Run() const {
    const Tile tile(tensor);
    Pack<Bytes, Tile::kRows> rows = {};
#pragma unroll
    for (int i = 0; i < Tile::kRows; ++i) {
      const uint8_t* from = static_cast<const uint8_t*>(tensor.bytes.data) + tile.Offset(i);
      if constexpr (kPacked) {
        if (tile.Valid(i) > 0) {
          rows[i] = LoadPack<kRun / 4>(reinterpret_cast<const uint32_t*>(from));
        }
      } else {
        const Pack<uint8_t, kRun> run = LoadRun<false>(from, tile.Valid(i));
#pragma unroll
        for (int j = 0; j < kRun; ++j) rows[i][j / 4] |= uint32_t{run[j]} << (j % 4 * 8);
      }
    }
    tile.StoreTransposed<kPacked>(rows);
  }

  Tensor tensor;
};

template <typename T, bool kPacked>
struct FindAmax {
  __device__ void Run() const {
    uint32_t largest = 0;
    for (int64_t i = GlobalThread() * kRun; i < count; i += GlobalThreads() * kRun) {
      const Pack<T, kRun> run = LoadRun<kPacked>(from + i, count - i);
#pragma unroll
      for (int j = 0; j < kRun; ++j) largest = Max()(largest, MagnitudeBits(Widen(run[j])));
    }
    largest = BlockReduce(largest, Max());
    if (threadIdx.x == 0) atomicMax(amax, largest);
  }

  const T* from;
  int64_t count;
  uint32_t* amax;
};

struct RecordStates {
  template <int N>
  __device__ void At(int64_t i) const {
    Merge(states[i], records[i], counts == nullptr ? nullptr : counts + i);
  }

  const TensorState* states;
  SlotRecord* records;
  SlotCounts* counts;
};

// A block for each slot.
struct UpdateScales {
  __device__ void Run() const {
    const auto slot = static_cast<int>(blockIdx.x);
    __shared__ bool appended;
    if (threadIdx.x == 0) appended = args.Append(slot);
    __syncthreads();
    if (!appended) return;
    uint32_t largest = 0;
    for (int64_t i = threadIdx.x; i < args.length; i += kThreads) {
      largest = Max()(largest, args.HistoryOf(slot)[i]);
    }
    largest = BlockReduce(largest, Max());
    if (threadIdx.x == 0) args.SetScale(slot, largest);
  }

  UpdateArgs args;
};

// Calls `body` with the source's type, and whether runs can be packed.
template <typename Body>
absl::Status WithRuns(DType dtype, bool packed, const Body& body) {
  return WithActivationType(dtype, [&](auto type) {
    return packed ? body(type, std::true_type()) : body(type, std::false_type());
  });
}

class GpuKernels final : public Kernels {
 public:
  absl::Status Amax(Stream& stream, View source, uint32_t* amax) const override {
    const bool packed = source.count % kRun == 0 && Aligned({source.data});
    return WithRuns(source.dtype, packed, [&](auto type, auto runs) {
      using T = decltype(type);
      return Launch(stream, BlocksFor(CeilDiv(source.count, kRun)),
                    FindAmax<T, decltype(runs)::value>{source.as<T>(), source.count, amax});
    });
  }

  absl::Status Cast(Stream& stream, const CastArgs& args) const override {
    const Tensor& to = args.to;
    const bool flat = to.transposed.empty() || args.source.empty();
    const bool packed = (flat ? args.source.count : to.cols) % kRun == 0 &&
                        Aligned({args.source.data, to.bytes.data, to.transposed.data});
    return WithRuns(args.source.dtype, packed, [&](auto type, auto runs) {
      using T = decltype(type);
      constexpr bool kPacked = decltype(runs)::value;
      if (!flat) return Launch(stream, Tile::Count(to), CastAndTranspose<T, kPacked>{args});
      // Even an empty tensor gets its scale.
      const int64_t blocks = std::max<int64_t>(1, BlocksFor(CeilDiv(args.source.count, kRun)));
      return Launch(stream, blocks, CastFlat<T, kPacked>{args});
    });
  }

  absl::Status Transpose(Stream& stream, const Tensor& tensor) const override {
    return tensor.cols % kRun == 0 && Aligned({tensor.bytes.data, tensor.transposed.data})
               ? Launch(stream, Tile::Count(tensor), TransposeBytes<true>{tensor})
               : Launch(stream, Tile::Count(tensor), TransposeBytes<false>{tensor});
  }

  absl::Status Record(Stream& stream, const TensorState* states, int count, SlotRecord* records,
                      SlotCounts* counts) const override {
    return LaunchElementwise<1>(stream, count, false, RecordStates{states, records, counts});
  }

  absl::Status Update(Stream& stream, const UpdateArgs& args) const override {
    return Launch(stream, args.count, UpdateScales{args});
  }
};

}  // namespace

const Kernels* CudaKernels() {
  static const GpuKernels kKernels;
  return &kKernels;
}

}  // namespace shard8::fp8
