#include "tests/fp8/fp4_reference.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <utility>

#include "tests/support/reference.h"
#include "tests/support/scale_places.h"

namespace shard8::testing {
namespace {

constexpr std::array<float, 8> kE2M1Values = {0, 0.5, 1, 1.5, 2, 3, 4, 6};

int NearestE2M1(float value) {
  if (std::isnan(value)) return 7;
  int code = 0;
  for (; code < 7; ++code) {
    const float midpoint = (kE2M1Values[code] + kE2M1Values[code + 1]) / 2;
    if (std::abs(value) < midpoint || (std::abs(value) == midpoint && code % 2 == 0)) break;
  }
  return std::signbit(value) ? code + 8 : code;
}

// A NaN wins.
float LargerMagnitude(float amax, float value) {
  return std::isnan(amax) || std::abs(value) <= amax ? amax : std::abs(value);
}

int64_t PlaceOfBlock(const Fp4Matrix& matrix, int64_t r, int64_t c) {
  const int64_t per_row = ((matrix.cols + matrix.block - 1) / matrix.block + 3) / 4 * 4;
  return 512 * (r / 128 * (per_row / 4) + c / 4) + 16 * (r % 32) + 4 * (r % 128 / 32) + c % 4;
}

int MxExponent(double amax, fp8::ScaleRounding rounding) {
  if (amax == 0) return -127;
  if (std::isinf(amax)) amax = 0x1p128;
  int exponent = std::ilogb(amax) - 2;
  if (rounding == fp8::ScaleRounding::kRceil && amax > std::ldexp(6.0, exponent)) ++exponent;
  if (rounding == fp8::ScaleRounding::kEven && amax >= std::ldexp(7.0, exponent)) ++exponent;
  return std::max(exponent, -127);
}

// A block's byte, and what its elements are multiplied by.
std::pair<int, float> ScaleOfFp4Block(const fp8::Recipe& recipe, float amax, float tensor_amax) {
  if (recipe.scaling == fp8::Scaling::kMxfp4) {
    if (std::isnan(amax)) return {255, NAN};
    const int exponent = MxExponent(amax, recipe.scale_rounding);
    return {exponent + 127, std::ldexp(1.0F, -exponent)};
  }
  const bool usable = tensor_amax != 0 && std::isfinite(tensor_amax);
  const float global = usable ? std::min(2688 / tensor_amax, FLT_MAX) : 1;
  const uint32_t code = Encode(DType::kE4M3, amax * (global * (1 / 6.0F)));
  return {code, std::min(1 / (Decode(DType::kE4M3, code) * (1 / global)), FLT_MAX)};
}

}  // namespace

Floats Fp4Matrix::BlockScaled() const {
  Floats values;
  for (int64_t i = 0; i < rows * cols; ++i) {
    const int code = bytes[i / 2] >> (i % 2 * 4);
    const int scale = scales[PlaceOfBlock(*this, i / cols, i % cols / block)];
    values.push_back(((code & 8) != 0 ? -1.0F : 1.0F) * kE2M1Values[code & 7] *
                     (block == 16 ? Decode(DType::kE4M3, scale) : DecodeE8M0(scale)));
  }
  return values;
}

Floats Fp4Matrix::Values() const { return Scaled(BlockScaled(), block == 16 ? amax / 2688 : 1); }

Floats Fp4Transpose(Floats values, int64_t rows, const fp8::Recipe& recipe, fp8::Role role) {
  const int64_t cols = std::ssize(values) / rows, padded = (rows + 15) / 16 * 16;
  values.resize(padded * cols);
  values = Transposed(values, padded, cols);
  if (recipe.scaling != fp8::Scaling::kNvfp4 || !recipe.nvfp4.hadamard ||
      role == fp8::Role::kWeight) {
    return values;
  }
  Floats hadamard;
  for (unsigned i = 0; i < 16; ++i) {
    for (unsigned j = 0; j < 16; ++j) {
      hadamard.push_back((std::popcount(i & j) + (0xD7E8 >> i)) % 2 == 0 ? 0.25F : -0.25F);
    }
  }
  return Round(DType::kBF16, Product(values, hadamard, 16));
}

Fp4Matrix QuantizeFp4(const Floats& values, int64_t rows, const fp8::Recipe& recipe,
                      fp8::Role role) {
  const bool is_nvfp4 = recipe.scaling == fp8::Scaling::kNvfp4;
  const int64_t cols = std::ssize(values) / rows, width = is_nvfp4 ? 16 : 32;
  const int64_t height =
      is_nvfp4 && role == fp8::Role::kWeight && recipe.nvfp4.weight_tiles ? 16 : 1;
  Fp4Matrix result = {rows, cols, width, std::vector<uint8_t>(values.size() / 2)};
  result.scales.resize(PlaceOfBlock(result, (rows + 127) / 128 * 128, 0));
  Floats amaxes(values.size());
  const auto amax_at = [&](int64_t i) -> float& {
    return amaxes[i / cols / height * cols + i % cols / width];
  };
  for (int64_t i = 0; i < rows * cols; ++i) {
    amax_at(i) = LargerMagnitude(amax_at(i), values[i]);
    if (is_nvfp4) result.amax = LargerMagnitude(result.amax, values[i]);
  }
  for (int64_t i = 0; i < rows * cols; ++i) {
    const auto [code, scale] = ScaleOfFp4Block(recipe, amax_at(i), result.amax);
    result.scales[PlaceOfBlock(result, i / cols, i % cols / width)] = code;
    result.bytes[i / 2] |= NearestE2M1(values[i] * scale) << (i % 2 * 4);
  }
  return result;
}

Fp4Matrix ReadFp4(const Bench& bench, const fp8::Tensor& tensor, bool transposed) {
  Fp4Matrix result = {.rows = transposed ? tensor.cols : tensor.rows,
                      .cols = transposed ? tensor.padded_rows() : tensor.cols,
                      .block = tensor.scale_mode == ScaleMode::kVector16 ? 16 : 32,
                      .bytes = bench.GetRaw<uint8_t>(transposed ? tensor.transposed : tensor.bytes),
                      .scales = bench.GetRaw<uint8_t>(transposed ? tensor.transposed_block_scales
                                                                 : tensor.block_scales)};
  if (result.block == 32) return result;
  const size_t count = result.scales.size() - sizeof(float);
  std::memcpy(&result.amax, &result.scales[count], sizeof(float));
  result.scales.resize(count);
  return result;
}

}  // namespace shard8::testing
