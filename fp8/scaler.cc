#include "fp8/scaler.h"

#include <cmath>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "fp8/kernels.h"
#include "fp8/slot_state.h"

namespace shard8::fp8 {
namespace {

constexpr int kRoles = 3;
constexpr int kMaxProducts = 1 << 20;
constexpr int64_t kRecordWords = sizeof(SlotRecord) / sizeof(uint32_t);
constexpr int64_t kCountWords = sizeof(SlotCounts) / sizeof(uint64_t);

absl::Status Check(int products, const Recipe& recipe) {
  if (products < 1 || products > kMaxProducts) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a scaler takes from 1 to %d products, not %d", kMaxProducts, products));
  }
  if (recipe.history < 1 || recipe.history > kMaxHistory) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the FP8 history must be from 1 to %d, not %d", kMaxHistory, recipe.history));
  }
  if (recipe.margin < -kMaxMargin || recipe.margin > kMaxMargin) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the FP8 margin must be from %d to %d, not %d", -kMaxMargin, kMaxMargin, recipe.margin));
  }
  if (!IsFp8(recipe.gradient_format)) {
    return absl::InvalidArgumentError("the FP8 gradient format must be e5m2 or e4m3");
  }
  return absl::OkStatus();
}

// Reduces this rank's `pending` values over the ranks, copies the result to `host`, and clears
// them.
absl::StatusOr<comm::Future> Synchronize(Stream& stream, comm::Communicator& ranks, View pending,
                                         comm::ReduceOp op, std::string_view label, View host) {
  ABSL_ASSIGN_OR_RETURN(comm::Future reduced, ranks.AllReduce(stream, pending, op, label));
  ABSL_RETURN_IF_ERROR(reduced.Wait(stream));
  ABSL_RETURN_IF_ERROR(stream.Copy(reduced.result(), host));
  ABSL_RETURN_IF_ERROR(stream.Zero(pending));
  return reduced;
}

double Share(uint64_t part, uint64_t whole) {
  return whole == 0 ? 0 : static_cast<double>(part) / static_cast<double>(whole);
}

}  // namespace

std::string_view Name(Role role) {
  if (role == Role::kInput) return "input";
  return role == Role::kWeight ? "weight" : "grad_output";
}

Scaler::Scaler(const Kernels& kernels, int products, const Recipe& recipe)
    : kernels_(kernels),
      products_(products),
      recipe_(recipe),
      has_history_(int64_t{kRoles} * products, recipe.start_at_one) {}

absl::StatusOr<std::unique_ptr<Scaler>> Scaler::Create(Stream& stream, int products,
                                                       const Recipe& recipe) {
  ABSL_RETURN_IF_ERROR(Check(products, recipe));
  ABSL_ASSIGN_OR_RETURN(const Kernels* kernels, KernelsFor(stream.device()));
  std::unique_ptr<Scaler> scaler(new Scaler(*kernels, products, recipe));
  ABSL_RETURN_IF_ERROR(scaler->Allocate(stream));
  return scaler;
}

absl::Status Scaler::Allocate(Stream& stream) {
  const auto zeroed = [&](View& view, DType dtype, int64_t count) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(Buffer buffer,
                          stream.device().Allocate(dtype, count, Purpose::kWorkspace));
    view = buffers_.emplace_back(std::move(buffer)).view();
    return stream.Zero(view);
  };
  const auto mirrored = [&](View& host, View original) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(Buffer buffer,
                          stream.device().AllocateHost(original.dtype, original.count));
    host = buffers_.emplace_back(std::move(buffer)).view();
    return stream.Copy(original, host);
  };
  const int64_t slots = int64_t{kRoles} * products_;
  ABSL_RETURN_IF_ERROR(zeroed(history_, DType::kU32, slots * recipe_.history));
  ABSL_RETURN_IF_ERROR(zeroed(cursors_, DType::kU32, slots));
  ABSL_RETURN_IF_ERROR(zeroed(scales_, DType::kF32, slots));
  ABSL_RETURN_IF_ERROR(zeroed(records_, DType::kU32, slots * kRecordWords));
  ABSL_RETURN_IF_ERROR(zeroed(counts_, DType::kU64, slots * kCountWords));
  ABSL_RETURN_IF_ERROR(zeroed(weight_amaxes_, DType::kU32, products_));
  ABSL_RETURN_IF_ERROR(zeroed(non_finite_, DType::kF32, 1));
  if (recipe_.start_at_one) {
    ABSL_RETURN_IF_ERROR(stream.Upload(std::vector<float>(slots, 1.0F).data(), scales_));
  }
  ABSL_RETURN_IF_ERROR(mirrored(host_scales_, scales_));
  ABSL_RETURN_IF_ERROR(mirrored(host_records_, records_));
  ABSL_RETURN_IF_ERROR(mirrored(host_counts_, counts_));
  return stream.Synchronize();
}

absl::StatusOr<int> Scaler::IndexOf(Slot slot) const {
  if (slot.product.value() < 0 || slot.product.value() >= products_) {
    return absl::InvalidArgumentError(
        absl::StrFormat("there is no FP8 product %v; the scaler has %d", slot.product, products_));
  }
  return static_cast<int>(slot.role) * products_ + slot.product.value();
}

float Scaler::Limit(Role role) const { return std::ldexp(MaxValue(format(role)), -recipe_.margin); }

ScaleSource Scaler::ScaleOf(int index, const uint32_t* amax) const {
  return {.scale = scales_.as<float>() + index,
          .amax = amax,
          .limit = Limit(static_cast<Role>(index / products_))};
}

