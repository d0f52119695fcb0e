// An activation function whose kernel writes FP8 itself, so that no cast follows it.

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include "absl/status/status_macros.h"
#include "device/cuda/cuda_device.h"
#include "examples/fused_cast.h"
#include "fp8/cuda/tile_writer.h"

namespace {

namespace fp8 = shard8::fp8;

struct ReluArguments {
  const __nv_bfloat16* x;
  __nv_bfloat16* y;  // Null if there is a target.
  int64_t rows, cols;
  fp8::CastTarget target;
};

__global__ void SquaredRelu(const __grid_constant__ ReluArguments args) {
  __shared__ fp8::TileWriter<>::Memory memory;
  fp8::TileWriter<> writer(args.target, memory);
  const auto tile = fp8::Tile<>::At(blockIdx.x, args.cols);
  tile.ForEachRun(args.rows, args.cols, [&](int64_t row, int64_t col) {
    float run[fp8::kRunLength] = {};
#pragma unroll
    for (int i = 0; i < fp8::kRunLength; ++i) {
      if (col + i >= args.cols) continue;
      const int64_t at = row * args.cols + col + i;
      const float x = fmaxf(__bfloat162float(args.x[at]), 0);
      // Rounding to BF16 first gives the bytes that a separate cast would give.
      const __nv_bfloat16 y = __float2bfloat16(x * x);
      if (args.y != nullptr) args.y[at] = y;
      run[i] = __bfloat162float(y);
    }
    writer.Put(row, col, run);
  });
  writer.Flush(tile);
  writer.Finish();
}

}  // namespace

absl::Status SquaredReluToFp8(shard8::Stream& stream, fp8::Scaler& scaler, fp8::Slot slot,
                              shard8::View x, shard8::View spare, const fp8::Tensor& y) {
  if (y.rows == 0) return absl::OkStatus();  // CUDA refuses an empty grid.
  ReluArguments args = {x.as<__nv_bfloat16>(), nullptr, y.rows, y.cols, {}};
  // The first step, and recipes other than delayed scaling, take the scale from the values.
  const bool fused = scaler.KnowsScale(slot);
  if (fused) {
    ABSL_ASSIGN_OR_RETURN(args.target, scaler.PrepareCast(stream, slot, y));
  } else {
    args.y = spare.as<__nv_bfloat16>();
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(fp8::Tile<>::Count(y.rows, y.cols));
  config.blockDim = dim3(fp8::kTileThreads);
  config.stream = shard8::cuda::NativeStream(stream);
  const cudaError_t result = cudaLaunchKernelEx(&config, SquaredRelu, args);
  if (result != cudaSuccess) return absl::InternalError(cudaGetErrorString(result));
  return fused ? absl::OkStatus() : scaler.Cast(stream, slot, spare, y);
}
