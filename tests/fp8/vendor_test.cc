// The casts against NVIDIA's own, which cuda_fp8.h and cuda_fp4.h also compile for the host.

#include <cuda_fp4.h>
#include <cuda_fp8.h>

#include "catch2/catch_test_macros.hpp"
#include "fp8/kernels.h"
#include "tests/fp8/lab.h"
#include "tests/fp8/probes.h"
#include "tests/support/scale_places.h"

namespace shard8::testing {
namespace {

__nv_fp8_interpretation_t VendorFormat(DType format) {
  return format == DType::kE4M3 ? __NV_E4M3 : __NV_E5M2;
}

TEST_CASE("Casts equal cuda_fp8.h on all codes, all BF16 values and all midpoints") {
  Bench bench;
  for (const DType format : {DType::kE4M3, DType::kE5M2}) {
    for (const DType source : {DType::kF32, DType::kBF16}) {
      const Floats values = source == DType::kF32 ? EdgeValues(format) : AllValues(source);
      std::vector<uint8_t> expected;
      for (const float value : values) {
        expected.push_back(__nv_cvt_float_to_fp8(value, __NV_SATFINITE, VendorFormat(format)));
      }
      CAPTURE(Name(format), Name(source));
      CHECK((CastBytes(bench, values, source, format) == expected));
    }
  }
}

TEST_CASE("The scales of mxfp8 equal cuda_fp8.h's E8M0, rounded up, for every BF16 amax") {
  Bench bench;
  Floats amaxes = AllValues(DType::kBF16);
  amaxes.resize(amaxes.size() / 2);
  Lab lab(bench, RecipeOn(bench.device(), fp8::Scaling::kMxfp8));
  // In the transpose of a row, each element has a block of its own.
  const fp8::Tensor tensor = lab.Cast(amaxes);
  const auto codes = bench.GetRaw<uint8_t>(tensor.transposed_block_scales);
  std::vector<uint8_t> actual, expected;
  for (int64_t i = 0; i < std::ssize(amaxes); ++i) {
    actual.push_back(codes[Vector32Place(16, i, 0)]);
    expected.push_back(
        __nv_cvt_float_to_e8m0(amaxes[i] * (1 / 448.0F), __NV_SATFINITE, cudaRoundPosInf));
  }
  CHECK((actual == expected));
}

// No recipe lets a value far above 6 meet a scale of 1, so this gives NVFP4's kernel its amax.
TEST_CASE("Casts to E2M1 equal cuda_fp4.h on all BF16 values and all midpoints") {
  Bench bench;
  Floats values = AllValues(DType::kBF16);
  for (const float midpoint : {0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5.0F, 7.0F}) {
    for (const float value :
         {std::nextafter(midpoint, 0.0F), midpoint, std::nextafter(midpoint, 8.0F)}) {
      values.insert(values.end(), {value, -value});
    }
  }
  // An infinity makes a block's scale 448, which a tensor scale of 448 cancels.
  Floats blocks;
  std::vector<uint8_t> expected;
  for (const float value : values) {
    blocks.insert(blocks.end(), {value, INFINITY});
    const uint8_t code = __nv_cvt_float_to_fp4(value, __NV_E2M1, cudaRoundNearest);
    expected.push_back(code | 7 << 4);
    // A NaN has a block of its own, since it spoils the scale.
    if (!std::isnan(value)) continue;
    blocks.resize(blocks.size() - 2);
    blocks.resize(RoundUp(std::ssize(blocks), 16), INFINITY);
    blocks.insert(blocks.end(), 16, value);
    expected.pop_back();
    expected.resize(blocks.size() / 2 - 8, 7 | 7 << 4);
    expected.insert(expected.end(), 8, code | code << 4);
  }
  blocks.resize(RoundUp(std::ssize(blocks), 1024), INFINITY);
  expected.resize(blocks.size() / 2, 7 | 7 << 4);
  const auto buffer = Must(fp8::TensorBuffer::Create(
      bench.device(), DType::kE2M1x2, std::ssize(blocks) / 1024, 1024, ScaleMode::kVector16));
  fp8::Tensor tensor = buffer.tensor();
  tensor.transposed = {};
  bench.Set(tensor.block_scales.Slice(tensor.layout().amax_offset(), 4).Reinterpret(DType::kF32),
            {6});
  Must(fp8::ClearState(bench.stream(), tensor));
  Must(Must(fp8::KernelsFor(bench.device()))
           ->CastFp4(bench.stream(), {{tensor}, bench.Put(blocks)}));
  CHECK((bench.GetRaw<uint8_t>(tensor.bytes) == expected));
}

TEST_CASE("The tests' decoder equals cuda_fp8.h on all codes") {
  for (const DType format : {DType::kE4M3, DType::kE5M2}) {
    Floats expected;
    for (int code = 0; code < 256; ++code) {
      expected.push_back(__half2float(__nv_cvt_fp8_to_halfraw(code, VendorFormat(format))));
    }
    ExpectEqual(AllValues(format), expected);
  }
}

}  // namespace
}  // namespace shard8::testing
