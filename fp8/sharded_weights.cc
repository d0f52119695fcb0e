#include "fp8/sharded_weights.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "fp8/kernels.h"

namespace shard8::fp8 {
namespace {

constexpr int64_t kStateBytes = sizeof(TensorState);

// Floats, for both orientations. Each has a multiple of 4, which keeps the next one aligned.
int64_t BlockScaleCount(const WeightSlice& slice, const Tensor& whole) {
  if (!slice.held || whole.scale_mode != ScaleMode::kBlock128) return 0;
  return whole.layout().count() + whole.transposed_layout().count();
}

// Whether the parts of a weight share a scale that no rank's shard is cast with.
bool CastsPartsAlike(const WeightSlice& slice, const Recipe& recipe) {
  const ScaleMode mode = recipe.scale_mode(Role::kWeight);
  return slice.parts > 1 && !recipe.gathers_fp8() && recipe.casts(Role::kWeight) &&
         (mode == ScaleMode::kTensor || mode == ScaleMode::kVector16);
}

// Where the amaxes of a part start among those of its weight, and how many the weight has.
std::pair<int64_t, int64_t> AmaxRange(const WeightSlice& slice, const Tensor& whole) {
  if (whole.scale_mode != ScaleMode::kBlock128) return {0, 1};
  return {slice.part * whole.layout().count(), slice.parts * whole.layout().count()};
}

absl::Status Check(const Product& product, const WeightSlice& slice) {
  ABSL_RETURN_IF_ERROR(CheckShape(DType::kE4M3, slice.rows, slice.cols));
  const int64_t count = slice.master.count;
  const bool is_wide = slice.master.dtype == DType::kF32 || slice.master.dtype == DType::kBF16;
  if (!product.recipe.gathers_fp8() ||
      (is_wide && slice.bytes.dtype == DType::kE4M3 && count >= 0 && slice.bytes.count == count &&
       slice.offset >= 0 && slice.offset <= slice.rows * slice.cols - count)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "the slice of \"%s\" needs as many fp32 or bf16 values as e4m3 bytes, all within [%d, %d]",
      product.name, slice.rows, slice.cols));
}

}  // namespace

ShardedWeights::ShardedWeights(Scaler& scaler, absl::Span<const WeightSlice> slices,
                               BufferArena& arena)
    : scaler_(scaler) {
  int64_t amax_count = 0;
  int64_t whole_count = 0;
  int64_t scale_count = 0;
  for (size_t i = 0; i < slices.size(); ++i) {
    const Recipe& recipe = scaler.products()[i].recipe;
    const Tensor whole = {.rows = slices[i].rows,
                          .cols = slices[i].cols,
                          .scale_mode = recipe.scale_mode(Role::kWeight)};
    weights_.push_back({slices[i], whole});
    if (recipe.gathers_fp8()) amax_count += AmaxRange(slices[i], whole).second;
    if (CastsPartsAlike(slices[i], recipe)) ++whole_count;
    scale_count += BlockScaleCount(slices[i], whole);
  }
  states_ = arena.New(DType::kU8, std::ssize(slices) * kStateBytes, Purpose::kCastShards);
  amaxes_ = arena.New(DType::kU32, amax_count + whole_count, Purpose::kCastShards);
  whole_amaxes_ = arena.New(DType::kU32, whole_count, Purpose::kCastShards);
  scales_ = arena.New(DType::kF32, scale_count, Purpose::kCastShards);
}

int64_t ShardedWeights::Plan(absl::Span<const std::vector<Product>> phases,
                             const ScalerOptions& options, absl::Span<const WeightSlice> slices,
                             BufferArena& arena) {
  int64_t records = 0, counts = 0;
  for (const std::vector<Product>& products : phases) {
    Scaler scaler(products, options);
    scaler.Request(arena);
    const ShardedWeights weights(scaler, slices, arena);
    const int64_t slots = std::ssize(kRoles) * scaler.product_count();
    records = slots * int64_t{sizeof(SlotRecord)};
    if (scaler.options_.statistics) counts = slots * int64_t{sizeof(SlotCounts)};
  }
  // The results of an update's functional all-reduces.
  arena.Count(records);
  arena.Count(counts);
  return records + counts;
}

absl::StatusOr<std::unique_ptr<ShardedWeights>> ShardedWeights::Create(
    Stream& stream, Scaler& scaler, absl::Span<const WeightSlice> slices) {
  if (slices.size() != scaler.products().size()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "expected a weight slice for each of %d products", scaler.products().size()));
  }
  for (size_t i = 0; i < slices.size(); ++i) {
    ABSL_RETURN_IF_ERROR(Check(scaler.products()[i], slices[i]));
  }
  BufferArena arena(&stream.device());
  std::unique_ptr<ShardedWeights> weights(new ShardedWeights(scaler, slices, arena));
  ABSL_ASSIGN_OR_RETURN(weights->buffers_, std::move(arena).TakeZeroed(stream));
  weights->PlaceScales();
  ABSL_RETURN_IF_ERROR(stream.Synchronize());
  return weights;
}

