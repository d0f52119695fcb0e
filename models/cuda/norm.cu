// A block takes a band of rows. Its warps first sum along each row, and the block then goes through
// the band again, in tiles. That second read finds only a part of a large tensor in the cache.

#include "absl/status/status_macros.h"
#include "models/cuda/gpu_kernels.h"
#include "models/cuda/runs.h"
#include "models/scratch.h"

namespace shard8::models {
namespace {

using namespace gpu;

using Band = fp8::Tile<kBandRows>;

// Calls `body(row, index)` for this warp's rows of the block's band, and then waits for all warps.
template <typename Body>
__device__ void ForRowsOfBand(int64_t rows, const Body& body) {
  const int64_t top = int64_t{blockIdx.x} * kBandRows;
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x / kWarp); i < kBandRows && top + i < rows;
       i += kWarps) {
    body(top + i, i);
  }
  __syncthreads();
}

__device__ inline float SumOfProducts(float sum, const Values& a, const Values& b) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) sum = fmaf(a[i], b[i], sum);
  return sum;
}

// All lanes call this, each with its part of the row's squares.
__device__ inline float InverseRms(float squares, int64_t width, float epsilon) {
  return 1 / sqrtf(WarpReduce(squares, Plus()) / static_cast<float>(width) + epsilon);
}

template <typename T>
struct NormForward {
  __device__ Values Read(const Rows& rows, int64_t row, int64_t col) const {
    return WidenAll(LoadRun<T>(rows, row, col, packed));
  }

  __device__ void Run() const {
    __shared__ float inverses[kBandRows];
    __shared__ typename Sink<T, kBandRows>::Memory memory;
    ForRowsOfBand(x.count, [&](int64_t row, int index) {
      float squares = 0;
#pragma unroll 2
      for (int64_t col = int64_t{Lane()} * kRun; col < x.width; col += kWarp * kRun) {
        const Values values = Read(x, row, col);
        squares = SumOfProducts(squares, values, values);
      }
      const float inverse = InverseRms(squares, x.width, epsilon);
      if (Lane() == 0) inverses[index] = inverse;
    });
    Sink<T, kBandRows> sink(y.wide, y.cast, packed, memory);
    for (Band tile = {int64_t{blockIdx.x} * kBandRows}; tile.left < x.width;
         tile.left += Band::kCols) {
      tile.ForEachRun(x.count, x.width, [&](int64_t row, int64_t col) {
        const float inverse = inverses[row - tile.top];
        sink.Put(row, col,
                 Map([&](float value, float scale) { return value * inverse * scale; },
                     Read(x, row, col), Read(weight, 0, col)));
      });
      sink.Flush(tile);
    }
    sink.Finish();
  }

  Rows x, weight;
  Output y;
  float epsilon;
  bool packed;
};

// With u = x / rms and g = dy * weight:
//   dx = (g - u * mean(g * u)) / rms, and dweight = sum(dy * u).
template <typename T>
struct NormBackward {
  __device__ Values Read(const Rows& rows, int64_t row, int64_t col) const {
    return WidenAll(LoadRun<T>(rows, row, col, packed));
  }

  __device__ static float Times(float a, float b) { return a * b; }

  // Four lanes have the same columns, in different rows.
  __device__ void StoreBandSums(const Values& own, int64_t col) const {
    const auto over_rows = [](float sum) {
      sum += __shfl_xor_sync(kAllLanes, sum, 8);
      return sum + __shfl_xor_sync(kAllLanes, sum, 16);
    };
    const Values sums = Map(over_rows, own);
    if (Lane() < 8 && col < x.width) {
      Store(sums, band_sums + blockIdx.x * RoundUp(x.width, kRun) + col);
    }
  }

