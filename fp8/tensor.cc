#include "fp8/tensor.h"

#include <cstddef>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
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

bool HasRoom(View scales, const ScaleLayout& layout) {
  return layout.mode == ScaleMode::kTensor ||
         (scales.dtype == layout.dtype() && scales.count >= layout.count());
}

absl::Status CheckViews(const Tensor& tensor) {
  ABSL_RETURN_IF_ERROR(CheckShape(tensor.bytes.dtype, tensor.rows, tensor.cols));
  if (!IsValid(tensor.bytes) || !IsValid(tensor.transposed) || !IsValid(tensor.block_scales) ||
      !IsValid(tensor.transposed_block_scales)) {
    return Invalid(tensor, "a view is null");
  }
  const DType format = tensor.bytes.dtype;
  if (!TakesScaleMode(format, tensor.scale_mode)) {
    return Invalid(tensor, "e2m1 has blocks of 16 or 32, and only e2m1 has blocks of 16");
  }
  for (const View view :
       {tensor.bytes, tensor.transposed, tensor.block_scales, tensor.transposed_block_scales}) {
    if (!IsFp4(format) || reinterpret_cast<uintptr_t>(view.data) % 16 == 0) continue;
    return Invalid(tensor, "e2m1 needs bytes and scales aligned to 16 bytes");
  }
  if (tensor.bytes.count < ElementsFor(format, tensor.rows * tensor.cols)) {
    return Invalid(tensor, "too few bytes");
  }
  if (!HasRoom(tensor.block_scales, tensor.layout())) return Invalid(tensor, "too few scales");
  if (!tensor.transposed.empty() &&
      (tensor.transposed.dtype != tensor.bytes.dtype ||
       tensor.transposed.count < ElementsFor(format, tensor.cols * tensor.padded_rows()) ||
       !HasRoom(tensor.transposed_block_scales, tensor.transposed_layout()))) {
    return Invalid(tensor,
                   "its transpose needs the same format, rows padded to 16, and its scales");
  }
  return absl::OkStatus();
}

// Calls `take` for each part of a tensor, in the order in which they lie.
Tensor Assemble(DType format, int64_t rows, int64_t cols, ScaleMode mode,
                absl::FunctionRef<View(DType, int64_t)> take) {
  Tensor tensor = {.rows = rows, .cols = cols, .scale_mode = mode};
  tensor.bytes = take(format, ElementsFor(format, rows * cols));
  tensor.transposed = take(format, ElementsFor(format, cols * tensor.padded_rows()));
  tensor.state = take(DType::kU8, sizeof(TensorState)).as<TensorState>();
  if (mode == ScaleMode::kTensor) return tensor;
  tensor.block_scales = take(tensor.layout().dtype(), tensor.layout().count());
  tensor.transposed_block_scales =
      take(tensor.layout().dtype(), tensor.transposed_layout().count());
  return tensor;
}

// Kernels write only the scales of blocks that have elements.
absl::Status ClearPadding(Stream& stream, View scales, const ScaleLayout& layout) {
  const int64_t blocks = layout.rows * CeilDiv(layout.cols, layout.block_cols());
  const bool dense = layout.mode != ScaleMode::kBlock128 && blocks == layout.count();
  return dense ? absl::OkStatus() : stream.Zero(scales.First(layout.count()));
}

// Finds the amax that each orientation of an NVFP4 tensor keeps after its scales, which are zero.
absl::Status FindNvfp4Amaxes(const Kernels& kernels, Stream& stream, const CastArgs& args,
                             View whole_amax) {
  const auto place = [](View scales, const ScaleLayout& layout) {
    return scales.Slice(layout.amax_offset(), sizeof(float));
  };
  const Tensor& to = args.to;
  const auto find = [&](View amax) {
    return whole_amax.empty() ? kernels.Amax(stream, args.source, amax.as<uint32_t>())
                              : stream.Copy(whole_amax, amax);
  };
  const View amax = place(to.block_scales, to.layout());
  ABSL_RETURN_IF_ERROR(to.bytes.empty() ? absl::OkStatus() : find(amax));
  if (to.transposed.empty()) return absl::OkStatus();
  const View transposed = place(to.transposed_block_scales, to.transposed_layout());
  if (args.fp4.hadamard) return kernels.HadamardAmax(stream, args, transposed.as<uint32_t>());
  return to.bytes.empty() ? find(transposed) : stream.Copy(amax, transposed);
}

}  // namespace

absl::Status CheckShape(DType format, int64_t rows, int64_t cols) {
  if (!IsFp8(format) && !IsFp4(format)) {
    return Invalid({rows, cols}, "its format must be e4m3 or e5m2, or else e2m1");
  }
  if (IsFp4(format) && cols % kFp8Multiple != 0) {
    return Invalid({rows, cols}, "e2m1 needs columns that are a multiple of 16");
  }
  if (rows < 0 || cols < 0 || rows > kMaxDimension ||
      cols > kMaxDimension * 256 / (rows + kFp8Multiple)) {
    return Invalid({rows, cols}, "a size is negative or too large");
  }
  return absl::OkStatus();
}

Tensor Tensor::Place(void* memory, DType format, int64_t rows, int64_t cols, ScaleMode mode) {
  auto* next = static_cast<std::byte*>(memory);
  return Assemble(format, rows, cols, mode, [&](DType dtype, int64_t count) {
    return View{std::exchange(next, next + RoundUp(count * SizeOf(dtype), kAlignment)), dtype,
                count};
  });
}

