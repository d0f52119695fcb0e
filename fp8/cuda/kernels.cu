#include "fp8/cuda/blocks.h"
#include "fp8/cuda/caster.h"
#include "fp8/kernels.h"

namespace shard8::fp8 {
namespace {

using namespace gpu;

template <typename T, bool kPacked>
struct CastFlat {
  __device__ void Run() const {
    Caster caster(args);
    const float scale = args.scale.Resolve();
    const auto* from = static_cast<const T*>(args.source.data);
    auto* to = static_cast<uint8_t*>(args.to.bytes.data);
    const int64_t count = args.source.count;
    for (int64_t i = GlobalThread() * kRun; i < count; i += GlobalThreads() * kRun) {
      const Bytes bytes = caster.Cast(LoadRun<kPacked>(from + i, count - i), i, scale);
      StoreRun<kPacked>(bytes, to + i, count - i);
    }
    if (GlobalThread() == 0) SetScale(*args.to.state, scale);
    caster.Publish();
  }

  CastArgs args;
};

template <typename T, bool kPacked>
struct CastAndTranspose {
  __device__ void Run() const {
    const Tile tile(args.to);
    const auto source = tile.Load<T, kPacked>(args.source);
    Caster caster(args);
    const float scale = args.scale.Resolve();
    Pack<Bytes, Tile::kRows> rows;
#pragma unroll
    for (int i = 0; i < Tile::kRows; ++i) {
      rows[i] = caster.Cast(source[i], tile.Offset(i), scale);
      tile.Store<kPacked>(i, rows[i]);
    }
    tile.StoreTransposed<kPacked>(rows);
    if (GlobalThread() == 0) SetScale(*args.to.state, scale);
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
      largest = Larger(largest, AmaxOf(LoadRun<kPacked>(from + i, count - i)));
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
    for (int64_t i = threadIdx.x; i < args.rules[slot].length; i += kThreads) {
      largest = Max()(largest, args.HistoryOf(slot)[i]);
    }
    largest = BlockReduce(largest, Max());
    if (threadIdx.x == 0) args.SetScale(slot, largest);
  }

  UpdateArgs args;
};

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

  absl::Status CastVectors(Stream& stream, const CastArgs& args) const override {
    return gpu::CastVectors(stream, args);
  }

  absl::Status SquareAmaxes(Stream& stream, View source, int64_t first, const ScaleLayout& layout,
                            uint32_t* amaxes) const override {
    return gpu::SquareAmaxes(stream, source, first, layout, amaxes);
  }

  absl::Status CastSquares(Stream& stream, const CastArgs& args, int64_t first) const override {
    return gpu::CastSquares(stream, args, first);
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