  __device__ void Run() const {
    __shared__ float inverses[kBandRows], means[kBandRows];
    __shared__ typename Sink<T, kBandRows>::Memory memory;
    ForRowsOfBand(x.count, [&](int64_t row, int index) {
      float squares = 0;
      float products = 0;
      for (int64_t col = int64_t{Lane()} * kRun; col < x.width; col += kWarp * kRun) {
        const Values values = Read(x, row, col);
        squares = SumOfProducts(squares, values, values);
        products =
            SumOfProducts(products, values, Map(Times, Read(dy, row, col), Read(weight, 0, col)));
      }
      const float inverse = InverseRms(squares, x.width, epsilon);
      const float mean = WarpReduce(products, Plus()) * inverse / static_cast<float>(x.width);
      if (Lane() != 0) return;
      inverses[index] = inverse;
      means[index] = mean;
    });
    Sink<T, kBandRows> sink(dx.wide, dx.cast, packed, memory);
    for (Band tile = {int64_t{blockIdx.x} * kBandRows}; tile.left < x.width;
         tile.left += Band::kCols) {
      Values sums = {};
      tile.ForEachRun(x.count, x.width, [&](int64_t row, int64_t col) {
        const float inverse = inverses[row - tile.top];
        const float mean = means[row - tile.top];
        const auto xs = LoadRun<T>(x, row, col, packed), dys = LoadRun<T>(dy, row, col, packed);
        const auto scales = LoadRun<T>(weight, 0, col, packed);
        Values result = add ? Read(dx.wide, row, col) : Values{};
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const float u = Widen(xs[i]) * inverse;
          sums[i] = fmaf(Widen(dys[i]), u, sums[i]);
          result[i] += fmaf(-u, mean, Widen(dys[i]) * Widen(scales[i])) * inverse;
        }
        sink.Put(row, col, result);
      });
      if (band_sums != nullptr) StoreBandSums(sums, tile.col());
      sink.Flush(tile);
    }
    sink.Finish();
  }

  Rows x, weight, dy;
  Output dx;
  float* band_sums;  // Null for a frozen weight.
  float epsilon;
  bool add, packed;
};

// A block takes 32 columns. Its threads share the bands, and then add up in a fixed order.
struct SumBands {
  static constexpr int kCols = 32;
  static constexpr int kShares = kThreads / (kCols / 4);

  __device__ void Run() const {
    __shared__ Floats<kCols> shares[kShares];
    const int64_t left = int64_t{blockIdx.x} * kCols;
    const int col = static_cast<int>(threadIdx.x % (kCols / 4) * 4);
    const int share = static_cast<int>(threadIdx.x / (kCols / 4));
    Floats<4> own = {};
#pragma unroll 4
    for (int64_t band = share; band < bands && left + col < width; band += kShares) {
      own = Map(Plus(), own, Load<4>(sums + band * RoundUp(width, kRun) + left + col));
    }
    StorePack(own, &shares[share][col]);
    __syncthreads();
    if (threadIdx.x >= kCols || left + threadIdx.x >= width) return;
    float sum = 0;
    for (const Floats<kCols>& other : shares) sum += other[static_cast<int>(threadIdx.x)];
    float& to = total[left + threadIdx.x];
    to = accumulate ? to + sum : sum;
  }

  const float* sums;
  float* total;
  int64_t bands, width;
  bool accumulate;
};

}  // namespace

absl::Status GpuKernels::RmsNorm(Stream& stream, View x, View weight, float epsilon,
                                 const Output& y) const {
  const Rows in = Rows::Of(x, x.count / weight.count, weight.count);
  const Rows scales = Rows::Of(weight, 1, weight.count);
  return WithActivationType(x.dtype, [&]<typename T>(T) {
    return Launch(stream, CeilDiv(in.count, kBandRows),
                  NormForward<T>{in, scales, y, epsilon, ArePacked({in, scales, y.wide})});
  });
}

absl::Status GpuKernels::RmsNormBackward(Stream& stream, const RmsNormGradientArgs& args) const {
  const int64_t width = args.weight.count;
  const int64_t rows = args.x.count / width;
  const int64_t bands = CeilDiv(rows, kBandRows);
  const Rows x = Rows::Of(args.x, rows, width), weight = Rows::Of(args.weight, 1, width);
  const Rows dy = Rows::Of(args.dy, rows, width), dx = Rows::Of(args.dx, rows, width);
  ABSL_ASSIGN_OR_RETURN(const View scratch,
                        stream.Scratch(DType::kF32, GpuNormFloats(rows, width)));
  float* const sums = args.weight_gradient.empty() ? nullptr : scratch.as<float>();
  const auto launch = [&]<typename T>(T) {
    return Launch(stream, bands,
                  NormBackward<T>{x,
                                  weight,
                                  dy,
                                  {dx, args.dx_cast},
                                  sums,
                                  args.epsilon,
                                  args.add_to_dx,
                                  ArePacked({x, weight, dy, dx})});
  };
  ABSL_RETURN_IF_ERROR(WithActivationType(x.dtype, launch));
  return Launch(stream, sums == nullptr ? 0 : CeilDiv(width, SumBands::kCols),
                SumBands{sums, args.weight_gradient.as<float>(), bands, width, args.accumulate});
}

}  // namespace shard8::models
