#include "fp8/scaler.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "device/arena.h"
#include "device/split_mix.h"
#include "device/within.h"
#include "fp8/host_slot.h"
#include "fp8/kernels.h"

namespace shard8::fp8 {
namespace {

constexpr size_t kMaxProducts = 1 << 20;
constexpr int64_t kRecordWords = sizeof(SlotRecord) / sizeof(uint32_t);
constexpr int64_t kCountWords = sizeof(SlotCounts) / sizeof(uint64_t);
// The bounds that `Fit` describes, and for how many more updates than not an amax must be past one.
constexpr double kFarAbove = 4;
constexpr double kFarBelow = 16;
constexpr int kLastingMisfits = 5;

absl::Status Check(absl::Span<const Product> products, const Device& device) {
  if (products.empty() || products.size() > kMaxProducts) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "a scaler takes from 1 to %d products, not %d", kMaxProducts, products.size()));
  }
  std::set<std::string_view> names;
  for (const Product& product : products) {
    if (!names.insert(product.name).second) {
      return absl::InvalidArgumentError(
          absl::StrFormat("two FP8 products are named \"%s\"", product.name));
    }
    ABSL_RETURN_IF_ERROR(
        Within(absl::StrFormat("\"%s\"", product.name), CheckRecipe(product.recipe, &device)));
  }
  return absl::OkStatus();
}

ScaleRule RuleOf(const Recipe& recipe, Role role) {
  const float limit = std::ldexp(MaxValue(recipe.format(role)), -recipe.options(role).margin);
  if (recipe.scaling == Scaling::kMxfp8) return {limit, ScaleRule::kE8M0};
  return {limit, recipe.power_of_two(role) ? ScaleRule::kPowerOfTwo : ScaleRule::kExact};
}

Fp4Options Fp4OptionsOf(const Recipe& recipe, Role role) {
  if (recipe.scaling == Scaling::kNvfp4) {
    return {.tiles = role == Role::kWeight && recipe.nvfp4.weight_tiles,
            .hadamard = role != Role::kWeight && recipe.nvfp4.hadamard};
  }
  // These carry into the exponent from a significand above 1.5, and from one of 1.75.
  if (recipe.scale_rounding == ScaleRounding::kRceil) return {.exponent_rounding = (1 << 22) - 1};
  return {.exponent_rounding = recipe.scale_rounding == ScaleRounding::kEven ? 1U << 21 : 0};
}

float HeadroomOf(const ScaleOptions& options) {
  return options.max_headroom.has_value() ? std::ldexp(1.0F, *options.max_headroom) : INFINITY;
}

