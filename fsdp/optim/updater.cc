#include "fsdp/optim/updater.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "device/split_mix.h"

namespace shard8::fsdp {
namespace {

// With this, Muon's updates have about the root mean square of AdamW's.
constexpr double kAdamWMagnitude = 0.2;

float AsFloat(double value) { return static_cast<float>(value); }

DType MomentType(OptimizerState state) {
  if (state == OptimizerState::k8Bit) return DType::kU8;
  return state == OptimizerState::kBF16 ? DType::kBF16 : DType::kF32;
}

// Only AdamW's parameters have squares.
int64_t SquareCount(const Layout& layout, absl::Span<const int> matrix_groups) {
  if (matrix_groups.empty()) return layout.gradient_count;
  std::vector<int> params;
  for (int param = 0; param < layout.param_count; ++param) {
    const ParamSpec& spec = layout.PlaceOf(param).spec;
    if (spec.trainable && !TakesMuon(spec, matrix_groups)) params.push_back(param);
  }
  return layout.RoomForSlices(params);
}

int64_t LongestTrainedSlice(const Layout& layout) {
  int64_t longest = 0;
  for (const UnitLayout& unit : layout.units) {
    for (const ParamLayout& param : unit.params) {
      const FlatLayout& flat = unit.flats[param.flat];
      if (flat.trainable) longest = std::max(longest, std::min(param.count, flat.shard_count));
    }
  }
  return longest;
}

StateTensor MomentTensor(int param, std::string name, const Stored& moments, bool is_signed) {
  using enum StateTensor::Kind;
  StateTensor tensor = {param, std::move(name), moments.values, kSharded, moments.bases};
  if (moments.values.dtype == DType::kBF16) tensor.kind = kNarrowBF16;
  if (moments.values.dtype == DType::kU8) tensor.kind = is_signed ? kNarrowSigned : kNarrowUnsigned;
  return tensor;
}

}  // namespace

Updater::Updater(Runtime& runtime, MuonOptions options, BufferArena& arena)
    : runtime_(runtime),
      options_(std::move(options)),
      orthogonalizer_(runtime.layout(), options_.matrix_groups, arena) {
  const Layout& layout = runtime.layout();
  means_ = NewMoments(layout.gradient_count, arena);
  squares_ = NewMoments(SquareCount(layout, options_.matrix_groups), arena);
  if (runtime.options().offload == Offload::kNone) return;
  const DType moments = MomentType(runtime.options().optimizer_state);
  streamer_.emplace(absl::Span<const DType>({runtime.options().master_dtype, moments, moments}),
                    LongestTrainedSlice(layout), arena);
}

Stored Updater::NewMoments(int64_t count, BufferArena& arena) const {
  const auto take = [&](DType dtype, int64_t length) {
    return runtime_.options().offload == Offload::kNone
               ? arena.New(dtype, length, Purpose::kOptimizerState)
               : arena.NewOnHost(dtype, length, Purpose::kOptimizerState);
  };
  const DType dtype = MomentType(runtime_.options().optimizer_state);
  return {take(dtype, count), take(DType::kU8, dtype == DType::kU8 ? Stored::BaseBytes(count) : 0)};
}

absl::Status Updater::Start(BufferArena arena) {
  Device& device = runtime_.mesh().shard->device();
  ABSL_ASSIGN_OR_RETURN(kernels_, OptimizerKernelsFor(device));
  ABSL_ASSIGN_OR_RETURN(const auto stream, device.CreateStream());
  ABSL_ASSIGN_OR_RETURN(buffers_, std::move(arena).TakeZeroed(*stream));
  ABSL_RETURN_IF_ERROR(streamer_ ? streamer_->Start(device) : absl::OkStatus());
  // No flat is aligned to less.
  const int64_t alignment = means_.bases.empty() ? kAlignment / SizeOf(DType::kF32) : kMomentBlock;
  int64_t means = 0, squares = 0;
  states_.reserve(runtime_.layout().param_count);
  for (const ParamShard& param : runtime_.store().params()) {
    const bool muon = TakesMuon(*param.spec, options_.matrix_groups);
    states_.push_back({muon, means, squares});
    means += RoundUp(param.gradients.count, alignment);
    squares += muon ? 0 : RoundUp(param.gradients.count, alignment);
  }
  return stream->Synchronize();
}

Stored Updater::TensorOf(int param, Tensor tensor) const {
  const ParamState& state = states_[param];
  const ParamShard& shard = runtime_.store().params()[param];
  Stored stored = tensor == kWeights ? Stored{shard.weights}
                  : tensor == kMeans ? means_.Slice(state.first_mean, shard.weights.count)
                                     : squares_.Slice(state.first_square, shard.weights.count);
  if (stored.values.dtype == DType::kF32) return stored;
  // The complement keeps these numbers apart from those of the initial weights.
  const uint64_t seed = SeedOfName(~runtime_.options().rounding_seed, shard.spec->name);
  stored.dither = fp8::Dither::WithKey(SplitMix(SplitMix(seed, state.steps), tensor));
  const Cut cut = runtime_.layout().PlaceOf(param).cut();
  stored.dither.offset += static_cast<uint32_t>(cut.ToRowMajor(shard.offset));
  if (cut.run >= Stored::kRunMultiple) {
    stored.runs = {static_cast<uint32_t>(shard.offset % cut.run / Stored::kRunMultiple),
                   static_cast<uint32_t>(cut.run / Stored::kRunMultiple),
                   static_cast<uint32_t>((cut.parts - 1) * cut.run)};
  }
  return stored;
}

template <Updater::Tensor kFirst, Updater::Tensor... kOthers, typename Update>
absl::Status Updater::Visit(Stream& stream, int param, const Update& update) {
  const std::array slices = {TensorOf(param, kFirst), TensorOf(param, kOthers)...};
  if (!streamer_) return slices.front().values.empty() ? absl::OkStatus() : update(0, slices);
  return streamer_->Pass(stream, slices, [&](int64_t first, absl::Span<const Stored> pieces) {
    absl::Status status = update(first, pieces);
    if (!status.ok() || kFirst != kWeights) return status;
    return runtime_.store().CastAhead(stream, param, first, pieces.front().values);
  });
}

absl::Status Updater::StepAdamW(Stream& stream, int param, double lr, float clip) {
  const AdamWOptions& adamw = options_.adamw;
  if (const int64_t steps = states_[param].steps; corrections_.steps != steps) {
    const auto power = static_cast<double>(steps);
    corrections_ = {steps, 1 - std::pow(adamw.beta1, power),
                    std::sqrt(1 - std::pow(adamw.beta2, power))};
  }
  const ParamShard& shard = runtime_.store().params()[param];
  const AdamWOptions::Group& group = adamw.groups[shard.spec->group];
  const double rate = lr * group.lr_factor;
  return Visit<kWeights, kMeans, kSquares>(
      stream, param, [&](int64_t first, absl::Span<const Stored> pieces) {
        return kernels_->AdamW(stream, {.weights = pieces[0],
                                        .means = pieces[1],
                                        .squares = pieces[2],
                                        .gradients = shard.gradients.as<float>() + first,
                                        .gradient_scale = clip,
                                        .one_minus_beta1 = AsFloat(1 - adamw.beta1),
                                        .beta2 = AsFloat(adamw.beta2),
                                        .one_minus_beta2 = AsFloat(1 - adamw.beta2),
                                        .decay = AsFloat(1 - rate * group.weight_decay),
                                        .step_size = AsFloat(rate / corrections_.mean),
                                        .square_correction = AsFloat(1 / corrections_.root_square),
                                        .epsilon = AsFloat(adamw.epsilon)});
      });
}

absl::Status Updater::StepMomentum(Stream& stream, int param, float clip, View update) {
  const ParamShard& shard = runtime_.store().params()[param];
  return Visit<kMeans>(stream, param, [&](int64_t first, absl::Span<const Stored> pieces) {
    return kernels_->Momentum(stream, {.means = pieces[0],
                                       .gradients = shard.gradients.as<float>() + first,
                                       .update = update.Slice(first, pieces[0].values.count),
                                       .gradient_scale = clip,
                                       .beta = AsFloat(options_.momentum),
                                       .one_minus_beta = AsFloat(1 - options_.momentum)});
  });
}

absl::Status Updater::Descend(Stream& stream, int param, double lr, View update) {
  const ParamSpec& spec = *runtime_.store().params()[param].spec;
  const AdamWOptions::Group& group = options_.adamw.groups[spec.group];
  const double rate = lr * group.lr_factor;
  const double factor =
      kAdamWMagnitude * std::sqrt(static_cast<double>(std::ranges::max(spec.shape)));
  return Visit<kWeights>(stream, param, [&](int64_t first, absl::Span<const Stored> pieces) {
    return kernels_->Descend(stream, {.weights = pieces[0],
                                      .update = update.Slice(first, pieces[0].values.count),
                                      .decay = AsFloat(1 - rate * group.weight_decay),
                                      .step_size = AsFloat(rate * factor)});
  });
}

absl::Status Updater::Step(Stream& stream, double lr) {
  const StepResult& result = runtime_.last_step();
  const double clip_norm = options_.adamw.clip_norm;
  const float clip = clip_norm > 0 ? result.ClipFactor(AsFloat(clip_norm)) : 1;
  ABSL_RETURN_IF_ERROR(streamer_ ? streamer_->Begin(stream) : absl::OkStatus());
  for (int i = 0; i < std::ssize(states_); ++i) {
    if (!result.used[i]) continue;
    ++states_[i].steps;
    ABSL_RETURN_IF_ERROR(states_[i].muon ? absl::OkStatus() : StepAdamW(stream, i, lr, clip));
  }
  ABSL_RETURN_IF_ERROR(orthogonalizer_.Run(
      stream, runtime_.groups(), result.used,
      [&](int param, View update) { return StepMomentum(stream, param, clip, update); },
      [&](int param, View update) { return Descend(stream, param, lr, update); }));
  return streamer_ ? streamer_->End(stream) : absl::OkStatus();
}

std::vector<StateTensor> Updater::State() {
  std::vector<StateTensor> tensors;
  for (int i = 0; i < std::ssize(states_); ++i) {
    if (!runtime_.store().params()[i].spec->trainable) continue;
    ParamState& state = states_[i];
    tensors.push_back(MomentTensor(i, state.muon ? "muon.momentum_buffer" : "adamw.exp_avg",
                                   TensorOf(i, kMeans), /*is_signed=*/true));
    if (!state.muon) {
      tensors.push_back(
          MomentTensor(i, "adamw.exp_avg_sq", TensorOf(i, kSquares), /*is_signed=*/false));
    }
    tensors.push_back({i,
                       state.muon ? "muon.step" : "adamw.step",
                       {&state.steps, DType::kU64, 1},
                       StateTensor::Kind::kWholeOnHost});
  }
  return tensors;
}

}  // namespace shard8::fsdp
