// The casts against NVIDIA's own, which cuda_fp8.h also compiles for the host.

#include <cuda_fp8.h>

#include "catch2/catch_test_macros.hpp"
#include "tests/fp8/probes.h"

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
