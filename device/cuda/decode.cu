#include <cuda_fp8.h>

#include "device/cuda/decode.h"
#include "device/cuda/kernel_support.h"

namespace shard8::cuda {
namespace {

template <bool kFp4>
struct DecodeBytes {
  // A pack never spans two rows or blocks.
  template <int N>
  __device__ void At(int64_t i) const {
    const float scale = layout.Read(scales, i / layout.cols, i % layout.cols);
    const auto bytes = LoadPack<kFp4 ? (N + 1) / 2 : N>(from + (kFp4 ? i / 2 : i));
    Floats<N> values;
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if constexpr (kFp4) {
        values[j] = FromE2M1(bytes[j / 2] >> (j % 2 * 4)) * scale;
      } else {
        values[j] = __half2float(__nv_cvt_fp8_to_halfraw(bytes[j], format)) * scale;
      }
    }
    Store(values, to + i);
  }

  const uint8_t* from;
  __nv_fp8_interpretation_t format;
  const void* scales;
  ScaleLayout layout;
  Bf16* to;
};

struct WriteNvfp4Factors {
  template <int N>
  __device__ void At(int64_t /*i*/) const {
    factors[0] = Nvfp4Factor(*a_amax, *b_amax);
    factors[1] = adds ? 1 : 0;
  }

  const float* a_amax;
  const float* b_amax;
  bool adds;
  float* factors;
};

template <bool kFp4>
absl::Status LaunchDecode(Stream& stream, const Matrix& from, Scales scales, View to) {
  return LaunchElementwise<kFp8Multiple>(
      stream, from.rows * from.cols, /*packed=*/true,
      DecodeBytes<kFp4>{from.view.as<uint8_t>(),
                        from.view.dtype == DType::kE4M3 ? __NV_E4M3 : __NV_E5M2,
                        scales.data,
                        {scales.mode, from.rows, from.cols},
                        to.as<Bf16>()});
}

}  // namespace

absl::Status Decode(Stream& stream, const Matrix& from, Scales scales, View to) {
  return IsFp4(from.view.dtype) ? LaunchDecode<true>(stream, from, scales, to)
                                : LaunchDecode<false>(stream, from, scales, to);
}

absl::Status WriteFactors(Stream& stream, const MatmulArgs& args, float* factors) {
  const auto amax = [](const Matrix& matrix, Scales scales) {
    return ScaleLayout{scales.mode, matrix.rows, matrix.cols}.AmaxIn(scales.data);
  };
  return LaunchElementwise<1>(
      stream, 1, /*packed=*/false,
      WriteNvfp4Factors{amax(args.a, args.a_scale), amax(args.b, args.b_scale),
                        !args.addend.empty(), factors});
}

}  // namespace shard8::cuda
