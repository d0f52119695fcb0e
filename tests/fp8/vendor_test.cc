// The casts against NVIDIA's own, which cuda_fp8.h also compiles for the host.

#include <cuda_fp8.h>

#include "catch2/catch_test_macros.hpp"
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
