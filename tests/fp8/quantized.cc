#include "tests/fp8/quantized.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <utility>

#include "tests/fp8/probes.h"
#include "tests/support/reference.h"
#include "tests/support/scale_places.h"

namespace shard8::testing {
namespace {

using fp8::Role;
using fp8::Scaling;

std::pair<int64_t, int64_t> BlockOf(Scaling scaling, Role role, int64_t rows, int64_t cols) {
  if (scaling == Scaling::kRowwise) return {1, cols};
  if (scaling == Scaling::kBlockwise) return {role == Role::kWeight ? 128 : 1, 128};
  if (scaling == Scaling::kMxfp8) return {1, 32};
  return {rows, cols};
}

float ScaleOf(Scaling scaling, float amax, float max_value) {
  if (scaling == Scaling::kMxfp8) {
    const float wanted = amax * (1 / max_value);
    int exponent = -127;
    while (exponent < 127 && std::ldexp(1.0F, exponent) < wanted) ++exponent;
    return std::isnan(amax) ? NAN : std::ldexp(1.0F, -exponent);
  }
  if (amax == 0 || !std::isfinite(amax)) return 1;
  const float scale = std::min(max_value / amax, FLT_MAX);
  const bool exact = scaling == Scaling::kDelayed || scaling == Scaling::kCurrent;
  return exact ? scale : std::ldexp(1.0F, std::ilogb(scale));
}

Quantized ReadMatrix(const Bench& bench, const fp8::Tensor& tensor, View bytes, View scales,
                     int64_t rows, int64_t cols) {
  Quantized result = {bench.Get(bytes.First(rows * cols))};
  Floats stored = {StateOf(bench, tensor).inverse_scale};
  if (tensor.scale_mode == ScaleMode::kVector32) {
    stored.clear();
    for (const uint8_t code : bench.GetRaw<uint8_t>(scales)) stored.push_back(DecodeE8M0(code));
  } else if (tensor.scale_mode != ScaleMode::kTensor) {
    stored = bench.Get(scales);
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < cols; ++j) {
      const std::array<int64_t, 5> places = {0, i, Vector128Place((rows + 15) / 16 * 16, i, j),
                                             Block128Place(cols, i, j), Vector32Place(cols, i, j)};
      result.inverse_scales.push_back(stored.at(places[static_cast<int>(tensor.scale_mode)]));
    }
  }
  return result;
}

void ExpectSame(const Quantized& actual, const Quantized& expected, Where where) {
  ExpectEqual(actual.inverse_scales, expected.inverse_scales, where);
  ExpectEqual(actual.codes, expected.codes, where);
}

}  // namespace

Floats Quantized::Values() const {
  Floats values = codes;
  for (size_t i = 0; i < values.size(); ++i) values[i] *= inverse_scales[i];
  return values;
}

Quantized Quantize(const Floats& values, int64_t rows, Scaling scaling, Role role) {
  const int64_t cols = std::ssize(values) / rows;
  const auto [height, width] = BlockOf(scaling, role, rows, cols);
  const bool e5m2 =
      role == Role::kGradOutput && (scaling == Scaling::kDelayed || scaling == Scaling::kCurrent);
  const auto block = [&](size_t i) { return i / cols / height * cols + i % cols / width; };
  Floats amaxes(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    float& amax = amaxes[block(i)];
    if (!std::isnan(amax) && !(std::abs(values[i]) <= amax)) amax = std::abs(values[i]);
  }
  Floats scales(values.size());
  Quantized result;
  for (size_t i = 0; i < values.size(); ++i) {
    float& scale = scales[block(i)];
    if (scale == 0) scale = ScaleOf(scaling, amaxes[block(i)], e5m2 ? 57344 : 448);
    result.codes.push_back(Round(e5m2 ? DType::kE5M2 : DType::kE4M3, values[i] * scale));
    result.inverse_scales.push_back(1 / scale);
  }
  return result;
}

Quantized QuantizeTransposed(Floats values, int64_t rows, Scaling scaling, Role role) {
  const int64_t cols = std::ssize(values) / rows;
  const int64_t padded = (rows + 15) / 16 * 16;
  values.resize(padded * cols);
  Quantized result = Quantize(Transposed(values, padded, cols), cols, scaling, role);
  for (size_t i = 0; i < values.size(); ++i) {
    if (static_cast<int64_t>(i) % padded >= rows) result.codes[i] = 0;
  }
  return result;
}

Quantized Read(const Bench& bench, const fp8::Tensor& tensor) {
  return ReadMatrix(bench, tensor, tensor.bytes, tensor.block_scales, tensor.rows, tensor.cols);
}

Quantized ReadTransposed(const Bench& bench, const fp8::Tensor& tensor) {
  return ReadMatrix(bench, tensor, tensor.transposed, tensor.transposed_block_scales, tensor.cols,
                    tensor.padded_rows());
}

void ExpectCast(const Bench& bench, const fp8::Tensor& tensor, const Floats& values,
                Scaling scaling, Role role, Where where) {
  ExpectSame(Read(bench, tensor), Quantize(values, tensor.rows, scaling, role), where);
  if (!tensor.transposed.empty()) ExpectTranspose(bench, tensor, values, scaling, role, where);
}

void ExpectTranspose(const Bench& bench, const fp8::Tensor& tensor, const Floats& values,
                     Scaling scaling, Role role, Where where) {
  ExpectSame(ReadTransposed(bench, tensor), QuantizeTransposed(values, tensor.rows, scaling, role),
             where);
}

Floats Uneven(int64_t rows, int64_t cols, uint32_t seed) {
  Floats values = Random(rows * cols, seed);
  for (int64_t i = 0; i < rows * cols; ++i) {
    values[i] = std::ldexp(values[i], -static_cast<int>(i / cols / 11 % 13 + i % cols / 23 % 13));
  }
  return values;
}

}  // namespace shard8::testing
