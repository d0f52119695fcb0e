#include "fp8/tensor.h"

#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "fp8/kernels.h"

namespace shard8::fp8 {
namespace {

constexpr int64_t kMaxDimension = int64_t{1} << 40;

absl::Status Invalid(const Tensor& tensor, std::string_view rule) {
  return absl::InvalidArgumentError(
      absl::StrFormat("FP8 tensor [%d, %d]: %s", tensor.rows, tensor.cols, rule));
}

absl::Status CheckShape(const Tensor& tensor) {
  if (!IsFp8(tensor.bytes.dtype)) return Invalid(tensor, "its format must be e4m3 or e5m2");
  if (tensor.rows < 0 || tensor.cols < 0 || tensor.rows > kMaxDimension ||
      tensor.cols > kMaxDimension * 256 / (tensor.rows + kFp8Multiple)) {
    return Invalid(tensor, "a size is negative or too large");
  }
  return absl::OkStatus();
}

absl::Status CheckViews(const Tensor& tensor) {
  ABSL_RETURN_IF_ERROR(CheckShape(tensor));
  if (tensor.bytes.count < tensor.rows * tensor.cols) return Invalid(tensor, "too few bytes");
  if (!tensor.transposed.empty() &&
      (tensor.transposed.dtype != tensor.bytes.dtype ||
       tensor.transposed.count < tensor.cols * tensor.padded_rows())) {
    return Invalid(tensor, "its transpose needs the same format, and rows padded to 16");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TensorBuffer> TensorBuffer::Create(Device& device, DType format, int64_t rows,
                                                  int64_t cols, Purpose purpose) {
  TensorBuffer result;
  Tensor& tensor = result.tensor_;
  tensor = {.rows = rows, .cols = cols, .bytes = {.dtype = format}};
  ABSL_RETURN_IF_ERROR(CheckShape(tensor));
  const int64_t room = RoundUp(tensor.padded_rows() * cols, kAlignment);
  ABSL_ASSIGN_OR_RETURN(result.buffer_, device.Allocate(format, 2 * room + kAlignment, purpose));
  const View memory = result.buffer_.view();
  tensor.bytes = memory.First(rows * cols);
  tensor.transposed = memory.Slice(room, tensor.padded_rows() * cols);
  tensor.state = memory.Slice(2 * room, kAlignment).as<TensorState>();
  return result;
}

absl::Status PrepareCast(Stream& stream, View source, const Tensor& to) {
  ABSL_RETURN_IF_ERROR(CheckViews(to));
  if (to.state == nullptr) return Invalid(to, "it has no state");
  if ((source.dtype != DType::kF32 && source.dtype != DType::kBF16) ||
      source.count != to.rows * to.cols) {
    return Invalid(to, absl::StrFormat("its source must be fp32 or bf16 of that size, not %d %s",
                                       source.count, Name(source.dtype)));
  }
  return stream.Zero({to.state, DType::kU8, sizeof(TensorState)});
}

absl::Status Cast(Stream& stream, View source, const float* scale, const Tensor& to) {
  if (scale == nullptr) return Invalid(to, "the cast has no scale");
  ABSL_ASSIGN_OR_RETURN(const Kernels* kernels, KernelsFor(stream.device()));
  ABSL_RETURN_IF_ERROR(PrepareCast(stream, source, to));
  return kernels->Cast(stream, {.source = source, .to = to, .scale = {.scale = scale}});
}

absl::Status Transpose(Stream& stream, const Tensor& tensor) {
  ABSL_RETURN_IF_ERROR(CheckViews(tensor));
  if (tensor.rows * tensor.cols == 0) return absl::OkStatus();
  if (tensor.transposed.empty()) return Invalid(tensor, "it has no room for a transpose");
  ABSL_ASSIGN_OR_RETURN(const Kernels* kernels, KernelsFor(stream.device()));
  return kernels->Transpose(stream, tensor);
}

}  // namespace shard8::fp8
