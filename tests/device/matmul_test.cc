#include "device/matmul.h"

#include <tuple>

#include "catch2/catch_test_macros.hpp"
#include "tests/device/integers.h"
#include "tests/support/back_end.h"
#include "tests/support/bench.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

// Half a step of the output's type, beside FP32 summation.
double ToleranceOf(DType out) {
  if (out == DType::kF32) return 2e-6;
  return out == DType::kBF16 ? 0x1p-8 : 0x1p-11;
}

Floats Sum(Floats a, const Floats& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] += b[i];
  return a;
}

Matrix Stored(Bench& bench, const Floats& values, DType dtype, int64_t rows, bool transposed) {
  const int64_t cols = std::ssize(values) / rows;
  if (!transposed) return {bench.Put(values, dtype), rows, cols};
  return Matrix{bench.Put(Transposed(values, rows, cols), dtype), cols, rows}.T();
}

TEST_CASE("Wide products match a scalar one in every type and layout") {
  Bench bench;
  constexpr int64_t kM = 37, kN = 19, kK = 53;
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
    for (const DType out_type : {DType::kF32, dtype}) {
      for (int layout = 0; layout < 4; ++layout) {
        CAPTURE(Name(dtype), Name(out_type), layout);
        const Floats a = Round(dtype, Random(kM * kK, 1));
        const Floats b = Round(dtype, Random(kK * kN, 2));
        const Floats addend = Round(out_type, Random(kM * kN, 3));
        MatmulArgs args = {.a = Stored(bench, a, dtype, kM, layout % 2 == 1),
                           .b = Stored(bench, b, dtype, kK, layout / 2 == 1),
                           .out = bench.New(out_type, kM * kN)};
        Must(bench.stream().Matmul(args));
        ExpectClose(bench.Get(args.out), Product(a, b, kK), ToleranceOf(out_type));

        args.addend = bench.Put(addend, out_type);
        for (const View out : {args.out, args.addend}) {
          args.out = out;
          Must(bench.stream().Matmul(args));
          ExpectClose(bench.Get(out), Sum(Product(a, b, kK), addend), ToleranceOf(out_type));
        }
      }
    }
  }
}

TEST_CASE("A product with no rows writes nothing, and one with no terms its addend or zeros") {
  Bench bench;
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    const Matrix weight = {bench.Put(Floats(6, 1), dtype), 2, 3};
    for (const View none : {View{}, weight.view.First(0), weight.view}) {
      CAPTURE(Name(dtype), none.count);
      const Matrix x = {none, 0, 3}, dy = {none, 0, 2};
      const View out = bench.Put(Floats(7, 5), dtype);
      for (const View y : {View{}, out}) {
        Must(bench.stream().Matmul({.a = x, .b = weight.T(), .out = y}));
        Must(bench.stream().Matmul({.a = weight, .b = x.T(), .out = y}));
      }
      Must(bench.stream().Matmul({.a = dy.T(), .b = x, .out = out, .addend = out}));
      ExpectEqual(bench.Get(out), Floats(7, 5));
      Must(bench.stream().Matmul({.a = dy.T(), .b = x, .out = out, .addend = weight.view}));
      ExpectEqual(bench.Get(out), {1, 1, 1, 1, 1, 1, 5});
      Must(bench.stream().Matmul({.a = dy.T(), .b = x, .out = out}));
      ExpectEqual(bench.Get(out), {0, 0, 0, 0, 0, 0, 5});
      ExpectError(bench.stream().Matmul({.a = dy.T(), .b = x, .out = out.First(5)}), {"smaller"});
      ExpectError(bench.stream().Matmul({.a = dy.T(), .b = x}), {"a view is empty"});
      ExpectError(bench.stream().Matmul({.a = x, .b = weight}), {"inner dimensions"});
    }
  }
}

TEST_CASE("A product that spans many blocks has every term, and is rounded once") {
  Bench bench;
  for (const auto& [m, n, k] : {std::tuple(541, 3, 261), {4, 531, 530}, {101, 330, 40}}) {
    const Floats a = Integers(int64_t{m} * k, 1);
    const Floats b = Integers(int64_t{k} * n, 2);
    const Floats addend = Integers(int64_t{m} * n, 3);
    const Floats expected = Sum(Product(a, b, k), addend);
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      const Floats rounded = Round(dtype, expected);
      for (int layout = 0; layout < 4; ++layout) {
        CAPTURE(m, n, k, Name(dtype), layout);
        const View out = bench.Put(addend, dtype);
        Must(bench.stream().Matmul({.a = Stored(bench, a, dtype, m, layout % 2 == 1),
                                    .b = Stored(bench, b, dtype, k, layout / 2 == 1),
                                    .out = out,
                                    .addend = out}));
        ExpectEqual(bench.Get(out), rounded);
      }
    }
  }
}

