#include "models/linear.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "fp8/linear.h"

namespace shard8::models {
namespace {

using fp8::Role;

// Room for casts of layers' inputs or output gradients, in either orientation.
struct CastSize {
  void Fit(const fsdp::ParamSpec& weight, const fp8::Recipe& recipe, Role role, int64_t tokens) {
    const fp8::Tensor shape = {.rows = tokens,
                               .cols = weight.shape[role == Role::kInput ? 1 : 0],
                               .scale_mode = recipe.scale_mode(role)};
    bytes = std::max(bytes, ElementsFor(recipe.format(role), shape.padded_rows() * shape.cols));
    if (shape.scale_mode == ScaleMode::kTensor) return;
    for (const ScaleLayout& layout : {shape.layout(), shape.transposed_layout()}) {
      scale_bytes = std::max(scale_bytes, layout.count() * SizeOf(layout.dtype()));
    }
  }

  int64_t bytes = 0;
  int64_t scale_bytes = 0;
};

// Gives `memory` a transpose and a state of its own.
fp8::Tensor WithOwnTranspose(fp8::Tensor memory, CastSize size, Workspace& space) {
  memory.transposed = space.New(DType::kE4M3, size.bytes);
  memory.transposed_block_scales = space.New(DType::kU8, size.scale_bytes);
  memory.state = space.New(DType::kU8, sizeof(fp8::TensorState)).as<fp8::TensorState>();
  return memory;
}

bool CastInputAlike(const fsdp::ParamSpec& a, const fsdp::ParamSpec& b) {
  return std::ranges::equal(a.recipes(), b.recipes(), &fp8::Recipe::CastsInputLike);
}

// Which products of a layer are not quantised in this pass.
fp8::Bf16Products WideProducts(const fsdp::Fp8Weight& weight) {
  return weight.scaler == nullptr ? fp8::Bf16Products::All() : weight.recipe().bf16;
}

fp8::Tensor Shaped(fp8::Tensor memory, const fsdp::Fp8Weight& weight, Role role, int64_t tokens) {
  memory.rows = tokens;
  memory.cols = role == Role::kInput ? weight.tensor.cols : weight.tensor.rows;
  memory.bytes.dtype = memory.transposed.dtype = weight.recipe().format(role);
  memory.scale_mode = weight.recipe().scale_mode(role);
  memory.block_scales = memory.block_scales.Reinterpret(memory.layout().dtype());
  memory.transposed_block_scales =
      memory.transposed_block_scales.Reinterpret(memory.layout().dtype());
  if (weight.recipe().bf16.weight_gradient || memory.transposed.empty()) memory.transposed = {};
  return memory;
}

SharedRows RowsOf(const fsdp::UnitSpec& unit, absl::Span<const std::string_view> layers,
                  int64_t max_tokens) {
  SharedRows::Widths widths;
  for (const std::string_view name : layers) {
    widths.push_back(unit.params.at(FindParam(unit, name)).shape[0]);
  }
  return {widths, max_tokens, CanJoin(unit, layers)};
}

// A layer's place among those that share its input.
size_t PlaceInGroup(const fsdp::UnitSpec& unit, int param) {
  for (const absl::Span<const std::string_view> group :
       {absl::MakeConstSpan(kQkvLayers), absl::MakeConstSpan(kGateAndUpLayers)}) {
    for (size_t i = 0; i < group.size(); ++i) {
      if (FindParam(unit, group[i]) == param) return i;
    }
  }
  return 0;
}

}  // namespace

decltype(Workspace::temporary_casts) NewTemporaryCasts(Workspace& space,
                                                       absl::Span<const fsdp::UnitSpec> units) {
  decltype(Workspace::temporary_casts) casts;
  std::array<CastSize, casts.size()> sizes;
  for (const fsdp::UnitSpec& unit : units) {
    const bool is_head = &unit == &units.front() || &unit == &units.back();
    const int64_t tokens = is_head ? space.head_tokens : space.max_tokens;
    for (int param = 0; param < std::ssize(unit.params); ++param) {
      const fsdp::ParamSpec& weight = unit.params[param];
      for (const fp8::Recipe& recipe : weight.recipes()) {
        if (!recipe.quantizes()) continue;
        const bool apart = space.fuses_casts && recipe.scaling == fp8::Scaling::kDelayed;
        sizes[0].Fit(weight, recipe, Role::kInput, tokens);
        sizes[apart ? PlaceInGroup(unit, param) : 0].Fit(weight, recipe, Role::kGradOutput, tokens);
      }
    }
  }
  for (size_t i = 0; i < casts.size(); ++i) {
    if (sizes[i].bytes == 0) continue;
    casts[i] = WithOwnTranspose({.bytes = space.New(DType::kE4M3, sizes[i].bytes),
                                 .block_scales = space.New(DType::kU8, sizes[i].scale_bytes)},
                                sizes[i], space);
  }
  return casts;
}

bool CanJoin(const fsdp::UnitSpec& unit, absl::Span<const std::string_view> layers) {
  if (std::ranges::any_of(layers, [&](auto layer) { return AddedTerms::Exist(unit, layer); })) {
    return false;
  }
  // A norm of each head takes the heads as the rows of one matrix.
  if (layers.front() == kQkvLayers[0] && FindParam(unit, "q_norm") != kNoParam) return false;
  const int first = FindParam(unit, layers.front());
  for (int i = 1; i < std::ssize(layers); ++i) {
    if (FindParam(unit, layers[i]) != first + i) return false;
    const fsdp::ParamSpec &previous = unit.params[first + i - 1], &next = unit.params.at(first + i);
    if (next.quantized() || next.dtype != previous.dtype || next.trainable != previous.trainable ||
        previous.shape[0] * previous.shape[1] * SizeOf(previous.dtype) % kAlignment != 0) {
      return false;
    }
  }
  return layers.size() > 1;
}

// A cast that is due, and the slots that it counts in.
struct LinearGroup::SlotCast {
  bool has_known_scale() const {
    return weight.scaler != nullptr && weight.scaler->KnowsScale(slot);
  }

