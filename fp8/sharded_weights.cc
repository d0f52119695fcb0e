#include "fp8/sharded_weights.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "fp8/kernels.h"

namespace shard8::fp8 {
namespace {

Tensor WholeOf(const Recipe& recipe, int64_t rows, int64_t cols) {
  return {.rows = rows, .cols = cols, .scale_mode = recipe.scale_mode(Role::kWeight)};
}

// Floats, for both orientations. Each has a multiple of 4, which keeps the next one aligned.
int64_t BlockScaleCount(const Tensor& whole) {
  if (whole.scale_mode != ScaleMode::kBlock128) return 0;
  return whole.layout().count() + whole.transposed_layout().count();
}

absl::Status Check(const Product& product, const WeightSlice& slice) {
  ABSL_RETURN_IF_ERROR(CheckShape(DType::kE4M3, slice.rows, slice.cols));
  const int64_t count = slice.master.count;
  if (!product.recipe.gathers_fp8() ||
      (slice.master.dtype == DType::kF32 && slice.bytes.dtype == DType::kE4M3 && count >= 0 &&
       slice.bytes.count == count && slice.offset >= 0 &&
       slice.offset <= slice.rows * slice.cols - count)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "the slice of \"%s\" needs as many fp32 values as e4m3 bytes, all within [%d, %d]",
      product.name, slice.rows, slice.cols));
}

}  // namespace

int64_t ShardedWeights::BytesFor(const Recipe& recipe, int64_t rows, int64_t cols) {
  if (!recipe.gathers_fp8()) return 0;
  const Tensor whole = WholeOf(recipe, rows, cols);
  return (whole.layout().count() + BlockScaleCount(whole)) * SizeOf(DType::kF32);
}

absl::StatusOr<std::unique_ptr<ShardedWeights>> ShardedWeights::Create(
    Stream& stream, Scaler& scaler, absl::Span<const WeightSlice> slices) {
  if (slices.size() != scaler.products().size()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "expected a weight slice for each of %d products", scaler.products().size()));
  }
  std::unique_ptr<ShardedWeights> weights(new ShardedWeights(scaler));
  for (size_t i = 0; i < slices.size(); ++i) {
    const Product& product = scaler.products()[i];
    ABSL_RETURN_IF_ERROR(Check(product, slices[i]));
    weights->weights_.push_back(
        {slices[i], WholeOf(product.recipe, slices[i].rows, slices[i].cols)});
  }
  ABSL_RETURN_IF_ERROR(weights->Allocate(stream));
  return weights;
}

absl::Status ShardedWeights::Allocate(Stream& stream) {
  const auto gathers_fp8 = [&](size_t i) { return scaler_.products()[i].recipe.gathers_fp8(); };
  int64_t amax_count = 0;
  int64_t scale_count = 0;
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (gathers_fp8(i)) amax_count += weights_[i].whole.layout().count();
    scale_count += BlockScaleCount(weights_[i].whole);
  }
  const auto zeroed = [&](Buffer& buffer, DType dtype, int64_t count) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(buffer, stream.device().Allocate(dtype, count, Purpose::kCastShards));
    return stream.Zero(buffer.view());
  };
  ABSL_RETURN_IF_ERROR(
      zeroed(states_, DType::kU8, std::ssize(weights_) * int64_t{sizeof(TensorState)}));
  ABSL_RETURN_IF_ERROR(zeroed(amaxes_, DType::kU32, amax_count));
  ABSL_RETURN_IF_ERROR(zeroed(scales_, DType::kF32, scale_count));

  auto* amaxes = amaxes_.view().as<uint32_t>();
  auto* scales = scales_.view().as<float>();
  const auto take_scales = [&](const ScaleLayout& layout) {
    return View{std::exchange(scales, scales + layout.count()), DType::kF32, layout.count()};
  };
  for (size_t i = 0; i < weights_.size(); ++i) {
    Tensor& whole = weights_[i].whole;
    whole.state = states_.view().as<TensorState>() + i;
    if (gathers_fp8(i)) weights_[i].amaxes = std::exchange(amaxes, amaxes + whole.layout().count());
    if (whole.scale_mode != ScaleMode::kBlock128) continue;
    whole.block_scales = take_scales(whole.layout());
    whole.transposed_block_scales = take_scales(whole.transposed_layout());
  }
  return stream.Synchronize();
}

absl::Status ShardedWeights::SettleAmaxes(Stream& stream, comm::Communicator& ranks) {
  const Kernels& kernels = scaler_.kernels_;
  const int products = scaler_.product_count();
  bool measured = false;
  for (int i = 0; i < products; ++i) {
    const auto& [slice, whole, amaxes] = weights_[i];
    if (amaxes == nullptr || !scaler_.NeedsAmax(products + i)) continue;
    if (!std::exchange(measured, true)) {
      ABSL_RETURN_IF_ERROR(stream.Zero(amaxes_.view()));
    }
    ABSL_RETURN_IF_ERROR(
        whole.scale_mode == ScaleMode::kTensor
            ? kernels.Amax(stream, slice.master, amaxes)
            : kernels.SquareAmaxes(stream, slice.master, slice.offset, whole.layout(), amaxes));
  }
  if (!measured) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(
      comm::Future settled,
      ranks.AllReduceInPlace(stream, amaxes_.view(), comm::ReduceOp::kMax, "weight amaxes"));
  return settled.Wait(stream);
}

absl::Status ShardedWeights::Cast(Stream& stream, comm::Communicator& ranks) {
  ABSL_RETURN_IF_ERROR(stream.Zero(states_.view()));
  ABSL_RETURN_IF_ERROR(SettleAmaxes(stream, ranks));
  const int products = scaler_.product_count();
  for (int i = 0; i < products; ++i) {
    const auto& [slice, whole, amaxes] = weights_[i];
    if (amaxes == nullptr) continue;
    CastArgs args = scaler_.ArgsFor(products + i, slice.master, whole, amaxes);
    args.to.bytes = slice.bytes;
    ABSL_RETURN_IF_ERROR(whole.scale_mode == ScaleMode::kTensor
                             ? scaler_.kernels_.Cast(stream, args)
                             : scaler_.kernels_.CastSquares(stream, args, slice.offset));
  }
  return absl::OkStatus();
}

absl::Status ShardedWeights::Record(Stream& stream) {
  const int products = scaler_.product_count();
  return scaler_.RecordRange(stream, products, products, states_.view().as<TensorState>());
}

}  // namespace shard8::fp8
