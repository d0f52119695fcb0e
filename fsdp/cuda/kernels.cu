#include "absl/status/status_macros.h"
#include "device/cuda/kernel_support.h"
#include "fsdp/kernels.h"

namespace shard8::fsdp {
namespace {

using namespace cuda;

template <typename T>
struct DivideAndCastOp {
  template <int N>
  __device__ void At(int64_t i) const {
    Store(Map([&](float value) { return value / divisor; }, Load<N>(from + i)), to + i);
  }

  const float* from;
  float divisor;
  T* to;
};

template <typename From, typename To>
struct AccumulateOp {
  template <int N>
  __device__ void At(int64_t i) const {
    const Floats<N> values = Load<N>(from + i);
    Store(add ? Map(Plus(), Load<N>(to + i), values) : values, to + i);
  }

  const From* from;
  bool add;
  To* to;
};

struct SqrtOp {
  template <int N>
  __device__ void At(int64_t i) const {
    Store(Map([](float value) { return sqrtf(value); }, Load<N>(values + i)), values + i);
  }

  float* values;
};

struct AddInOrderOp {
  template <int N>
  __device__ void At(int64_t i) const {
    Floats<N> total = add ? Load<N>(to + i) : Floats<N>{};
    for (int64_t at = i; at < all; at += piece) {
      total = Map([&](float sum, float value) { return sum + value / divisor; }, total,
                  Load<N>(pieces + at));
    }
    Store(total, to + i);
  }

  const float* pieces;
  float* to;
  int64_t all, piece;
  float divisor;
  bool add;
};

struct BinSquaresByBlock {
  using Bin = unsigned long long;  // NOLINT(google-runtime-int): what atomicAdd takes.
  static_assert(kSquareBins == kThreads);

  __device__ void Run() const {
    __shared__ Bin own[kSquareBins];
    own[threadIdx.x] = 0;
    __syncthreads();
    for (int64_t i = GlobalThread(); i < count; i += GlobalThreads()) {
      const uint32_t bits = __float_as_uint(values[i] * values[i]);
      atomicAdd(&own[BinOf(bits)], Bin{SignificandOf(bits)});
    }
    __syncthreads();
    if (own[threadIdx.x] != 0) {
      atomicAdd(reinterpret_cast<Bin*>(bins) + threadIdx.x, own[threadIdx.x]);
    }
  }

  const float* values;
  int64_t count;
  uint64_t* bins;
};

struct SumSquaresByBlock {
  template <int N>
  __device__ float SquaresAt(int64_t i) const {
    Floats<N> run = Load<N>(values + i);
    if (divisor != 1) Store(run = Map([&](float x) { return x / divisor; }, run), values + i);
    return Fold(0, run, [](float total, float x) { return fmaf(x, x, total); });
  }

  __device__ void Run() const {
    double sum = 0;
    for (int64_t i = GlobalThread(); i < count / 4; i += GlobalThreads()) {
      sum += SquaresAt<4>(4 * i);
    }
    if (const int64_t i = count / 4 * 4 + GlobalThread(); i < count) sum += SquaresAt<1>(i);
    sum = BlockReduce(sum, Plus());
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
  }

  float* values;
  int64_t count;
  float divisor;
  double* sums;
};

struct SumBlocks {
  __device__ void Run() const {
    double sum = 0;
    for (int64_t i = threadIdx.x; i < blocks; i += kThreads) sum += sums[i];
    sum = BlockReduce(sum, Plus());
    if (threadIdx.x == 0) *total = static_cast<float>(sum);
  }

  const double* sums;
  int64_t blocks;
  float* total;
};

class GpuKernels final : public Kernels {
 public:
  absl::Status DivideAndCast(Stream& stream, View from, float divisor, View to) const override {
    return WithWideType(to.dtype, [&](auto type) {
      using T = decltype(type);
      return LaunchElementwise<kPackOf<T>>(
          stream, from.count, Aligned({from.data, to.data}),
          DivideAndCastOp<T>{from.as<float>(), divisor, to.as<T>()});
    });
  }

  absl::Status Accumulate(Stream& stream, View from, bool add, View to) const override {
    return WithWideType(from.dtype, [&]<typename From>(From) {
      return WithWideType(to.dtype, [&]<typename To>(To) {
        return LaunchElementwise<8>(stream, from.count, Aligned({from.data, to.data}),
                                    AccumulateOp<From, To>{from.as<From>(), add, to.as<To>()});
      });
    });
  }

  absl::Status Sqrt(Stream& stream, View values) const override {
    return LaunchElementwise<4>(stream, values.count, Aligned({values.data}),
                                SqrtOp{values.as<float>()});
  }

  absl::Status AddInOrder(Stream& stream, View pieces, float divisor, bool add,
                          View to) const override {
    return LaunchElementwise<4>(
        stream, to.count, to.count % 4 == 0 && Aligned({pieces.data, to.data}),
        AddInOrderOp{pieces.as<float>(), to.as<float>(), pieces.count, to.count, divisor, add});
  }

  absl::Status BinSquares(Stream& stream, View values, uint64_t* bins) const override {
    return Launch(stream, BlocksFor(CeilDiv(values.count, 16)),
                  BinSquaresByBlock{values.as<float>(), values.count, bins});
  }

  absl::Status SumSquares(Stream& stream, View values, float divisor, float* sum) const override {
    const int64_t blocks = BlocksFor(CeilDiv(values.count, 16));
    ABSL_ASSIGN_OR_RETURN(const View sums, stream.Scratch(DType::kU64, blocks));
    ABSL_RETURN_IF_ERROR(
        Launch(stream, blocks,
               SumSquaresByBlock{values.as<float>(), values.count, divisor, sums.as<double>()}));
    return Launch(stream, 1, SumBlocks{sums.as<double>(), blocks, sum});
  }
};

}  // namespace

const Kernels* CudaKernels() {
  static const GpuKernels kKernels;
  return &kKernels;
}

}  // namespace shard8::fsdp