Dither DitherFor(uint64_t seed, int64_t step, int microbatch, std::string_view product) {
  // By name, since a product's index depends on which others share its pipeline rank.
  const auto slot = static_cast<uint32_t>(absl::ComputeCrc32c(product));
  return Dither::WithKey(SplitMix(SplitMix(SplitMix(seed, step), microbatch), slot));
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

Scaler::Scaler(absl::Span<const Product> products, const ScalerOptions& options)
    : products_(products.begin(), products.end()), options_(options) {
  int64_t offset = 0;
  for (const Role role : kRoles) {
    for (int product = 0; product < product_count(); ++product) {
      const Recipe& recipe = products_[product].recipe;
      HostSlot& slot =
          slots_.emplace_back(Slot{ProductId(product), role}, &recipe,
                              SlotRule{RuleOf(recipe, role), offset, recipe.history(role),
                                       HeadroomOf(recipe.options(role))});
      slot.scale = slot.FirstScale();
      if (recipe.custom != nullptr && recipe.custom->needs_statistics()) needs_counts_ = true;
      offset += recipe.history(role);
    }
  }
  options_.statistics |= needs_counts_;
}

Scaler::~Scaler() = default;

absl::StatusOr<std::unique_ptr<Scaler>> Scaler::Create(Stream& stream,
                                                       absl::Span<const Product> products,
                                                       const ScalerOptions& options) {
  ABSL_RETURN_IF_ERROR(Check(products, stream.device()));
  std::unique_ptr<Scaler> scaler(new Scaler(products, options));
  ABSL_ASSIGN_OR_RETURN(scaler->kernels_, KernelsFor(stream.device()));
  ABSL_RETURN_IF_ERROR(scaler->Allocate(stream));
  return scaler;
}

void Scaler::Request(BufferArena& arena) {
  const auto take = [&](DType dtype, int64_t count) {
    return arena.New(dtype, count, Purpose::kWorkspace);
  };
  const int64_t slots = std::ssize(slots_);
  rules_ = take(DType::kU8, slots * int64_t{sizeof(SlotRule)});
  history_ = take(DType::kU32, slots_.back().rule.offset + slots_.back().rule.length);
  cursors_ = take(DType::kU32, slots);
  scales_ = take(DType::kF32, slots);
  records_ = take(DType::kU32, slots * kRecordWords);
  counts_ = take(DType::kU64, options_.statistics ? slots * kCountWords : 0);
  non_finite_ = take(DType::kF32, 1);
}

absl::Status Scaler::Allocate(Stream& stream) {
  BufferArena arena(&stream.device());
  Request(arena);
  ABSL_ASSIGN_OR_RETURN(buffers_, std::move(arena).TakeZeroed(stream));
  const auto mirrored = [&](View& host, View original) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(Buffer buffer,
                          stream.device().AllocateHost(original.dtype, original.count));
    host = buffers_.emplace_back(std::move(buffer)).view();
    return stream.Copy(original, host);
  };
  std::vector<SlotRule> rules;
  std::vector<float> scales;
  for (const HostSlot& slot : slots_) {
    rules.push_back(slot.rule);
    scales.push_back(slot.scale);
  }
  ABSL_RETURN_IF_ERROR(stream.Upload(rules.data(), rules_));
  ABSL_RETURN_IF_ERROR(stream.Upload(scales.data(), scales_));
  ABSL_RETURN_IF_ERROR(mirrored(host_scales_, scales_));
  ABSL_RETURN_IF_ERROR(mirrored(host_records_, records_));
  ABSL_RETURN_IF_ERROR(mirrored(host_counts_, counts_));
  return stream.Synchronize();
}

absl::StatusOr<int> Scaler::IndexOf(Slot slot) const {
  if (slot.product.value() < 0 || slot.product.value() >= product_count()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "there is no FP8 product %v; the scaler has %d", slot.product, product_count()));
  }
  return static_cast<int>(slot.role) * product_count() + slot.product.value();
}

std::string Scaler::NameOf(int index) const {
  const Slot slot = slots_[index].slot;
  return absl::StrFormat("the %s of \"%s\"", Name(slot.role), products_[slot.product.value()].name);
}

bool Scaler::NeedsAmax(int index) const { return slots_[index].scale == 0; }

CastTarget Scaler::TargetOf(int index, const Tensor& to, const uint32_t* amax) const {
  const HostSlot& slot = slots_[index];
  const bool custom = slot.recipe->custom != nullptr;
  return {.to = to,
          .scale = {.given = custom ? slot.scale : 0,
                    .stored = custom ? nullptr : scales_.as<float>() + index,
                    .amax = amax,
                    .rule = slot.rule.scale},
          // A weight may be cast before the step that it counts in is known.
          .count = slot.slot.role == Role::kWeight ? options_.statistics : counting()};
}

absl::StatusOr<CastTarget> Scaler::CheckedTarget(Slot slot, const Tensor& to,
                                                 std::optional<int> microbatch) const {
  ABSL_ASSIGN_OR_RETURN(const int index, IndexOf(slot));
  const Recipe& recipe = *slots_[index].recipe;
  if (to.bytes.dtype != recipe.format(slot.role) || to.scale_mode != recipe.scale_mode(slot.role)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s must be %s, with the scale mode of the %s recipe", NameOf(index),
                        Name(recipe.format(slot.role)), Name(recipe.scaling)));
  }
  ABSL_RETURN_IF_ERROR(CheckDestination(to));
  CastTarget target = TargetOf(index, to, &to.state->amax);
  if (slot.role == Role::kGradOutput && recipe.rounds_stochastically()) {
    if (!microbatch.has_value()) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s is rounded stochastically, so its cast needs the microbatch", NameOf(index)));
    }
    target.dither =
        DitherFor(options_.seed, steps_, *microbatch, products_[slot.product.value()].name);
  }
  return target;
}

absl::Status Scaler::Cast(Stream& stream, Slot slot, View source, const Tensor& to,
                          std::optional<int> microbatch) {
  ABSL_ASSIGN_OR_RETURN(const CastTarget target, CheckedTarget(slot, to, microbatch));
  ABSL_RETURN_IF_ERROR(CheckSource(source, to));
  ABSL_RETURN_IF_ERROR(ClearState(stream, to));
  return CastPart(stream, slot, source, target, /*whole_amax=*/{});
}

