#include "fp8/cuda/blocks.h"
#include "fp8/cuda/caster.h"
#include "fp8/kernels.h"

namespace shard8::fp8 {
namespace {

using namespace gpu;

template <typename T, bool kPacked>
struct CastFlat {
  __device__ void Run() const {
    Encoder encoder(args);
    const float scale = args.scale.Resolve();
    const auto* from = static_cast<const T*>(args.source.data);
    auto* to = static_cast<uint8_t*>(args.to.bytes.data);
    const int64_t count = args.source.count;
    for (int64_t i = GlobalThread() * kRun; i < count; i += GlobalThreads() * kRun) {
      const Bytes bytes = Encode(encoder, LoadRun<kPacked>(from + i, count - i), i, scale);
      StoreRun<kPacked>(bytes, to + i, count - i);
    }
    encoder.Publish(count, scale);
  }

  CastArgs args;
};

template <typename T>
struct CastAndTranspose {
  // Loads that are issued before the first is used. One alone would leave the memory idle.
  static constexpr int kAhead = 2;

  __device__ void Run() const {
    __shared__ TileWriter<>::Memory memory;
    TileWriter<> writer(args, memory);
    const Tensor& to = args.to;
    const auto tile = Tile<>::At(blockIdx.x, to.cols);
    const T* const from = static_cast<const T*>(args.source.data) + tile.col();
#pragma unroll 1
    for (int first = 0; first < Tile<>::kRunsPerThread && tile.col() < to.cols; first += kAhead) {
      Pack<Pack<T, kRunLength>, kAhead> runs = {};
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int64_t row = tile.row(first + i);
        if (row < to.rows) {
          runs[i] = LoadSome<kRunLength>(from + row * to.cols, packed, to.cols - tile.col());
        }
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int64_t row = tile.row(first + i);
        if (row < to.rows) writer.Put(row, tile.col(), WidenAll(runs[i]).items);
      }
    }
    writer.Flush(tile);
    writer.Finish();
  }

  CastArgs args;
  bool packed;
};

// The blocks take the squares of each tensor in turn.
struct TransposeBytes {
  __device__ void Run() const {
    int which = 0;
    while (blockIdx.x >= ends[which]) ++which;
    const Tensor& tensor = tensors[which];
    const Square square(tensor, blockIdx.x - (which == 0 ? 0 : ends[which - 1]));
    const auto* const bytes = static_cast<const uint8_t*>(tensor.bytes.data);
    const bool packed = (reinterpret_cast<uintptr_t>(bytes) | tensor.cols) % kRun == 0;
    __shared__ TileBytes<Square::kSide> codes;
#pragma unroll
    for (int i = 0; i < Square::kRows; ++i) {
      if (square.Valid(i) <= 0) continue;
      codes.Put(Square::row() + i, Square::col(),
                LoadSome<kRun>(bytes + square.Offset(i), packed, square.Valid(i)));
    }
    __syncthreads();
    codes.StoreTransposed(tensor, square.top(), square.left());
  }

  Tensor tensors[kMaxTransposes];
  int64_t ends[kMaxTransposes];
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
    if (!to.transposed.empty() && !args.source.empty()) {
      const bool packed = to.cols % kRunLength == 0 && Aligned({args.source.data});
      return WithActivationType(args.source.dtype, [&]<typename T>(T) {
        return Launch(stream, Square::Count(to), CastAndTranspose<T>{args, packed});
      });
    }
    const bool packed = args.source.count % kRun == 0 && Aligned({args.source.data, to.bytes.data});
    return WithRuns(args.source.dtype, packed, [&](auto type, auto runs) {
      // Even an empty tensor gets its scale.
      const int64_t blocks = std::max<int64_t>(1, BlocksFor(CeilDiv(args.source.count, kRun)));
      return Launch(stream, blocks, CastFlat<decltype(type), decltype(runs)::value>{args});
    });
  }

  absl::Status Transpose(Stream& stream, absl::Span<const Tensor> tensors) const override {
    TransposeBytes kernel = {};
    int64_t blocks = 0;
    for (size_t i = 0; i < tensors.size(); ++i) {
      kernel.tensors[i] = tensors[i];
      kernel.ends[i] = blocks += Square::Count(tensors[i]);
    }
    return Launch(stream, blocks, kernel);
  }

  absl::Status CastVectors(Stream& stream, const CastArgs& args) const override {
    return gpu::CastVectors(stream, args);
  }

  absl::Status CastFp4(Stream& stream, const CastArgs& args) const override {
    return gpu::CastFp4(stream, args);
  }

  absl::Status HadamardAmax(Stream& stream, const CastArgs& args, uint32_t* amax) const override {
    return gpu::HadamardAmax(stream, args, amax);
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
