// The CPU's product, where its steps, threads and BF16 units could change a result.

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "device/cpu/cpu_device.h"
#include "tests/device/integers.h"
#include "tests/support/bench.h"
#include "tests/support/reference.h"
#include "tests/support/scale_places.h"

namespace shard8::testing {
namespace {

using Modes = std::pair<ScaleMode, ScaleMode>;

// Those of `delayed` and `current`, of `rowwise`, both of `blockwise`, and of `mxfp8`.
constexpr std::array<Modes, 5> kModes = {{{ScaleMode::kTensor, ScaleMode::kTensor},
                                          {ScaleMode::kRow, ScaleMode::kRow},
                                          {ScaleMode::kVector128, ScaleMode::kBlock128},
                                          {ScaleMode::kVector128, ScaleMode::kVector128},
                                          {ScaleMode::kVector32, ScaleMode::kVector32}}};

int64_t PlaceOf(ScaleMode mode, int64_t rows, int64_t k, int64_t i, int64_t j) {
  if (mode == ScaleMode::kVector128) return Vector128Place(RoundUp(rows, 16), i, j);
  if (mode == ScaleMode::kBlock128) return Block128Place(k, i, j);
  if (mode == ScaleMode::kVector32) return Vector32Place(k, i, j);
  return mode == ScaleMode::kRow ? i : 0;
}

struct Fp8Operand {
  Matrix matrix;
  Scales scales;
  Floats values;  // Scaled, but for the factor that all scales share.
};

// Rows of `k` elements. Each scale is 2^exponent times 1, 2 or 4.
Fp8Operand WithScales(Bench& bench, DType format, Floats codes, int64_t k, ScaleMode mode,
                      int exponent) {
  const int64_t rows = std::ssize(codes) / k;
  const View bytes = bench.Put(codes, format);
  const ScaleLayout layout = {mode, rows, k};
  Floats scales(layout.count());
  for (int64_t at = 0; at < rows * k; ++at) {
    const int64_t place = PlaceOf(mode, rows, k, at / k, at % k);
    const auto own = static_cast<int>((place + place / 7) % 3);
    codes[at] = std::ldexp(codes[at], own);
    scales[place] = mode == ScaleMode::kVector32 ? static_cast<float>(127 + exponent + own)
                                                 : std::ldexp(1.0F, exponent + own);
  }
  return {{bytes, rows, k}, {bench.Put(scales, layout.dtype()).data, mode}, codes};
}

MatmulArgs ArgsOf(const Fp8Operand& a, const Fp8Operand& b, View out) {
  return {.a = a.matrix, .b = b.matrix.T(), .out = out, .a_scale = a.scales, .b_scale = b.scales};
}

Floats ProductOf(const Fp8Operand& a, const Fp8Operand& b) {
  return Product(a.values, Transposed(b.values, b.matrix.rows, b.matrix.cols), b.matrix.cols);
}

TEST_CASE("In a product of many steps, every term meets its own scales") {
  Bench bench;
  for (const auto& [m, n, k] :
       {std::array<int64_t, 3>{535, 16, 528}, {3, 272, 1040}, {7, 1040, 48}}) {
    for (const auto& [a_mode, b_mode] : kModes) {
      CAPTURE(m, n, k, a_mode, b_mode);
      const auto a = WithScales(bench, DType::kE5M2, Integers(m * k, 1), k, a_mode, 0);
      const auto b = WithScales(bench, DType::kE4M3, Integers(n * k, 2), k, b_mode, 0);
      const Floats addend = Integers(m * n, 3);
      Floats expected = ProductOf(a, b);
      for (int64_t i = 0; i < m * n; ++i) expected[i] += addend[i];
      for (const DType dtype : {DType::kF32, DType::kBF16}) {
        MatmulArgs args = ArgsOf(a, b, bench.Put(addend, dtype));
        args.addend = args.out;
        Must(bench.stream().Matmul(args));
        ExpectEqual(bench.Get(args.out), Round(dtype, expected));
      }
    }
  }
}

// The scaled terms of one operand are subnormal in FP32, and too small for BF16 to hold.
TEST_CASE("No recipe's smallest codes or scales are flushed to zero") {
  Bench bench;
  constexpr int64_t kM = 7, kN = 16, kK = 160;
  for (const auto& [a_mode, b_mode] : kModes) {
    for (const auto& [a_exponent, b_exponent] :
         {std::pair(-127, 100), {100, -127}, {-127, 125}, {-50, -50}}) {
      CAPTURE(a_mode, b_mode, a_exponent);
      const auto a = WithScales(bench, DType::kE5M2, Scaled(Integers(kM * kK, 1), 0x1p-16F), kK,
                                a_mode, a_exponent);
      const auto b = WithScales(bench, DType::kE4M3, Scaled(Integers(kN * kK, 2), 0x1p-9F), kK,
                                b_mode, b_exponent);
      const View out = bench.New(DType::kF32, kM * kN);
      Must(bench.stream().Matmul(ArgsOf(a, b, out)));
      ExpectEqual(bench.Get(out),
                  Scaled(ProductOf(a, b), std::ldexp(1.0F, a_exponent + b_exponent)));
    }
  }
}

TEST_CASE("What a product left in scratch memory does not reach the next") {
  Bench bench;
  constexpr int64_t kSide = 64;
  for (const int64_t k : {1, 33, 515}) {
    for (int layout = 0; layout < 4; ++layout) {
      CAPTURE(k, layout);
      const auto product = [&](int64_t depth, float value) {
        const View all = bench.Put(Floats(kSide * depth, value), DType::kBF16);
        const Matrix wide = {all, kSide, depth};
        const Matrix tall = {all, depth, kSide};
        const View out = bench.New(DType::kF32, kSide * kSide);
        Must(bench.stream().Matmul({.a = layout % 2 == 0 ? wide : tall.T(),
                                    .b = layout / 2 == 0 ? tall : wide.T(),
                                    .out = out}));
        return bench.Get(out);
      };
      product(RoundUp(k, 32), NAN);
      ExpectEqual(product(k, 1), Floats(kSide * kSide, static_cast<float>(k)));
    }
  }
}

TEST_CASE("A product has the same bits on any number of threads") {
  Bench bench;
  for (const auto& [m, n, k] :
       {std::array<int64_t, 3>{150, 144, 304}, {5, 704, 528}, {300, 16, 528}}) {
    const Floats left = Random(m * k, 1);
    const Floats right = Random(n * k, 2);
    const View out = bench.New(DType::kF32, m * n);
    std::vector<std::pair<MatmulArgs, Floats>> products;
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      products.push_back(
          {{.a = {bench.Put(left, dtype), m, k}, .b = {bench.Put(right, dtype), k, n}, .out = out},
           Product(Round(dtype, left), Round(dtype, right), k)});
    }
    const auto a =
        WithScales(bench, DType::kE5M2, Round(DType::kE5M2, left), k, ScaleMode::kVector128, 0);
    const auto b =
        WithScales(bench, DType::kE4M3, Round(DType::kE4M3, right), k, ScaleMode::kBlock128, 0);
    products.emplace_back(ArgsOf(a, b, out), ProductOf(a, b));
    for (const auto& [args, expected] : products) {
      CAPTURE(m, n, k, Name(args.a.view.dtype));
      const auto product = [&](int threads) {
        std::fill_n(out.as<float>(), out.count, NAN);
        const auto device = Must(cpu::CreateDevice({.threads = threads}));
        Must(Must(device->CreateStream())->Matmul(args));
        return Floats(out.as<float>(), out.as<float>() + out.count);
      };
      const Floats alone = product(1);
      ExpectClose(alone, expected, 2e-6);
      for (const int threads : {2, 5, 12}) ExpectEqual(product(threads), alone);
    }
  }
}

}  // namespace
}  // namespace shard8::testing
