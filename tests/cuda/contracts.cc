#include "tests/cuda/contracts.h"

#include <string_view>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "tests/cuda/bare_product.h"
#include "tests/support/bench.h"

namespace shard8::testing {
namespace {

struct Contract {
  std::string_view what;
  bool accepted;
  BareShape shape;
};

}  // namespace

void CheckCublasLtContracts() {
  using enum DType;
  const Bench bench;
  cudaDeviceProp gpu = {};
  REQUIRE(cudaGetDeviceProperties(&gpu, bench.device().ordinal()) == cudaSuccess);
  CAPTURE(gpu.major, gpu.minor);
  const bool hopper = gpu.major == 9;
  const bool any_layout = gpu.major == 10 || gpu.major == 11;
  constexpr int32_t kOuter = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
  constexpr int32_t kVector = CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
  constexpr int32_t kBlock = CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
  const std::vector<Contract> table = {
      {"E4M3 x E4M3 into FP32", true, {}},
      {"E4M3 x E5M2 into BF16", true, {.b = kE5M2, .out = kBF16}},
      {"E5M2 x E4M3 into FP16", true, {.a = kE5M2, .out = kF16}},
      {"FP8 with any n", true, {.n = 23}},
      {"a scale aligned to 16 bytes", true, {.scale_offset = 16}},
      {"BF16 into FP32, untransposed", true, {kBF16, kBF16, kF32, false, true}},
      {"E5M2 x E5M2", false, {.a = kE5M2, .b = kE5M2, .out = kBF16}},
      {"FP8 x BF16", false, {.b = kBF16, .out = kBF16}},
      {"an FP8 C", false, {.out = kE4M3}},
      {"FP8 with A not transposed", any_layout, {.transpose_a = false}},
      {"FP8 with B transposed", any_layout, {.transpose_b = true}},
      {"FP8 with k = 24", false, {.k = 24}},
      {"FP8 with columns of D that are 36 bytes", false, {.out = kBF16, .m = 18}},
      {"FP32 into BF16", false, {kF32, kF32, kBF16}},
      {"outer vectors with any n", hopper, {.n = 23, .a_mode = kOuter, .b_mode = kOuter}},
      {"partial 1 x 128 blocks into FP32", hopper, {.a_mode = kVector, .b_mode = kVector}},
      {"128 x 128 with 1 x 128", hopper, {.out = kBF16, .a_mode = kBlock, .b_mode = kVector}},
      {"an outer vector with a scalar", false, {.a_mode = kOuter}},
      {"128 x 128 with 128 x 128", false, {.a_mode = kBlock, .b_mode = kBlock}},
      {"1 x 128 with n = 23", false, {.n = 23, .a_mode = kVector, .b_mode = kVector}},
  };
  for (const Contract& row : table) {
    CAPTURE(row.what);
    const BareProduct product(bench.stream(), row.shape);
    CHECK(product.Run() == row.accepted);
    CHECK(bench.stream().Synchronize().ok());
  }
}

}  // namespace shard8::testing
