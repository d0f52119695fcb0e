#include "device/stream.h"

#include <cstring>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "device/device.h"

namespace shard8 {
namespace {

absl::Status Check(View view) {
  if (IsValid(view)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("a view of %d elements is null or has a negative size", view.count));
}

}  // namespace

absl::Status Stream::Copy(View from, View to) {
  ABSL_RETURN_IF_ERROR(Check(from));
  ABSL_RETURN_IF_ERROR(Check(to));
  if (from.bytes() != to.bytes()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("cannot copy %d bytes into %d", from.bytes(), to.bytes()));
  }
  if (from.empty() || from.data == to.data) return absl::OkStatus();
  return DoCopy(from.data, to.data, from.bytes());
}

absl::Status Stream::Zero(View view) {
  ABSL_RETURN_IF_ERROR(Check(view));
  return view.empty() ? absl::OkStatus() : DoZero(view.data, view.bytes());
}

absl::Status Stream::Matmul(const MatmulArgs& args) {
  ABSL_RETURN_IF_ERROR(CheckMatmul(args));
  if (args.m() == 0 || args.n() == 0) return absl::OkStatus();
  if (args.k() == 0) {
    const View out = args.out.First(args.batch * args.m() * args.n());
    return args.addend.empty() ? Zero(out) : Copy(args.addend.First(out.count), out);
  }
  if (!args.emulate && !device_.HasProduct(args.a.view.dtype, args.a_scale.mode)) {
    return absl::UnimplementedError(
        absl::StrFormat("%s has no %s product with this scale mode; set emulate",
                        device_.description(), IsFp4(args.a.view.dtype) ? "FP4" : "FP8"));
  }
  return DoMatmul(args);
}

absl::Status Stream::Upload(const void* from, View to) {
  if (to.empty()) return absl::OkStatus();
  if (from == nullptr) return absl::InvalidArgumentError("cannot upload from null");
  ABSL_ASSIGN_OR_RETURN(const Buffer staging, device_.AllocateHost(to.dtype, to.count));
  std::memcpy(staging.view().data, from, to.bytes());
  ABSL_RETURN_IF_ERROR(Copy(staging.view(), to));
  return Synchronize();
}

absl::Status Stream::Download(View from, void* to) {
  if (from.empty()) return absl::OkStatus();
  if (to == nullptr) return absl::InvalidArgumentError("cannot download to null");
  ABSL_ASSIGN_OR_RETURN(const Buffer staging, device_.AllocateHost(from.dtype, from.count));
  ABSL_RETURN_IF_ERROR(Copy(from, staging.view()));
  ABSL_RETURN_IF_ERROR(Synchronize());
  std::memcpy(to, staging.view().data, from.bytes());
  return absl::OkStatus();
}

absl::StatusOr<View> Stream::Scratch(DType dtype, int64_t count) {
  if (scratch_.view().bytes() / SizeOf(dtype) < count) {
    scratch_ = {};
    ABSL_ASSIGN_OR_RETURN(scratch_, device_.Allocate(dtype, count, Purpose::kWorkspace));
  }
  return View{scratch_.view().data, dtype, count};
}

}  // namespace shard8
