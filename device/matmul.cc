#include "device/matmul.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "absl/strings/str_format.h"

namespace shard8 {
namespace {

std::string Describe(const Matrix& matrix) {
  return absl::StrFormat("%s [%d, %d]%s", Name(matrix.view.dtype), matrix.rows, matrix.cols,
                         matrix.transposed ? " transposed" : "");
}

bool Holds(View view, int64_t batch, int64_t rows, int64_t cols) {
  if (rows == 0 || cols == 0) return true;
  return view.data != nullptr && view.count / batch / rows >= ElementsFor(view.dtype, cols);
}

bool IsAligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

std::string_view BrokenScaleRule(const MatmulArgs& args) {
  if (args.a_scale.data == nullptr || args.b_scale.data == nullptr) return "FP8 needs both scales";
  const auto [finer, coarser] = std::minmax(args.a_scale.mode, args.b_scale.mode);
  const bool paired =
      coarser == ScaleMode::kBlock128 ? finer == ScaleMode::kVector128 : finer == coarser;
  if (!paired) return "the modes of the scales do not pair";
  if (!TakesScaleMode(args.a.view.dtype, finer)) {
    return "FP4 needs scales for blocks of 16 or 32, and only FP4 takes blocks of 16";
  }
  return args.fast_accumulation && finer == ScaleMode::kVector128
             ? "blocks of 128 have no fast accumulation"
             : "";
}

std::string_view BrokenFp8Rule(const MatmulArgs& args) {
  const DType a = args.a.view.dtype;
  const DType b = args.b.view.dtype;
  if (IsFp4(a) && !IsFp4(b)) return "FP4 multiplies only FP4";
  if (IsFp8(a) && !IsFp8(b)) return "FP8 multiplies only FP8";
  if (a == DType::kE5M2 && b == DType::kE5M2) return "one operand must be e4m3";
  if (!IsWideFloat(args.out.dtype)) return "the output must be fp32, bf16 or fp16";
  if (args.a.transposed || !args.b.transposed) return "FP8 needs b transposed and a not";
  if (args.n() % kFp8Multiple != 0 || args.k() % kFp8Multiple != 0) {
    return "FP8 needs both dimensions of b to be multiples of 16";
  }
  if (!IsAligned(args.a_scale.data) || !IsAligned(args.b_scale.data) ||
      !IsAligned(args.a.view.data) || !IsAligned(args.b.view.data) || !IsAligned(args.out.data) ||
      !IsAligned(args.addend.data)) {
    return "FP8 needs matrices and scales aligned to 16 bytes";
  }
  if (args.emulate && args.out.dtype == DType::kF16) return "emulation cannot write fp16";
  return args.batch == 1 ? BrokenScaleRule(args) : "FP8 takes no batch";
}

std::string_view BrokenRule(const MatmulArgs& args) {
  if (args.batch <= 0 || args.m() < 0 || args.n() < 0 || args.k() < 0) {
    return "the batch must be positive, and no size negative";
  }
  if (args.k() != args.b.logical_rows()) return "the inner dimensions differ";
  if (args.m() == 0 || args.n() == 0) return "";
  if (args.out.empty() || (args.k() > 0 && (args.a.view.empty() || args.b.view.empty()))) {
    return "a view is empty, as those of a pass are after its last gradient is reported";
  }
  if (!Holds(args.a.view, args.batch, args.m(), args.k())) return "a is smaller than its matrix";
  if (!Holds(args.b.view, args.batch, args.n(), args.k())) return "b is smaller than its matrix";
  if (!Holds(args.out, args.batch, args.m(), args.n())) return "out is smaller than the product";
  if (!args.addend.empty() && (args.addend.dtype != args.out.dtype ||
                               !Holds(args.addend, args.batch, args.m(), args.n()))) {
    return "the addend must have the output's type and size";
  }
  // The operands may then be `View{}`, whose type means nothing.
  if (args.k() == 0) {
    return IsWideFloat(args.out.dtype) ? "" : "the output must be fp32, bf16 or fp16";
  }
  const DType dtype = args.a.view.dtype;
  if (IsFp8(dtype) || IsFp4(dtype)) return BrokenFp8Rule(args);
  if (!IsWideFloat(dtype) || args.b.view.dtype != dtype) return "a and b need one float type";
  if (args.out.dtype != dtype && args.out.dtype != DType::kF32) {
    return "the output must be fp32 or have the operands' type";
  }
  const bool plain = args.a_scale.data == nullptr && args.b_scale.data == nullptr && !args.emulate;
  return plain ? "" : "only FP8 takes scales or is emulated";
}

}  // namespace

absl::Status CheckMatmul(const MatmulArgs& args) {
  const std::string_view rule = BrokenRule(args);
  if (rule.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat("product of %s and %s into %s: %s",
                                                    Describe(args.a), Describe(args.b),
                                                    Name(args.out.dtype), rule));
}

}  // namespace shard8