absl::Status Scaler::CastPart(Stream& stream, Slot slot, View source, const CastTarget& target,
                              View whole_amax) {
  const Tensor& to = target.to;
  if (to.scale_mode != ScaleMode::kTensor) {
    const Recipe& recipe = products_[slot.product.value()].recipe;
    return CastByBlocks(*kernels_, stream, {target, source, Fp4OptionsOf(recipe, slot.role)},
                        whole_amax);
  }
  if (!KnowsScale(slot)) {
    ABSL_RETURN_IF_ERROR(whole_amax.empty()
                             ? kernels_->Amax(stream, source, &to.state->amax)
                             : stream.Copy(whole_amax, {&to.state->amax, DType::kU32, 1}));
  }
  return kernels_->Cast(stream, {target, source});
}

bool Scaler::KnowsScale(Slot slot) const {
  const absl::StatusOr<int> index = IndexOf(slot);
  return index.ok() && !NeedsAmax(*index);
}

absl::StatusOr<CastTarget> Scaler::PrepareCast(Stream& stream, Slot slot, const Tensor& to,
                                               const TargetOptions& options) {
  ABSL_ASSIGN_OR_RETURN(CastTarget target, CheckedTarget(slot, to, options.microbatch));
  if (!KnowsScale(slot)) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the scale of %s depends on its values; use Scaler::Cast unless Scaler::KnowsScale",
        NameOf(*IndexOf(slot))));
  }
  if (options.record_in.size() > CastTarget::kMaxSlots) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a cast is recorded in at most %d slots, not %d", CastTarget::kMaxSlots,
                        options.record_in.size()));
  }
  for (const Slot recorded : options.record_in) {
    ABSL_ASSIGN_OR_RETURN(const int index, IndexOf(recorded));
    if (to.rows == 0) continue;  // As in `Record`.
    if (counting()) target.counts[target.slots] = counts_.as<SlotCounts>() + index;
    target.records[target.slots++] = records_.as<SlotRecord>() + index;
  }
  if (target.slots > 0) target.count = counting();
  ABSL_RETURN_IF_ERROR(target.slots == 0 ? ClearState(stream, to) : absl::OkStatus());
  return target;
}

absl::Status Scaler::RecordRange(Stream& stream, int first, int count, const TensorState* states) {
  if (states == nullptr) return absl::InvalidArgumentError("the FP8 tensor has no state to record");
  return kernels_->Record(stream, states, count, records_.as<SlotRecord>() + first,
                          counting() ? counts_.as<SlotCounts>() + first : nullptr);
}

absl::Status Scaler::Record(Stream& stream, Slot slot, const Tensor& tensor) {
  ABSL_ASSIGN_OR_RETURN(const int index, IndexOf(slot));
  // If an input with no tokens counted as having run, its weight's history would move on.
  if (tensor.rows == 0 && tensor.state != nullptr) return absl::OkStatus();
  return RecordRange(stream, index, 1, tensor.state);
}

absl::Status Scaler::Update(Stream& stream, comm::Communicator& ranks, Direction direction) {
  const int first = direction == Direction::kBackward ? 2 * product_count() : 0;
  const int count = (direction == Direction::kForward ? 2 : 3) * product_count() - first;
  const auto part = [&](View all, int64_t words) {
    return all.Slice(first * words, count * words);
  };
  for (HostSlot& slot : absl::MakeSpan(slots_).subspan(first, count)) slot.unread_step = steps_ + 1;
  if (direction != Direction::kForward) ++steps_;
  loaded_.reset();

  ABSL_ASSIGN_OR_RETURN(
      const comm::Future records,
      Synchronize(stream, ranks, part(records_, kRecordWords), comm::ReduceOp::kMax, "amaxes",
                  part(host_records_, kRecordWords)));
  ABSL_RETURN_IF_ERROR(stream.Zero(non_finite_));
  ABSL_RETURN_IF_ERROR(kernels_->Update(stream, {.records = records.result().as<SlotRecord>(),
                                                 .count = count,
                                                 .products = product_count(),
                                                 .rules = rules_.as<SlotRule>() + first,
                                                 .history = history_.as<uint32_t>(),
                                                 .cursors = cursors_.as<uint32_t>() + first,
                                                 .scales = scales_.as<float>() + first,
                                                 .non_finite = non_finite_.as<float>()}));
  ABSL_RETURN_IF_ERROR(stream.Copy(scales_, host_scales_));
  if (!counting()) return absl::OkStatus();
  return Synchronize(stream, ranks, part(counts_, kCountWords), comm::ReduceOp::kSum,
                     "FP8 statistics", part(host_counts_, kCountWords))
      .status();
}