  absl::StatusOr<fp8::CastTarget> Prepare(Stream& stream) const {
    return weight.scaler->PrepareCast(stream, slot, tensor, {weight.microbatch, record_in});
  }

  absl::Status Run(Stream& stream, View source) const {
    if (has_known_scale()) {
      ABSL_ASSIGN_OR_RETURN(const fp8::CastTarget target, Prepare(stream));
      return fp8::CastTo(stream, source, target);
    }
    ABSL_RETURN_IF_ERROR(weight.scaler->Cast(stream, slot, source, tensor, weight.microbatch));
    for (const fp8::Slot other : record_in) {
      ABSL_RETURN_IF_ERROR(weight.scaler->Record(stream, other, tensor));
    }
    return absl::OkStatus();
  }

  fsdp::Fp8Weight weight;  // Empty if there is no such cast.
  fp8::Slot slot;
  fp8::Tensor tensor;
  absl::InlinedVector<fp8::Slot, 3> record_in;
};

LinearGroup::LinearGroup(Workspace& space, const fsdp::UnitSpec& unit,
                         absl::Span<const std::string_view> layers, int64_t max_tokens,
                         bool keeps_input)
    : space_(space), rows_(RowsOf(unit, layers, max_tokens)), keeps_input_(keeps_input) {
  const fsdp::ParamSpec* owner = nullptr;  // Of `cast`.
  fp8::Tensor cast;
  for (const std::string_view name : layers) {
    const int index = FindParam(unit, name);
    const fsdp::ParamSpec& weight = unit.params.at(index);
    width_ = weight.shape[1];
    keeps_input |= !weight.quantized();
    CastSize size;
    for (const fp8::Recipe& recipe : weight.recipes()) {
      keeps_input |= recipe.bf16.weight_gradient;
      if (recipe.bf16.weight_gradient || !space.trains_fp8) continue;
      size.Fit(weight, recipe, Role::kInput, max_tokens);
    }
    if (weight.quantized() && (owner == nullptr || !CastInputAlike(*owner, weight))) {
      owner = &weight;
      cast = WithOwnTranspose(space.temporary_casts[0], size, space);
    }
    layers_.push_back(
        {index, weight.trainable, weight.quantized() ? cast : fp8::Tensor(), {space, unit, name}});
    keeps_input_ |= layers_.back().terms.has_adapter();
  }
  input_ =
      keeps_input || keeps_input_ ? space.New(space.dtype, max_tokens * width_) : space.temporary;
}

// The model drops no forward pass of a step, so that pass can record its inputs. It casts an input
// even if no product reads the cast, since a weight's amax counts only if its input is recorded.
LinearGroup::SlotCast LinearGroup::InputCast(const Call& call, const Linear& layer) const {
  const fsdp::Fp8Weight weight = call.pass->fp8_weight(layer.weight);
  if (WideProducts(weight) == fp8::Bf16Products::All()) return {};
  SlotCast cast = {weight,
                   {weight.product, Role::kInput},
                   Shaped(layer.cast, weight, Role::kInput, call.tokens())};
  for (const Linear& other : layers_) {
    if (call.phase != Phase::kForward || other.cast.state != layer.cast.state) continue;
    cast.record_in.push_back({call.pass->fp8_weight(other.weight).product, Role::kInput});
  }
  return cast;
}

LinearGroup::SlotCast LinearGroup::GradientCast(const Call& call, size_t index,
                                                bool resumed) const {
  const fsdp::Fp8Weight weight = call.pass->fp8_weight(layers_[index].weight);
  if (weight.scaler == nullptr || !weight.recipe().casts(Role::kGradOutput)) return {};
  const bool apart = space_.fuses_casts && weight.recipe().scaling == fp8::Scaling::kDelayed;
  SlotCast cast = {
      weight,
      {weight.product, Role::kGradOutput},
      Shaped(space_.temporary_casts[apart ? index : 0], weight, Role::kGradOutput, call.tokens())};
  if (call.GradientOf(layers_[index].weight).view.empty()) cast.tensor.transposed = {};
  // Each chunk rounds with random numbers of its own. A step has at most 2^20 microbatches.
  cast.weight.microbatch += (call.chunk % 2048) << 20;
  // A paused pass casts twice. Where the transpose has other blocks, only the second time has
  // those.
  const bool second_counts = layers_[index].trains && !weight.recipe().bf16.weight_gradient &&
                             cast.tensor.scale_mode != ScaleMode::kTensor;
  if (second_counts ? !call.paused : !resumed) cast.record_in = {cast.slot};
  return cast;
}

absl::StatusOr<Matrix> LinearGroup::WideWeights(const Call& call, size_t index) const {
  const View first = call.pass->param(layers_[index].weight);
  if (!rows_.joined()) return Matrix{first, first.count / width_, width_};
  const View all = first.First(rows_.width() * width_),
             last = call.pass->param(layers_.back().weight);
  if (all.Slice(all.count - last.count, 0).data == last.data) {
    return Matrix{all, rows_.width(), width_};
  }
  return absl::InternalError("the weights of joined layers do not follow each other");
}

absl::Status LinearGroup::Forward(const Call& call,
                                  absl::FunctionRef<absl::Status(const Output&)> produce,
                                  View outputs, View addend) const {
  Output input = {Rows::Of(Input(call), call.tokens(), width_)};
  // Casts of the input take turns with one buffer, so only the first can be made now.
  const auto first = std::ranges::find_if(
      layers_, [](const Linear& layer) { return layer.cast.state != nullptr; });
  if (space_.fuses_casts && first != layers_.end()) {
    if (const SlotCast cast = InputCast(call, *first); cast.has_known_scale()) {
      ABSL_ASSIGN_OR_RETURN(input.cast, cast.Prepare(call.stream));
      const auto reads_only_cast = [&](const Linear& layer) {
        const fp8::Bf16Products wide = WideProducts(call.pass->fp8_weight(layer.weight));
        return layer.cast.state == first->cast.state && !wide.forward && !wide.weight_gradient;
      };
      if (!keeps_input_ && std::ranges::all_of(layers_, reads_only_cast)) input.wide.data = nullptr;
    }
  }
  ABSL_RETURN_IF_ERROR(produce(input));
  return Multiply(call, input.cast.to.state, outputs, addend);
}

absl::Status LinearGroup::Multiply(const Call& call, const fp8::TensorState* done, View outputs,
                                   View addend) const {
  for (size_t i = 0; i < products(); ++i) {
    const SlotCast cast = InputCast(call, layers_[i]);
    if (cast.weight.scaler != nullptr &&
        std::exchange(done, cast.tensor.state) != cast.tensor.state) {
      ABSL_RETURN_IF_ERROR(cast.Run(call.stream, Input(call)));
    }
    const Matrix x = {input_, call.tokens(), width_};
    const View out = rows_.joined() ? outputs : rows_.Part(outputs, i, call.tokens()).view();
    if (!out.empty() && WideProducts(cast.weight).forward) {
      ABSL_ASSIGN_OR_RETURN(const Matrix weights, WideWeights(call, i));
      ABSL_RETURN_IF_ERROR(
          call.stream.Matmul({.a = x, .b = weights.T(), .out = out, .addend = addend}));
    } else if (!out.empty()) {
      ABSL_RETURN_IF_ERROR(fp8::LinearForward(call.stream, cast.tensor, cast.weight.tensor, out,
                                              addend, cast.weight.recipe()));
    }
    ABSL_RETURN_IF_ERROR(layers_[i].terms.Forward(call, x, out));
  }
  return absl::OkStatus();
}

LinearGroup::Outputs LinearGroup::GradientsIn(const Call& call, View buffer) const {
  Outputs gradients;
  for (size_t i = 0; i < layers_.size(); ++i) {
    gradients.push_back({rows_.Part(buffer, i, call.tokens())});
  }
  return gradients;
}

absl::StatusOr<LinearGroup::Outputs> LinearGroup::PrepareGradients(const Call& call,
                                                                   View buffer) const {
  Outputs gradients = GradientsIn(call, buffer);
  if (!space_.fuses_casts) return gradients;
  // All or none: a cast that is made later could overwrite one that is made now.
  for (size_t i = 0; i < layers_.size(); ++i) {
    const SlotCast cast = GradientCast(call, i, /*resumed=*/false);
    const fp8::Bf16Products wide = WideProducts(cast.weight);
    if (!cast.has_known_scale() || wide.input_gradient || wide.weight_gradient) return gradients;
  }
  for (size_t i = 0; i < layers_.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(gradients[i].cast,
                          GradientCast(call, i, /*resumed=*/false).Prepare(call.stream));
    if (!call.paused && layers_[i].terms.empty()) gradients[i].wide.data = nullptr;
  }
  return gradients;
}

absl::Status LinearGroup::Propagate(const Call& call, const Outputs& gradients, View dx) const {
  Stream& stream = call.stream;
  const Matrix x = {input_, call.tokens(), width_};
  for (size_t i = 0; i < products(); ++i) {
    fsdp::Gradient dw = call.GradientOf(layers_[i].weight);
    const bool trains = !dw.view.empty();
    const SlotCast cast = GradientCast(call, i, /*resumed=*/dx.empty());
    const fp8::Bf16Products wide = WideProducts(cast.weight);
    const fp8::Recipe& recipe = cast.weight.recipe();
    const bool needs_cast = !dx.empty() || (trains && !wide.weight_gradient);
    if (needs_cast && cast.weight.scaler != nullptr && gradients[i].cast.empty()) {
      ABSL_RETURN_IF_ERROR(cast.Run(stream, gradients[i].wide.view()));
    }
    const int64_t outputs = rows_.joined() ? rows_.width() : gradients[i].wide.width;
    const Matrix dy = {gradients[i].wide.view().First(call.tokens() * outputs), call.tokens(),
                       outputs};

    const View dx_addend = i == 0 ? View{} : dx;
    if (!dx.empty() && wide.input_gradient) {
      ABSL_ASSIGN_OR_RETURN(const Matrix weights, WideWeights(call, i));
      ABSL_RETURN_IF_ERROR(stream.Matmul({.a = dy, .b = weights, .out = dx, .addend = dx_addend}));
    } else if (!dx.empty()) {
      ABSL_RETURN_IF_ERROR(
          fp8::LinearInputGradient(stream, cast.tensor, cast.weight.tensor, dx, dx_addend, recipe));
    }
    ABSL_RETURN_IF_ERROR(layers_[i].terms.Backward(call, x, dy, dx));
    if (!trains) continue;
    dw.view.count = outputs * width_;
    ABSL_RETURN_IF_ERROR(
        wide.weight_gradient
            ? stream.Matmul({.a = dy.T(), .b = x, .out = dw.view, .addend = dw.addend()})
            : fp8::LinearWeightGradient(stream, cast.tensor, InputCast(call, layers_[i]).tensor,
                                        dw.view, dw.addend(), recipe));
  }
  for (const Linear& layer : layers_) ABSL_RETURN_IF_ERROR(call.Report(layer.weight));
  return absl::OkStatus();
}

}  // namespace shard8::models