TEST_CASE("A batch multiplies each pair by itself") {
  Bench bench;
  const Floats a = {1, 2, 3, 4};
  const Floats b = {10, 20, 30, 40, 50, 60, 70, 80};
  const View out = bench.New(DType::kF32, 4);
  Must(bench.stream().Matmul(
      {.a = {bench.Put(a), 1, 2}, .b = {bench.Put(b), 2, 2}, .out = out, .batch = 2}));
  CHECK(bench.Get(out) == Floats{70, 100, 430, 500});
}

TEST_CASE("FP8 products use the real bytes and both scales") {
  Bench bench;
  constexpr int64_t kM = 21, kN = 32, kK = 48;
  for (const auto& [a_type, b_type, out_type] :
       {std::tuple(DType::kE4M3, DType::kE4M3, DType::kBF16),
        std::tuple(DType::kE5M2, DType::kE4M3, DType::kF32),
        std::tuple(DType::kE4M3, DType::kE5M2, DType::kF16)}) {
    CAPTURE(Name(a_type), Name(b_type));
    const Floats a = Round(a_type, Random(kM * kK, 1));
    const Floats b = Round(b_type, Random(kK * kN, 2));
    const View out = bench.New(out_type, kM * kN);
    Must(bench.stream().Matmul({.a = Stored(bench, a, a_type, kM, false),
                                .b = Stored(bench, b, b_type, kK, true),
                                .out = out,
                                .a_scale = {bench.Put({0.5F}).as<float>()},
                                .b_scale = {bench.Put({3}).as<float>()}}));
    ExpectClose(bench.Get(out), Scaled(Product(a, b, kK), 1.5F),
                ToleranceOf(out_type) + back_end::Fp8SumTolerance(kK));
  }
}

TEST_CASE("A product reads every FP8 code as its value") {
  Bench bench;
  for (const DType format : {DType::kE4M3, DType::kE5M2}) {
    Floats a(size_t{256} * 16);
    for (size_t code = 0; code < 256; ++code) a[code * 16] = Decode(format, code);
    const Floats ones(256, 1);
    const View out = bench.New(DType::kF32, std::ssize(a));
    const float* one = bench.Put({1}).as<float>();
    Must(bench.stream().Matmul({.a = Stored(bench, a, format, 256, false),
                                .b = Stored(bench, ones, DType::kE4M3, 16, true),
                                .out = out,
                                .a_scale = {one},
                                .b_scale = {one}}));
    ExpectEqual(bench.Get(out), Product(Round(format, a), ones, 16));
  }
}

TEST_CASE("A product that a GPU would refuse is refused everywhere") {
  Bench bench;
  const View bytes = bench.New(DType::kE4M3, 1024);
  const float* scale = bench.Put({1, 1}).as<float>();
  const MatmulArgs good = {.a = {bytes, 16, 16},
                           .b = {bytes, 16, 16, true},
                           .out = bench.New(DType::kF32, 256),
                           .a_scale = {scale},
                           .b_scale = {scale}};
  CHECK(CheckMatmul(good).ok());
  const auto refused = [&](auto change, std::string_view reason) {
    MatmulArgs args = good;
    change(args);
    ExpectError(bench.stream().Matmul(args), {reason});
  };
  refused([](MatmulArgs& args) { args.b.transposed = false; }, "b transposed");
  refused([](MatmulArgs& args) { args.a.cols = args.b.cols = 8; }, "multiples of 16");
  refused([](MatmulArgs& args) { args.a.view.dtype = args.b.view.dtype = DType::kE5M2; }, "e4m3");
  refused([&](MatmulArgs& args) { args.a_scale.data = scale + 1; }, "aligned");
  refused([](MatmulArgs& args) { args.b_scale = {}; }, "both scales");
  refused([](MatmulArgs& args) { args.a_scale.mode = ScaleMode::kRow; }, "do not pair");
  refused([](MatmulArgs& args) { args.a_scale.mode = args.b_scale.mode = ScaleMode::kBlock128; },
          "do not pair");
  refused(
      [](MatmulArgs& args) {
        args.a_scale.mode = args.b_scale.mode = ScaleMode::kVector128;
        args.fast_accumulation = true;
      },
      "no fast accumulation");
  refused(
      [](MatmulArgs& args) {
        args.emulate = true;
        args.out.dtype = DType::kF16;
      },
      "cannot write fp16");
  refused([](MatmulArgs& args) { args.a.cols = 32; }, "inner dimensions");
  refused([](MatmulArgs& args) { args.a.rows = 17; }, "out is smaller than the product");
  refused([](MatmulArgs& args) { args.a.view.count = 255; }, "a is smaller than its matrix");
  refused([](MatmulArgs& args) { args.b.view.count = 255; }, "b is smaller than its matrix");
  refused([](MatmulArgs& args) { args.b.view = {}; }, "after its last gradient");
  refused([](MatmulArgs& args) { args.a.rows = -1; }, "negative");
  refused([](MatmulArgs& args) { args.batch = 0; }, "positive");
}

}  // namespace
}  // namespace shard8::testing