int64_t Tensor::BytesFor(int64_t rows, int64_t cols, ScaleMode mode) {
  return BytesIn(DType::kE4M3, rows, cols, mode);
}

int64_t Tensor::BytesIn(DType format, int64_t rows, int64_t cols, ScaleMode mode) {
  int64_t bytes = 0;
  Assemble(format, rows, cols, mode, [&](DType dtype, int64_t count) {
    bytes += RoundUp(count * SizeOf(dtype), kAlignment);
    return View{};
  });
  return bytes;
}

absl::StatusOr<TensorBuffer> TensorBuffer::Create(Device& device, DType format, int64_t rows,
                                                  int64_t cols, ScaleMode mode, Purpose purpose) {
  ABSL_RETURN_IF_ERROR(CheckShape(format, rows, cols));
  TensorBuffer result;
  ABSL_ASSIGN_OR_RETURN(
      result.buffer_,
      device.Allocate(DType::kU8, Tensor::BytesIn(format, rows, cols, mode), purpose));
  result.tensor_ = Tensor::Place(result.buffer_.view().data, format, rows, cols, mode);
  return result;
}

absl::Status CheckDestination(const Tensor& to) {
  ABSL_RETURN_IF_ERROR(CheckViews(to));
  return to.state == nullptr ? Invalid(to, "it has no state") : absl::OkStatus();
}

absl::Status CheckSource(View source, const Tensor& to) {
  if ((source.dtype != DType::kF32 && source.dtype != DType::kBF16) ||
      source.count != to.rows * to.cols) {
    return Invalid(to, absl::StrFormat("its source must be fp32 or bf16 of that size, not %d %s",
                                       source.count, Name(source.dtype)));
  }
  return absl::OkStatus();
}

absl::Status ClearState(Stream& stream, const Tensor& to) {
  return stream.Zero({to.state, DType::kU8, sizeof(TensorState)});
}

absl::Status CastByBlocks(const Kernels& kernels, Stream& stream, CastArgs args, View whole_amax) {
  Tensor& to = args.to;
  if (args.source.empty()) return absl::OkStatus();
  if (!to.bytes.empty()) {
    ABSL_RETURN_IF_ERROR(ClearPadding(stream, to.block_scales, to.layout()));
  }
  if (to.transposed.empty()) {
    to.transposed_block_scales = {};
  } else {
    ABSL_RETURN_IF_ERROR(ClearPadding(stream, to.transposed_block_scales, to.transposed_layout()));
  }
  if (to.scale_mode == ScaleMode::kVector16) {
    ABSL_RETURN_IF_ERROR(FindNvfp4Amaxes(kernels, stream, args, whole_amax));
  }
  if (IsFp4(to.bytes.dtype)) return kernels.CastFp4(stream, args);
  if (to.scale_mode != ScaleMode::kBlock128) return kernels.CastVectors(stream, args);

  ABSL_ASSIGN_OR_RETURN(const View amaxes, stream.Scratch(DType::kU32, to.layout().count()));
  args.scale.amax = amaxes.as<uint32_t>();
  ABSL_RETURN_IF_ERROR(stream.Zero(amaxes));
  ABSL_RETURN_IF_ERROR(
      kernels.SquareAmaxes(stream, args.source, 0, to.layout(), amaxes.as<uint32_t>()));
  ABSL_RETURN_IF_ERROR(kernels.CastSquares(stream, args, 0));
  return to.transposed.empty() ? absl::OkStatus() : kernels.Transpose(stream, {to});
}

absl::Status Cast(Stream& stream, View source, const float* scale, const Tensor& to) {
  if (scale == nullptr) return Invalid(to, "the cast has no scale");
  if (to.scale_mode != ScaleMode::kTensor) return Invalid(to, "only a Scaler casts by blocks");
  ABSL_RETURN_IF_ERROR(CheckDestination(to));
  ABSL_RETURN_IF_ERROR(CheckSource(source, to));
  ABSL_RETURN_IF_ERROR(ClearState(stream, to));
  return CastTo(stream, source, {.to = to, .scale = {.stored = scale}});
}

absl::Status CastTo(Stream& stream, View source, const CastTarget& target) {
  if (target.empty()) return absl::InvalidArgumentError("the target of an FP8 cast is empty");
  ABSL_RETURN_IF_ERROR(CheckSource(source, target.to));
  ABSL_ASSIGN_OR_RETURN(const Kernels* kernels, KernelsFor(stream.device()));
  return kernels->Cast(stream, {target, source});
}

absl::Status Transpose(Stream& stream, const Tensor& tensor) {
  return TransposeAll(stream, {tensor});
}

absl::Status TransposeAll(Stream& stream, absl::Span<const Tensor> tensors) {
  std::vector<Tensor> filled;
  for (const Tensor& tensor : tensors) {
    ABSL_RETURN_IF_ERROR(CheckViews(tensor));
    if (tensor.rows * tensor.cols == 0) continue;
    if (tensor.transposed.empty()) return Invalid(tensor, "it has no room for a transpose");
    if (!SharesScalesWithTranspose(tensor.scale_mode)) {
      return Invalid(tensor, "its transpose has other blocks, and must be cast from the source");
    }
    filled.push_back(tensor);
  }
  ABSL_ASSIGN_OR_RETURN(const Kernels* kernels, KernelsFor(stream.device()));
  for (size_t first = 0; first < filled.size(); first += kMaxTransposes) {
    ABSL_RETURN_IF_ERROR(
        kernels->Transpose(stream, absl::MakeSpan(filled).subspan(first, kMaxTransposes)));
  }
  return absl::OkStatus();
}

}  // namespace shard8::fp8
