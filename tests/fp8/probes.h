#ifndef SHARD8_TESTS_FP8_PROBES_H_
#define SHARD8_TESTS_FP8_PROBES_H_

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <vector>

#include "fp8/tensor.h"
#include "tests/support/bench.h"
#include "tests/support/reference.h"

namespace shard8::testing {

inline Floats AllValues(DType dtype) {
  Floats values;
  for (uint32_t code = 0; code >> (8 * SizeOf(dtype)) == 0; ++code) {
    values.push_back(Decode(dtype, code));
  }
  return values;
}

// Every code, every midpoint between two with its FP32 neighbours, and values out of range.
inline Floats EdgeValues(DType format) {
  Floats values = {FLT_MAX, FLT_MIN, FLT_TRUE_MIN, INFINITY, 464, 480, 61440, 65536};
  for (uint32_t code = 0; code < 128; ++code) {
    const float value = Decode(format, code);
    const float midpoint = (value + Decode(format, code + 1)) / 2;
    values.insert(values.end(), {value, midpoint, std::nextafter(midpoint, 0.0F),
                                 std::nextafter(midpoint, INFINITY)});
  }
  for (const float value : Floats(values)) values.push_back(-value);
  return values;
}

// The library's cast of a vector, with a scale of 1. On a CPU, one NaN sends all values down a
// slower path, so the others must give the same bytes without it.
inline std::vector<uint8_t> CastBytes(Bench& bench, const Floats& values, DType source,
                                      DType format) {
  const auto buffer =
      Must(fp8::TensorBuffer::Create(bench.device(), format, 1, std::ssize(values)));
  fp8::Tensor tensor = buffer.tensor();
  tensor.transposed = {};
  const auto cast = [&](const Floats& some) {
    Must(fp8::Cast(bench.stream(), bench.Put(some, source), bench.Put({1}).as<float>(), tensor));
    return bench.GetRaw<uint8_t>(tensor.bytes);
  };
  std::vector<uint8_t> bytes = cast(values), expected = bytes;
  Floats numbers = values;
  for (size_t i = 0; i < values.size(); ++i) {
    if (std::isnan(values[i])) numbers[i] = expected[i] = 0;
  }
  Expect(cast(numbers) == expected);
  return bytes;
}

inline fp8::TensorState StateOf(const Bench& bench, const fp8::Tensor& tensor) {
  return bench.GetRaw<fp8::TensorState>({tensor.state, DType::kU8, sizeof(fp8::TensorState)})[0];
}

// What a tensor's bytes stand for.
inline Floats Dequantized(const Bench& bench, const fp8::Tensor& tensor) {
  return Scaled(bench.Get(tensor.bytes), StateOf(bench, tensor).inverse_scale);
}

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_FP8_PROBES_H_
