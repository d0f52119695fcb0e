#include <bit>
#include <cmath>
#include <utility>

#include "catch2/catch_test_macros.hpp"
#include "fp8/linear.h"
#include "tests/fp8/probes.h"
#include "tests/support/back_end.h"

namespace shard8::testing {
namespace {

fp8::TensorBuffer CastMatrix(Bench& bench, const Floats& values, int64_t rows, DType format,
                             float scale, DType source = DType::kF32) {
  auto buffer =
      Must(fp8::TensorBuffer::Create(bench.device(), format, rows, std::ssize(values) / rows));
  Must(fp8::Cast(bench.stream(), bench.Put(values, source), bench.Put({scale}).as<float>(),
                 buffer.tensor()));
  return buffer;
}

TEST_CASE("Casts round to nearest even and saturate") {
  Bench bench;
  for (const DType format : {DType::kE4M3, DType::kE5M2}) {
    for (const DType source : {DType::kF32, DType::kBF16}) {
      const Floats values = source == DType::kF32 ? EdgeValues(format) : AllValues(source);
      std::vector<uint8_t> expected;
      for (const float value : values) expected.push_back(Encode(format, value));
      CAPTURE(Name(format), Name(source));
      CHECK((CastBytes(bench, values, source, format) == expected));
    }
  }
}

TEST_CASE("One cast gives the bytes, their padded transpose, the amax and the inverse scale") {
  Bench bench;
  for (const auto& [rows, cols] :
       {std::pair<int64_t, int64_t>(1, 1), {17, 5}, {64, 128}, {333, 208}}) {
    for (const DType source : {DType::kF32, DType::kBF16}) {
      CAPTURE(rows, cols, Name(source));
      Floats values = Round(source, Random(rows * cols, 1));
      values.back() = -100;
      const auto buffer = CastMatrix(bench, values, rows, DType::kE4M3, 3, source);
      const fp8::Tensor& tensor = buffer.tensor();
      Floats expected = Round(DType::kE4M3, Scaled(values, 3));
      ExpectEqual(bench.Get(tensor.bytes), expected);
      expected.resize(tensor.padded_rows() * cols);
      expected = Transposed(expected, tensor.padded_rows(), cols);
      ExpectEqual(bench.Get(tensor.transposed), expected);
      CHECK(std::bit_cast<float>(StateOf(bench, tensor).amax) == 100);
      CHECK(StateOf(bench, tensor).inverse_scale == 1.0F / 3);

      fp8::Tensor again = tensor;
      again.transposed = bench.New(DType::kE4M3, tensor.transposed.count);
      Must(fp8::Transpose(bench.stream(), again));
      ExpectEqual(bench.Get(again.transposed), expected);
    }
  }
}

TEST_CASE("A NaN reaches the amax from every place") {
  Bench bench;
  for (int place = 0; place < 3 * 23; ++place) {
    Floats values(size_t{3} * 23, INFINITY);
    values[place] = NAN;
    const auto buffer = CastMatrix(bench, values, 3, DType::kE5M2, 1);
    CHECK(std::isnan(std::bit_cast<float>(StateOf(bench, buffer.tensor()).amax)));
  }
}

TEST_CASE("The three linear products match scalar ones, for any number of tokens") {
  Bench bench;
  constexpr int64_t kIn = 48, kOut = 32;
  for (const int64_t tokens : {1, 23, 64}) {
    const auto x = CastMatrix(bench, Random(tokens * kIn, 1), tokens, DType::kE4M3, 100);
    const auto w = CastMatrix(bench, Random(kOut * kIn, 2, 0.02F), kOut, DType::kE4M3, 5000);
    const auto dy = CastMatrix(bench, Random(tokens * kOut, 3, 1e-6F), tokens, DType::kE5M2, 1e10F);
    const Floats x_values = Dequantized(bench, x.tensor());
    const Floats w_values = Dequantized(bench, w.tensor());
    const Floats dy_values = Dequantized(bench, dy.tensor());
    const double tolerance = back_end::Fp8SumTolerance(64);

    const View y = bench.New(DType::kF32, tokens * kOut);
    Must(fp8::LinearForward(bench.stream(), x.tensor(), w.tensor(), y));
    ExpectClose(bench.Get(y), Product(x_values, Transposed(w_values, kOut, kIn), kIn), tolerance);

    const View dx = bench.New(DType::kF32, tokens * kIn);
    Must(fp8::LinearInputGradient(bench.stream(), dy.tensor(), w.tensor(), dx));
    ExpectClose(bench.Get(dx), Product(dy_values, w_values, kOut), tolerance);

    const View dw = bench.New(DType::kF32, kOut * kIn);
    Must(fp8::LinearWeightGradient(bench.stream(), dy.tensor(), x.tensor(), dw));
    Must(fp8::LinearWeightGradient(bench.stream(), dy.tensor(), x.tensor(), dw, dw));
    ExpectClose(bench.Get(dw),
                Scaled(Product(Transposed(dy_values, tokens, kOut), x_values, tokens), 2),
                tolerance);
  }
}

TEST_CASE("A cast or product with the wrong views is refused") {
  Bench bench;
  const auto buffer = CastMatrix(bench, Floats(256), 16, DType::kE4M3, 1);
  fp8::Tensor tensor = buffer.tensor();
  const View out = bench.New(DType::kF32, 256);
  ExpectError(fp8::Cast(bench.stream(), out.First(255), out.as<float>(), tensor), {"not 255 fp32"});
  ExpectError(fp8::TensorBuffer::Create(bench.device(), DType::kBF16, 1, 1).status(), {"e4m3"});
  ExpectError(fp8::TensorBuffer::Create(bench.device(), DType::kE4M3, -1, 1).status(),
              {"negative"});
  tensor.transposed = {};
  ExpectError(fp8::LinearInputGradient(bench.stream(), tensor, tensor, out), {"transpose"});
}

}  // namespace
}  // namespace shard8::testing