void ShardedWeights::PlaceScales() {
  auto* amaxes = amaxes_.as<uint32_t>();
  auto* scales = scales_.as<float>();
  int64_t wholes = 0;
  const auto take_scales = [&](const ScaleLayout& layout) {
    return View{std::exchange(scales, scales + layout.count()), DType::kF32, layout.count()};
  };
  for (size_t i = 0; i < weights_.size(); ++i) {
    Tensor& whole = weights_[i].whole;
    whole.state = states_.as<TensorState>() + i;
    const Recipe& recipe = scaler_.products()[i].recipe;
    const bool alike = CastsPartsAlike(weights_[i].slice, recipe);
    if (alike) weights_[i].whole_amax = whole_amaxes_.Slice(wholes++, 1);
    if (alike || recipe.gathers_fp8()) {
      const auto [first, count] = AmaxRange(weights_[i].slice, whole);
      weights_[i].amaxes = std::exchange(amaxes, amaxes + count) + first;
    }
    if (BlockScaleCount(weights_[i].slice, whole) == 0) continue;
    whole.block_scales = take_scales(whole.layout());
    whole.transposed_block_scales = take_scales(whole.transposed_layout());
  }
}

absl::Status ShardedWeights::SettleAmaxes(Stream& stream, comm::Communicator& ranks,
                                          absl::Span<const int> stale) {
  const Kernels& kernels = *scaler_.kernels_;
  std::vector<int> unsettled;
  std::ranges::copy_if(stale, std::back_inserter(unsettled),
                       [&](int i) { return !CastsInPieces(i); });
  if (unsettled.empty()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(stream.Zero(amaxes_));
  for (const int i : unsettled) {
    const auto& [slice, whole, amaxes, whole_amax] = weights_[i];
    if (!slice.held) continue;
    ABSL_RETURN_IF_ERROR(
        whole.scale_mode == ScaleMode::kBlock128
            ? kernels.SquareAmaxes(stream, slice.master, slice.offset, whole.layout(), amaxes)
            : kernels.Amax(stream, whole_amax.empty() ? slice.master : slice.wide, amaxes));
  }
  ABSL_ASSIGN_OR_RETURN(
      comm::Future settled,
      ranks.AllReduceInPlace(stream, amaxes_, comm::ReduceOp::kMax, "weight amaxes"));
  ABSL_RETURN_IF_ERROR(settled.Wait(stream));
  // The next call clears `amaxes_`, even if this weight has not changed by then.
  for (const int i : unsettled) {
    const View kept = weights_[i].whole_amax;
    ABSL_RETURN_IF_ERROR(stream.Copy({weights_[i].amaxes, kept.dtype, kept.count}, kept));
  }
  return absl::OkStatus();
}

absl::Status ShardedWeights::ClearStates(Stream& stream, int first, int count) const {
  return stream.Zero(states_.Slice(first * kStateBytes, count * kStateBytes));
}

absl::Status ShardedWeights::CastRun(Stream& stream, int weight, int64_t first,
                                     View masters) const {
  const auto& [slice, whole, amaxes, whole_amax] = weights_[weight];
  if (amaxes == nullptr || !whole_amax.empty() || !slice.held) return absl::OkStatus();
  CastArgs args = {scaler_.TargetOf(scaler_.product_count() + weight, whole, amaxes), masters};
  args.to.bytes = slice.bytes.Slice(first, masters.count);
  return whole.scale_mode == ScaleMode::kTensor
             ? scaler_.kernels_->Cast(stream, args)
             : scaler_.kernels_->CastSquares(stream, args, slice.offset + first);
}

absl::Status ShardedWeights::Cast(Stream& stream, comm::Communicator& ranks,
                                  absl::Span<const int> stale) {
  // One call clears each run of neighbouring states.
  for (size_t first = 0, end = 1; end <= stale.size(); ++end) {
    if (end < stale.size() && stale[end] == stale[end - 1] + 1) continue;
    ABSL_RETURN_IF_ERROR(ClearStates(stream, stale[first], stale[end - 1] - stale[first] + 1));
    first = end;
  }
  ABSL_RETURN_IF_ERROR(SettleAmaxes(stream, ranks, stale));
  for (const int i : stale) ABSL_RETURN_IF_ERROR(CastRun(stream, i, 0, weights_[i].slice.master));
  return absl::OkStatus();
}

bool ShardedWeights::CastsInPieces(int weight) const {
  return weights_[weight].amaxes == nullptr || !scaler_.NeedsAmax(scaler_.product_count() + weight);
}

absl::Status ShardedWeights::CastPiece(Stream& stream, int weight, int64_t first, View masters) {
  ABSL_RETURN_IF_ERROR(first == 0 ? ClearStates(stream, weight, 1) : absl::OkStatus());
  return CastRun(stream, weight, first, masters);
}

absl::Status ShardedWeights::CastGathered(Stream& stream, ProductId product, View gathered,
                                          const Tensor& to, bool first) {
  const int weight = product.value();
  ABSL_RETURN_IF_ERROR(first ? ClearState(stream, to) : absl::OkStatus());
  return scaler_.CastPart(stream, {product, Role::kWeight}, gathered,
                          scaler_.TargetOf(scaler_.product_count() + weight, to, &to.state->amax),
                          weights_[weight].whole_amax);
}

absl::Status ShardedWeights::Record(Stream& stream) {
  const int products = scaler_.product_count();
  return scaler_.RecordRange(stream, products, products, states_.as<TensorState>());
}

}  // namespace shard8::fp8
