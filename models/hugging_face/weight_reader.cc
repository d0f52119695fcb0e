#include "models/hugging_face/weight_reader.h"

#include <algorithm>
#include <cmath>

#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "device/cpu/convert.h"
#include "device/scales.h"

namespace shard8::models {
namespace {

template <typename... Parts>
absl::Status Refuse(const FileTensor& stored, const Parts&... problem) {
  return BadTensor(stored.file->name(), stored.name, problem...);
}

bool HoldsWideFloats(const FileTensor& stored) {
  const std::string& dtype = stored.tensor.dtype;
  return dtype == "F32" || dtype == "BF16" || dtype == "F16";
}

// A byte is E8M0 unless it is E4M3.
absl::Status ReadAsFloats(const FileTensor& stored, int64_t offset, absl::Span<float> values) {
  const auto& [name, file, tensor] = stored;
  const int64_t width = io::WidthOf(tensor.dtype);
  const int64_t begin = tensor.begin + offset * width;
  if (width == 4) return file->Read(begin, std::ssize(values) * width, values.data());
  std::vector<uint8_t> bytes(values.size() * width);
  ABSL_RETURN_IF_ERROR(file->Read(begin, std::ssize(bytes), bytes.data()));
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kE4M3}) {
    if (tensor.dtype != io::StoredName(dtype)) continue;
    cpu::Widen({bytes.data(), dtype, std::ssize(values)}, values.data());
    return absl::OkStatus();
  }
  std::ranges::transform(bytes, values.begin(), FromE8M0);
  return absl::OkStatus();
}

// Multiplies the elements from `offset` on of a matrix with `cols` columns by their blocks' scales.
absl::Status ApplyScales(const FileTensor& stored, const Quantization& blocks, int64_t cols,
                         int64_t offset, absl::Span<float> values) {
  if (values.empty()) return absl::OkStatus();
  const int64_t end = offset + std::ssize(values);
  const int64_t stride = stored.tensor.shape.back();
  const auto row_start = [&](int64_t at) { return at / cols / blocks.block_rows * stride; };
  const int64_t first = row_start(offset);
  std::vector<float> scales(row_start(end - 1) + stride - first);
  ABSL_RETURN_IF_ERROR(ReadAsFloats(stored, first, absl::MakeSpan(scales)));
  for (int64_t at = offset; at < end;) {
    const int64_t col = at % cols;
    const int64_t index = row_start(at) + col / blocks.block_cols;
    const float scale = scales[index - first];
    if (!std::isfinite(scale) || scale < 0) {
      return Refuse(stored, "has a scale that is negative or not finite: element ", index, " is ",
                    scale);
    }
    const int64_t count = std::min(blocks.block_cols - col % blocks.block_cols, cols - col);
    for (float& value : values.subspan(at - offset, count)) value *= scale;
    at += count;
  }
  return absl::OkStatus();
}

absl::Status CheckScales(const FileTensor& scales, const std::vector<int64_t>& matrix,
                         const Quantization& blocks) {
  const std::string& dtype = scales.tensor.dtype;
  if (!HoldsWideFloats(scales) && dtype != "F8_E8M0" && !(dtype == "U8" && blocks.e8m0_scales)) {
    return Refuse(scales, "is ", dtype,
                  R"(, not F32, BF16, F16, F8_E8M0, or U8 with the scale_fmt "ue8m0")");
  }
  const std::vector<int64_t> shape = blocks.ScalesShape(matrix);
  if (scales.tensor.shape == shape) return absl::OkStatus();
  return Refuse(scales, "has shape [", absl::StrJoin(scales.tensor.shape, ", "),
                "], but the config's weight_block_size of [", blocks.block_rows, ", ",
                blocks.block_cols, "] needs [", absl::StrJoin(shape, ", "), "]");
}

absl::Status CheckType(const StoredWeight& weight,
                       const std::optional<Quantization>& quantization) {
  const auto& [values, scales] = weight;
  const io::StoredTensor& tensor = values.tensor;
  if (HoldsWideFloats(values)) {
    if (!scales) return absl::OkStatus();
    return Refuse(*scales, "scales a weight that is ", tensor.dtype,
                  ", not F8_E4M3; remove it if the weight is already dequantised");
  }
  if (tensor.dtype != "F8_E4M3" || tensor.shape.size() != 2) {
    return Refuse(values, "is ", tensor.dtype, ", not F32, BF16, F16 or a matrix of F8_E4M3");
  }
  if (!quantization) {
    return Refuse(values, "is F8_E4M3, but config.json has no ", kQuantizationKey,
                  "; use the config.json that came with these weights");
  }
  if (scales) return CheckScales(*scales, tensor.shape, *quantization);
  return Refuse(values, "is F8_E4M3, but no file has its scales, ",
                io::Quoted(absl::StrCat(values.name, kScalesSuffix)));
}

}  // namespace

absl::StatusOr<fsdp::Initializer> ReaderOf(const StoredWeight& weight,
                                           const std::vector<int64_t>& shape,
                                           const std::optional<Quantization>& quantization) {
  if (weight.values.tensor.shape != shape) {
    return Refuse(weight.values, "has shape [", absl::StrJoin(weight.values.tensor.shape, ", "),
                  "], but the config needs [", absl::StrJoin(shape, ", "), "]");
  }
  ABSL_RETURN_IF_ERROR(CheckType(weight, quantization));
  return [weight, blocks = quantization.value_or(Quantization())](
             int64_t offset, absl::Span<float> values) -> absl::Status {
    ABSL_RETURN_IF_ERROR(ReadAsFloats(weight.values, offset, values));
    if (weight.scales) {
      const int64_t cols = weight.values.tensor.shape.back();
      ABSL_RETURN_IF_ERROR(ApplyScales(*weight.scales, blocks, cols, offset, values));
    }
    const auto* bad = std::ranges::find_if_not(values, [](float v) { return std::isfinite(v); });
    if (bad == values.end()) return absl::OkStatus();
    return Refuse(weight.values, "is not finite: element ", offset + (bad - values.begin()), " is ",
                  *bad);
  };
}

}  // namespace shard8::models