absl::Status Scaler::Cast(Stream& stream, Slot slot, View source, const Tensor& to) {
  ABSL_ASSIGN_OR_RETURN(const int index, IndexOf(slot));
  if (to.bytes.dtype != format(slot.role)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the %s of FP8 product %v must be %s, not %s", Name(slot.role),
                        slot.product, Name(format(slot.role)), Name(to.bytes.dtype)));
  }
  ABSL_RETURN_IF_ERROR(PrepareCast(stream, source, to));
  if (!has_history_[index]) {
    ABSL_RETURN_IF_ERROR(kernels_.Amax(stream, source, &to.state->amax));
  }
  return kernels_.Cast(stream, {source, to, ScaleOf(index, &to.state->amax), recipe_.statistics});
}

absl::Status Scaler::CastWeightSlices(Stream& stream, comm::Communicator& ranks,
                                      absl::Span<const WeightSlice> slices, TensorState* states) {
  if (std::ssize(slices) != products_ || states == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrFormat("expected a weight slice and a state for each of %d products", products_));
  }
  const auto as_tensor = [&](int product) {
    const WeightSlice& slice = slices[product];
    return Tensor{
        .rows = 1, .cols = slice.master.count, .bytes = slice.bytes, .state = states + product};
  };
  auto* amaxes = weight_amaxes_.as<uint32_t>();
  bool measured = false;
  for (int product = 0; product < products_; ++product) {
    ABSL_RETURN_IF_ERROR(PrepareCast(stream, slices[product].master, as_tensor(product)));
    if (has_history_[products_ + product]) continue;
    if (!std::exchange(measured, true)) {
      ABSL_RETURN_IF_ERROR(stream.Zero(weight_amaxes_));
    }
    ABSL_RETURN_IF_ERROR(kernels_.Amax(stream, slices[product].master, amaxes + product));
  }
  if (measured) {
    ABSL_ASSIGN_OR_RETURN(comm::Future whole,
                          ranks.AllReduceInPlace(stream, weight_amaxes_, comm::ReduceOp::kMax,
                                                 "first weight amaxes"));
    ABSL_RETURN_IF_ERROR(whole.Wait(stream));
  }
  for (int product = 0; product < products_; ++product) {
    ABSL_RETURN_IF_ERROR(kernels_.Cast(
        stream, {slices[product].master, as_tensor(product),
                 ScaleOf(products_ + product, amaxes + product), recipe_.statistics}));
  }
  return absl::OkStatus();
}

absl::Status Scaler::RecordRange(Stream& stream, int first, int count, const TensorState* states) {
  if (states == nullptr) return absl::InvalidArgumentError("the FP8 tensor has no state to record");
  return kernels_.Record(stream, states, count, records_.as<SlotRecord>() + first,
                         recipe_.statistics ? counts_.as<SlotCounts>() + first : nullptr);
}

absl::Status Scaler::Record(Stream& stream, Slot slot, const Tensor& tensor) {
  ABSL_ASSIGN_OR_RETURN(const int index, IndexOf(slot));
  return RecordRange(stream, index, 1, tensor.state);
}

absl::Status Scaler::RecordWeightSlices(Stream& stream, const TensorState* states) {
  return RecordRange(stream, products_, products_, states);
}

absl::Status Scaler::Update(Stream& stream, comm::Communicator& ranks, Half half) {
  const int first = half == Half::kBackward ? 2 * products_ : 0;
  const int count = (half == Half::kForward ? 2 : kRoles) * products_ - first;
  const auto part = [&](View all, int64_t words) {
    return all.Slice(first * words, count * words);
  };

  ABSL_ASSIGN_OR_RETURN(
      const comm::Future records,
      Synchronize(stream, ranks, part(records_, kRecordWords), comm::ReduceOp::kMax, "amaxes",
                  part(host_records_, kRecordWords)));
  ABSL_RETURN_IF_ERROR(stream.Zero(non_finite_));
  ABSL_RETURN_IF_ERROR(kernels_.Update(stream, {.records = records.result().as<SlotRecord>(),
                                                .first = first,
                                                .count = count,
                                                .products = products_,
                                                .history = history_.as<uint32_t>(),
                                                .cursors = cursors_.as<uint32_t>(),
                                                .length = recipe_.history,
                                                .forward_limit = Limit(Role::kInput),
                                                .gradient_limit = Limit(Role::kGradient),
                                                .scales = scales_.as<float>(),
                                                .non_finite = non_finite_.as<float>()}));
  ABSL_RETURN_IF_ERROR(stream.Copy(scales_, host_scales_));
  if (!recipe_.statistics) return absl::OkStatus();
  return Synchronize(stream, ranks, part(counts_, kCountWords), comm::ReduceOp::kSum,
                     "FP8 statistics", part(host_counts_, kCountWords))
      .status();
}

std::vector<SlotReport> Scaler::ReadReport() {
  const auto* records = host_records_.as<const SlotRecord>();
  std::vector<SlotReport> reports;
  reports.reserve(has_history_.size());
  for (int index = 0; index < kRoles * products_; ++index) {
    const SlotRecord& record = records[index];
    const SlotCounts& counts = host_counts_.as<const SlotCounts>()[index];
    const float next_scale = host_scales_.as<const float>()[index];
    has_history_[index] = next_scale > 0;
    const auto role = static_cast<Role>(index / products_);
    reports.push_back({.slot = {ProductId(index % products_), role},
                       .format = format(role),
                       .ran = Ran(records, index, products_),
                       .amax = FromBits(record.amax),
                       .scale_min = FromBits(~record.inverted_scale_min),
                       .scale_max = FromBits(record.scale_max),
                       .saturated = Share(counts.saturated, counts.elements),
                       .underflowed = Share(counts.underflowed, counts.elements),
                       .next_scale = next_scale});
  }
  return reports;
}

}  // namespace shard8::fp8
