#include <cuda_fp8.h>

#include "device/cuda/decode.h"
#include "device/cuda/kernel_support.h"

namespace shard8::cuda {
namespace {

struct DecodeBytes {
  // A pack never spans two rows or blocks.
  template <int N>
  __device__ void At(int64_t i) const {
    const float scale = layout.Read(scales, i / layout.cols, i % layout.cols);
    const Pack<uint8_t, N> bytes = LoadPack<N>(from + i);
    Floats<N> values;
#pragma unroll
    for (int j = 0; j < N; ++j) {
      values[j] = __half2float(__nv_cvt_fp8_to_halfraw(bytes[j], format)) * scale;
    }
    Store(values, to + i);
  }

  const uint8_t* from;
  __nv_fp8_interpretation_t format;
  const void* scales;
  ScaleLayout layout;
  Bf16* to;
};

}  // namespace

absl::Status Decode(Stream& stream, const Matrix& from, Scales scales, View to) {
  return LaunchElementwise<kFp8Multiple>(
      stream, from.rows * from.cols, /*packed=*/true,
      DecodeBytes{from.view.as<uint8_t>(),
                  from.view.dtype == DType::kE4M3 ? __NV_E4M3 : __NV_E5M2,
                  scales.data,
                  {scales.mode, from.rows, from.cols},
                  to.as<Bf16>()});
}

}  // namespace shard8::cuda
