// Fine-grained FP8 folders, as other programs write them.

#include <cmath>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "io/safetensors.h"
#include "models/hugging_face/weights.h"
#include "tests/support/files.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

struct RawTensor {
  std::string dtype;
  std::vector<int64_t> shape;
  std::string bytes;
};
using RawTensors = std::map<std::string, RawTensor>;

RawTensor RawTensorOf(DType dtype, std::vector<int64_t> shape, const Floats& values) {
  RawTensor tensor = {io::StoredName(dtype), std::move(shape)};
  for (const float value : values) {
    const uint32_t code = Encode(dtype, value);
    tensor.bytes.append(reinterpret_cast<const char*>(&code), SizeOf(dtype));
  }
  return tensor;
}

// Each tensor has a file of its own, so no weight is beside its scales.
void WriteFp8Folder(const TempFolder& folder, std::string_view settings,
                    const RawTensors& tensors) {
  folder.Write("config.json", absl::StrCat(R"({"quantization_config": )", settings, "}"));
  for (const auto& [name, tensor] : tensors) {
    io::SafetensorsHeader header = {.tensors = {{name, {tensor.dtype, tensor.shape}}}};
    folder.Write(name + ".safetensors", Must(io::LayOutSafetensors(header)) + tensor.bytes);
  }
}

absl::StatusOr<Floats> LoadSlice(const TempFolder& folder, std::vector<int64_t> shape,
                                 int64_t offset, int64_t count) {
  std::vector<fsdp::UnitSpec> units = {{"unit", {{"a.weight", std::move(shape)}}}};
  Floats values(count);
  absl::Status status = models::InitializeFromSafetensors(folder.path(), units);
  if (status.ok()) status = units[0].params[0].init(offset, absl::MakeSpan(values));
  return status.ok() ? absl::StatusOr<Floats>(values) : status;
}

TEST_CASE("Any slice of an FP8 weight with partial blocks loads, with scales of any type") {
  const std::string type = GENERATE("F32", "BF16", "F16", "F8_E8M0", "U8");
  // A reader that divided the shapes would take these for blocks of 100 x 130.
  constexpr int kRows = 300;
  constexpr int kCols = 260;
  const auto [block_rows, block_cols] = GENERATE(std::pair(128, 128), std::pair(1, 32));
  const std::vector<int64_t> grid = {CeilDiv(kRows, block_rows), CeilDiv(kCols, block_cols)};
  Floats scales = Random(grid[0] * grid[1], 1);
  RawTensor stored = {type, grid};
  if (io::WidthOf(type) == 1) {
    for (size_t i = 0; i < scales.size(); ++i) {
      stored.bytes += static_cast<char>(110 + i % 23);
      scales[i] = std::ldexp(1.0F, static_cast<int>(i % 23) - 17);
    }
  } else {
    const DType dtype = type == "F32" ? DType::kF32 : type == "F16" ? DType::kF16 : DType::kBF16;
    for (float& scale : scales) scale = Round(dtype, std::abs(scale));
    scales[1] = 0;  // As amax / 448 gives for a block of zeros.
    stored = RawTensorOf(dtype, grid, scales);
  }
  Floats expected = Round(DType::kE4M3, Random(int64_t{kRows} * kCols, 2, 100));
  const TempFolder folder;
  WriteFp8Folder(folder,
                 absl::StrCat(R"({"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0",
                                  "activation_scheme": "dynamic", "weight_block_size": [)",
                              block_rows, ", ", block_cols, "]}"),
                 {{"a.weight", RawTensorOf(DType::kE4M3, {kRows, kCols}, expected)},
                  {"a.weight_scale_inv", stored}});
  for (int i = 0; i < kRows * kCols; ++i) {
    expected[i] *= scales[i / kCols / block_rows * grid[1] + i % kCols / block_cols];
  }
  for (const auto& [begin, end] : {std::pair(0, kRows * kCols),
                                   {127 * kCols + 127, 128 * kCols + 129},
                                   {256 * kCols + 257, kRows * kCols - 1},
                                   {kRows * kCols, kRows * kCols}}) {
    ExpectEqual(Must(LoadSlice(folder, {kRows, kCols}, begin, end - begin)),
                {expected.begin() + begin, expected.begin() + end});
  }
}

TEST_CASE("An inconsistent FP8 folder is refused with the tensor and the cause") {
  const std::string fp8 = R"({"quant_method": "fp8", "weight_block_size": [1, 2.0]})";
  const auto load = [](std::string_view settings, const RawTensors& tensors, int64_t count = 4) {
    const TempFolder folder;
    WriteFp8Folder(folder, settings, tensors);
    return LoadSlice(folder, {2, 2}, 0, count);
  };
  const auto weight = [](DType dtype, float last = 4) {
    return std::pair("a.weight", RawTensorOf(dtype, {2, 2}, {1, 2, 3, last}));
  };
  const auto scaled_by = [&](const RawTensor& scales) {
    return RawTensors{weight(DType::kE4M3), {"a.weight_scale_inv", scales}};
  };
  const auto last_scale = [](float scale) { return RawTensorOf(DType::kF32, {2, 1}, {2, scale}); };
  const auto scales = std::pair("a.weight_scale_inv", last_scale(3));
  CHECK(Must(load(fp8, {weight(DType::kE4M3), scales})) == Floats{2, 4, 9, 12});
  CHECK(Must(load(fp8, {weight(DType::kBF16)})) == Floats{1, 2, 3, 4});
  // A rank does not meet the damage in another's slice.
  CHECK(Must(load(fp8, scaled_by(last_scale(NAN)), 2)) == Floats{2, 4});

  ExpectError(load("null", {weight(DType::kE4M3), scales}).status(),
              {"\"a.weight\" is F8_E4M3", "has no quantization_config"});
  ExpectError(load(R"({"quant_method": "gptq"})", {weight(DType::kF16)}).status(),
              {"config.json", "quant_method is \"gptq\""});
  for (const auto& [tensors, cause] : std::vector<std::pair<RawTensors, std::string>>{
           {{weight(DType::kE4M3)}, "no file has its scales, \"a.weight_scale_inv\""},
           {{weight(DType::kBF16), scales}, "scales a weight that is BF16"},
           {{weight(DType::kE5M2), scales}, "is F8_E5M2"},
           {{weight(DType::kE4M3, NAN), scales}, "is not finite: element 3"},
           {scaled_by(RawTensorOf(DType::kF32, {1, 2}, {2, 3})), "of [1, 2] needs [2, 1]"},
           {scaled_by(RawTensorOf(DType::kF32, {}, {2})), "has shape []"},
           {scaled_by({"U8", {2, 1}, "ab"}), "U8 with the scale_fmt \"ue8m0\""},
           {scaled_by({"F8_E8M0", {2, 1}, "a\xFF"}), "not finite: element 1"},
           {scaled_by(last_scale(-1)), "negative or not finite: element 1 is -1"},
           {scaled_by(last_scale(1e38F)), "is not finite: element 3"}}) {
    ExpectError(load(fp8, tensors).status(), {".safetensors: tensor \"a.weight", cause});
  }
}

}  // namespace
}  // namespace shard8::testing
