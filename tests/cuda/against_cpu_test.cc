// The CUDA back end against the CPU back end, on the same inputs.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <tuple>
#include <utility>

#include "absl/strings/str_format.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "device/cpu/cpu_device.h"
#include "tests/fp8/lab.h"
#include "tests/fp8/probes.h"
#include "tests/fp8/quantized.h"
#include "tests/support/back_end.h"

namespace shard8::testing {
namespace {

TEST_CASE("Casts give the same bytes, transposes and scales on both back ends") {
  Bench gpu;
  const auto cpu_device = Must(cpu::CreateDevice());
  Bench cpu(*cpu_device);
  const uint32_t seed = GENERATE(range(0, 8));
  const int64_t rows = 1 + seed * 41;
  const int64_t cols = seed % 2 == 0 ? 144 : 131;
  const DType format = seed % 4 < 2 ? DType::kE4M3 : DType::kE5M2;
  const auto cast = [&](Bench& bench) {
    const auto buffer = Must(fp8::TensorBuffer::Create(bench.device(), format, rows, cols));
    const fp8::Tensor& tensor = buffer.tensor();
    Must(fp8::Cast(bench.stream(),
                   bench.Put(Random(rows * cols, seed), seed < 4 ? DType::kF32 : DType::kBF16),
                   bench.Put({fp8::MaxValue(format) / 2.3F}).as<float>(), tensor));
    return std::tuple(bench.GetRaw<uint8_t>(tensor.bytes), bench.GetRaw<uint8_t>(tensor.transposed),
                      StateOf(bench, tensor).amax, StateOf(bench, tensor).inverse_scale);
  };
  CHECK((cast(gpu) == cast(cpu)));
}

TEST_CASE("Stochastic rounding and statistics are the same on both back ends, in every recipe") {
  Bench gpu;
  const auto cpu_device = Must(cpu::CreateDevice({.threads = 3}));
  Bench cpu(*cpu_device);
  fp8::Recipe recipe = RecipeOn(gpu.device(), GENERATE(from_range(kScalings)));
  recipe.stochastic_rounding = true;
  recipe.grad_output.margin = recipe.weight.margin = -1;
  for (const auto& [role, cols] : {std::pair(fp8::Role::kGradOutput, 304),
                                   {fp8::Role::kGradOutput, 131},
                                   {fp8::Role::kWeight, 304}}) {
    const auto cast = [&](Bench& bench) {
      Lab lab(bench, recipe, {.statistics = true, .seed = 5});
      const fp8::Tensor tensor = lab.CastMatrix(bench.Put(Uneven(270, cols, 1)), 270, role, 1, 2);
      const fp8::TensorState state = StateOf(bench, tensor);
      CHECK(state.saturated > 0);
      return std::tuple(bench.GetRaw<uint8_t>(tensor.bytes),
                        bench.GetRaw<uint8_t>(tensor.transposed), state.amax, state.scale_max,
                        state.inverted_scale_min, state.elements, state.saturated,
                        state.underflowed);
    };
    CAPTURE(Name(recipe.scaling), Name(role), cols);
    CHECK((cast(gpu) == cast(cpu)));
  }
}

// The error of a 16 x k x 16 product, as a share of its largest result. Odd seeds have values of
// very different sizes, as gradients do.
double Fp8ProductError(Device& device, int64_t k, uint32_t seed) {
  Bench bench(device);
  const auto values = [&](uint32_t own_seed) {
    Floats raw = seed % 2 == 0 ? Random(16 * k, own_seed) : Uneven(16, k, own_seed);
    const auto [low, high] = std::ranges::minmax(raw);
    return Round(DType::kE4M3, Scaled(raw, 448 / std::max(-low, high)));
  };
  const Floats a = values(2 * seed), b = values(2 * seed + 1);
  const View out = bench.New(DType::kF32, 256);
  const float* one = bench.Put({1}).as<float>();
  Must(bench.stream().Matmul({.a = {bench.Put(a, DType::kE4M3), 16, k},
                              .b = Matrix{bench.Put(b, DType::kE4M3), 16, k}.T(),
                              .out = out,
                              .a_scale = {one},
                              .b_scale = {one},
                              .fast_accumulation = true}));
  const Floats actual = bench.Get(out), exact = Product(a, Transposed(b, 16, k), k);
  double error = 0, largest = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    Expect(std::isfinite(actual[i]));
    error = std::max<double>(error, std::abs(actual[i] - exact[i]));
    largest = std::max<double>(largest, std::abs(exact[i]));
  }
  return error / largest;
}

TEST_CASE("FP8 products of any length are within their tolerance") {
  const Bench gpu;
  const int64_t k = GENERATE(16, 128, 4096);
  for (uint32_t seed = 0; seed < 4; ++seed) {
    CHECK(Fp8ProductError(gpu.device(), k, seed) <= back_end::Fp8SumTolerance(k));
  }
}

// It runs only when it is named. docs/gpu.md has its figures.
TEST_CASE("Measure the error of FP8 products", "[.][measure]") {
  const Bench gpu;
  for (const int64_t k : {16, 32, 48, 64, 128, 400, 4096}) {
    double worst = 0;
    for (uint32_t seed = 0; seed < 1000; ++seed) {
      worst = std::max(worst, Fp8ProductError(gpu.device(), k, seed));
    }
    std::cout << absl::StrFormat("k = %d, worst of 1000 seeds: %.1e, or %.2f of the tolerance\n", k,
                                 worst, worst / back_end::Fp8SumTolerance(k));
  }
}

}  // namespace
}  // namespace shard8::testing