SlotReport Scaler::ReportOf(int index) const {
  const HostSlot& slot = slots_[index];
  const auto* records = host_records_.as<const SlotRecord>();
  const SlotRecord& record = records[index];
  SlotReport report = {
      .slot = slot.slot,
      .format = slot.recipe->format(slot.slot.role),
      .ran = Ran(records, index, product_count()),
      .amax = FromBits(record.amax),
      .scale_min = record.scale_max == 0 ? 0 : FromBits(~record.inverted_scale_min),
      .scale_max = FromBits(record.scale_max)};
  if (!counting()) return report;
  const SlotCounts& counts = host_counts_.as<const SlotCounts>()[index];
  report.saturated = Share(counts.saturated, counts.elements);
  report.underflowed = Share(counts.underflowed, counts.elements);
  const double snr = 10 * std::log10(counts.energy.Total() / counts.error.Total());
  if (std::isfinite(snr)) report.snr_db = snr;
  return report;
}

void Scaler::NoteFit(int index, const SlotReport& report) {
  HostSlot& slot = slots_[index];
  if (slot.recipe->is_fp4()) return;  // It has no option that could misplace a scale.
  // Unless scales are delayed, the amax got the scale that the rule gives for it.
  const float scale = slot.recipe->scaling == Scaling::kDelayed
                          ? report.scale_min
                          : slot.rule.scale.For(ToBits(report.amax));
  const double scaled = double{report.amax} * scale;
  int change = -std::clamp(slot.misfits, -1, 1);
  if (scaled > kFarAbove * MaxValue(report.format)) change = 1;
  if (scaled < kFarBelow * Dither::MinNormal(report.format)) change = -1;
  slot.misfits = std::clamp(slot.misfits + change, -kLastingMisfits, kLastingMisfits);
}

absl::Status Scaler::AskCustomRecipe(int index, int64_t step, const SlotReport& report) {
  HostSlot& slot = slots_[index];
  const CustomRecipe& custom = *slot.recipe->custom;
  // Counts that only a log asked for must not change the run.
  const bool counts = custom.needs_statistics();
  const float scale = custom.NextScale({.product = products_[slot.slot.product.value()].name,
                                        .role = slot.slot.role,
                                        .format = report.format,
                                        .step = step,
                                        .amax = report.amax,
                                        .scale = slot.custom_scale,
                                        .saturated = counts ? report.saturated : 0,
                                        .underflowed = counts ? report.underflowed : 0},
                                       slot.custom_state);
  if (!IsScale(scale)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the recipe \"%s\" gave %s a scale of %g for an amax of %g; it must be a positive normal "
        "float",
        custom.name(), NameOf(index), scale, report.amax));
  }
  slot.scale = slot.custom_scale = scale;
  return absl::OkStatus();
}

absl::StatusOr<std::vector<SlotReport>> Scaler::FinishUpdate() {
  std::vector<SlotReport> reports;
  reports.reserve(slots_.size());
  for (int index = 0; index < std::ssize(slots_); ++index) {
    HostSlot& slot = slots_[index];
    const bool custom = slot.recipe->custom != nullptr;
    SlotReport& report = reports.emplace_back(ReportOf(index));
    const int64_t step = std::exchange(slot.unread_step, 0);
    const bool has_new_amax = step > 0 && report.ran && IsUsable(ToBits(report.amax));
    if (has_new_amax) NoteFit(index, report);
    if (slot.misfits == kLastingMisfits) report.fit = Fit::kSaturated;
    if (slot.misfits == -kLastingMisfits) report.fit = Fit::kStarved;
    if (!custom) {
      slot.scale = host_scales_.as<const float>()[index];
    } else if (has_new_amax) {
      ABSL_RETURN_IF_ERROR(AskCustomRecipe(index, step, report));
    }
    report.next_scale = slot.scale;
  }
  return reports;
}

}  // namespace shard8::fp8
