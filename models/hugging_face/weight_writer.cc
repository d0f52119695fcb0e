#include "models/hugging_face/weight_writer.h"

#include <algorithm>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "fp8/rounding.h"
#include "fp8/tensor.h"
#include "io/json.h"
#include "models/hugging_face/quantization.h"

namespace shard8::models {
namespace {

// The bits of the smallest magnitude that rounds to BF16's infinity.
constexpr uint32_t kBf16Overflow = 0x7F7F8000;

template <typename Values>
absl::Status WriteElements(io::OutputFile& file, int64_t begin, int64_t offset,
                           const Values& values) {
  constexpr int64_t kWidth = sizeof(typename Values::value_type);
  return file.Write(begin + offset * kWidth,
                    {reinterpret_cast<const char*>(values.data()), values.size() * kWidth});
}

uint32_t AmaxBitsOf(absl::Span<const float> values) {
  uint32_t amax = 0;
  for (const float value : values) amax = std::max(amax, fp8::MagnitudeBits(value));
  return amax;
}

// To nearest even.
std::vector<uint16_t> NarrowToBf16(absl::Span<const float> values) {
  std::vector<uint16_t> codes(values.size());
  std::ranges::transform(values, codes.begin(), [](float value) {
    const uint32_t bits = fp8::ToBits(value);
    return static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  });
  return codes;
}

// Multiplies each block by the scale that takes its amax to E4M3's largest value. Returns the
// scales' inverses, in row-major order.
std::vector<float> ScaleBlocks(absl::Span<float> values, int64_t cols) {
  const fp8::ScaleRule rule = {.limit = fp8::MaxValue(DType::kE4M3)};
  std::vector<float> inverses;
  for (int64_t top = 0; top < std::ssize(values); top += kExportBlock * cols) {
    for (int64_t corner = top; corner < top + cols; corner += kExportBlock) {
      const auto row = [&](int64_t i) { return values.subspan(corner + i * cols, kExportBlock); };
      uint32_t amax = 0;
      for (int64_t i = 0; i < kExportBlock; ++i) amax = std::max(amax, AmaxBitsOf(row(i)));
      const float scale = rule.For(amax);
      for (int64_t i = 0; i < kExportBlock; ++i) {
        for (float& value : row(i)) value *= scale;
      }
      inverses.push_back(1 / scale);
    }
  }
  return inverses;
}

}  // namespace

absl::Status WeightWriter::Write(const std::string& name, int64_t offset,
                                 absl::Span<float> values) {
  const io::StoredTensor& tensor = header_.tensors.at(name);
  const auto refuse = [&](const auto&... value) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot export ", io::Quoted(name), ": it has a value ", value...));
  };
  const uint32_t amax = AmaxBitsOf(values);
  if (!fp8::IsFinite(amax)) return refuse("that is not finite");
  if (tensor.dtype == "F32") return WriteElements(file_, tensor.begin, offset, values);
  if (amax >= kBf16Overflow) {
    return refuse("of magnitude ", fp8::FromBits(amax), ", which overflows BF16; export as fp32");
  }
  if (tensor.dtype == "BF16") {
    return WriteElements(file_, tensor.begin, offset, NarrowToBf16(values));
  }
  ABSL_RETURN_IF_ERROR(WriteElements(
      file_, header_.tensors.at(absl::StrCat(name, kScalesSuffix)).begin,
      offset / (kExportBlock * kExportBlock), ScaleBlocks(values, tensor.shape.back())));
  return WriteE4M3(tensor.begin + offset, values);
}

// The values come scaled, because a cast by blocks would allocate device memory. This one fits in
// the workspace: the first half holds the source, and the second the codes, the state and a 1.
absl::Status WeightWriter::WriteE4M3(int64_t begin, absl::Span<const float> values) {
  const int64_t capacity = workspace_.count / 2 / kAlignment * kAlignment;
  const View rest = workspace_.Slice(capacity, capacity).Reinterpret(DType::kE4M3);
  auto* state = rest.Slice(capacity, sizeof(fp8::TensorState)).as<fp8::TensorState>();
  const View scale = workspace_.Slice(workspace_.count - 1, 1);
  constexpr float kOne = 1;
  ABSL_RETURN_IF_ERROR(stream_.Upload(&kOne, scale));
  std::vector<uint8_t> codes;
  for (int64_t done = 0; done < std::ssize(values); done += capacity) {
    const int64_t count = std::min(capacity, std::ssize(values) - done);
    const View source = workspace_.First(count);
    const fp8::Tensor cast = {.rows = 1, .cols = count, .bytes = rest.First(count), .state = state};
    codes.resize(count);
    ABSL_RETURN_IF_ERROR(stream_.Upload(&values[done], source));
    ABSL_RETURN_IF_ERROR(fp8::Cast(stream_, source, scale.as<float>(), cast));
    ABSL_RETURN_IF_ERROR(stream_.Download(cast.bytes, codes.data()));
    ABSL_RETURN_IF_ERROR(WriteElements(file_, begin, done, codes));
  }
  return absl::OkStatus();
}

}  // namespace shard8::models
