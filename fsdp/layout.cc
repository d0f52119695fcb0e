#include "fsdp/layout.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "device/view.h"
#include "fp8/tensor.h"
#include "fsdp/optim/encoding.h"
#include "fsdp/spec_checks.h"

namespace shard8::fsdp {
namespace {

// Elements that make a multiple of 256 bytes in the flat, its masters and its gradient. With 8-bit
// moments they also make whole blocks, so that no block of a parameter is on two ranks.
int64_t AlignmentOf(DType wire, const Options& options) {
  static_assert(kMomentBlock % kAlignment == 0);
  if (options.optimizer_state == OptimizerState::k8Bit) return kMomentBlock;
  return kAlignment / std::min(SizeOf(wire), SizeOf(options.master_dtype));
}

int FindOrAddFlat(UnitLayout& unit, const ParamSpec& param, int phases, const Options& options) {
  decltype(FlatLayout::wires) wires = {param.gathered_dtype()};
  for (int phase = 1; phase < phases; ++phase) wires.push_back(param.gathered_dtype_in(phase));
  const auto [narrowest, widest] = std::ranges::minmax(wires, {}, SizeOf);
  const bool freezable = param.trainable && param.freezable;
  const auto found = std::ranges::find_if(unit.flats, [&](const FlatLayout& flat) {
    return flat.wires == wires && flat.trainable == param.trainable && !flat.freezable &&
           !freezable;
  });
  const auto index = static_cast<int>(found - unit.flats.begin());
  if (found == unit.flats.end()) {
    unit.flats.push_back(
        {.label = freezable ? param.name
                            : absl::StrCat(unit.spec.name, param.trainable ? "" : " (frozen)"),
         .wires = wires,
         .dtype = widest,
         .trainable = param.trainable,
         .freezable = freezable,
         .has_cast = narrowest != options.master_dtype || options.offload != Offload::kNone,
         .alignment = AlignmentOf(narrowest, options)});
  }
  return index;
}

void FindGradientPadding(UnitLayout& unit) {
  int64_t covered = 0;
  const auto reach = [&](int64_t offset) {
    if (offset > covered) unit.gradient_padding.push_back({covered, offset - covered});
  };
  for (int flat = 0; flat < std::ssize(unit.flats); ++flat) {
    if (!unit.flats[flat].trainable) continue;
    for (const ParamLayout& param : unit.params) {
      if (param.flat != flat) continue;
      const int64_t begin = unit.flats[flat].gradient_offset + param.offset;
      reach(begin);
      covered = begin + param.count;
    }
  }
  reach(unit.gradient_count);
}

// For what is made of a gathered weight, in any phase.
int64_t DerivedBytes(const ParamPlace& place) {
  const std::vector<int64_t> shape = place.PartShape();
  constexpr fp8::Role kWeight = fp8::Role::kWeight;
  int64_t bytes = 0;
  for (const fp8::Recipe& recipe : place.spec.recipes()) {
    if (!recipe.casts(kWeight)) continue;
    bytes = std::max(bytes, recipe.gathers_fp8()
                                ? RoundUp(place.param.count, kAlignment)
                                : fp8::Tensor::BytesIn(recipe.format(kWeight), shape[0], shape[1],
                                                       recipe.scale_mode(kWeight)));
  }
  return bytes;
}

absl::Status PlaceParams(UnitLayout& unit, const Options& options, Layout& layout) {
  unit.params.reserve(unit.spec.params.size());
  for (const ParamSpec& spec : unit.spec.params) {
    const int parts = spec.tensor_dim.has_value() ? layout.mesh.tensor_ranks : 1;
    const int64_t count =
        std::reduce(spec.shape.begin(), spec.shape.end(), int64_t{1}, std::multiplies()) / parts;
    const int index = FindOrAddFlat(unit, spec, layout.recipe_phases, options);
    FlatLayout& flat = unit.flats[index];
    ParamLayout& param =
        unit.params.emplace_back(index, flat.count, count, parts, layout.mesh.tensor_rank % parts);
    if (spec.quantized()) param.fp8_layer = layout.fp8_layers++;
    if (!unit.held) continue;
    layout.largest_param = std::max(layout.largest_param, count);
    flat.count += RoundUp(count, flat.alignment);
    if (flat.count > kMaxUnitElements) {
      return absl::InvalidArgumentError(
          absl::StrCat("unit \"", unit.spec.name, "\" has more than 2^44 elements"));
    }
    if (!spec.quantized()) continue;
    param.cast_offset = unit.gathered_bytes;
    unit.gathered_bytes += DerivedBytes({0, spec, flat, param});
  }
  return absl::OkStatus();
}

void PlaceFlats(UnitLayout& unit, Layout& layout) {
  const int ranks = layout.mesh.shards[unit.sharding];
  for (FlatLayout& flat : unit.flats) {
    flat.shard_count = RoundUp(CeilDiv(flat.count, ranks), flat.alignment);
    flat.count = flat.shard_count * ranks;
    flat.gathered_offset = unit.gathered_bytes;
    if (unit.sharded) unit.gathered_bytes += flat.count * SizeOf(flat.dtype);
    flat.gradient_offset = unit.gradient_count;
    layout.master_count += flat.shard_count;
    if (flat.has_cast) layout.cast_bytes += flat.shard_count * SizeOf(flat.dtype);
    if (!flat.trainable) continue;
    unit.gradient_count += flat.count;
    layout.gradient_count += flat.shard_count;
  }
  FindGradientPadding(unit);
}

}  // namespace

std::vector<int64_t> ParamPlace::PartShape() const {
  std::vector<int64_t> shape = spec.shape;
  if (spec.tensor_dim.has_value()) shape[*spec.tensor_dim] /= param.parts;
  return shape;
}

absl::StatusOr<Layout> Layout::Create(absl::Span<const UnitSpec> specs, const MeshPlace& mesh,
                                      const Options& options) {
  ABSL_RETURN_IF_ERROR(CheckUnits(specs, mesh, options));
  Layout layout = {.mesh = mesh};
  layout.units.reserve(specs.size());
  for (const UnitSpec& spec : specs) {
    for (const ParamSpec& param : spec.params) {
      layout.recipe_phases =
          std::max(layout.recipe_phases, static_cast<int>(1 + param.later_recipes.size()));
    }
  }
  for (const UnitSpec& spec : specs) {
    UnitLayout unit = {.spec = spec, .first_param = layout.param_count};
    if (spec.expert_rank.has_value() && mesh.shards[kExperts] > 0) unit.sharding = kExperts;
    unit.sharded = mesh.shards[unit.sharding] > 1;
    unit.held = spec.expert_rank.value_or(mesh.expert_rank) == mesh.expert_rank;
    ABSL_RETURN_IF_ERROR(PlaceParams(unit, options, layout));
    if (unit.held) PlaceFlats(unit, layout);
    layout.param_count += static_cast<int>(spec.params.size());
    layout.units.push_back(std::move(unit));
  }
  return layout;
}

absl::Status Layout::CheckFrozen(absl::Span<const int> params) const {
  std::vector<bool> frozen(param_count);
  for (const int param : params) {
    ABSL_RETURN_IF_ERROR(CheckParam(param));
    frozen[param] = true;
  }
  for (const int param : params) {
    const ParamPlace own = PlaceOf(param);
    const UnitLayout& unit = units[own.unit];
    for (int i = 0; own.spec.trainable && i < std::ssize(unit.params); ++i) {
      if (unit.params[i].flat != own.param.flat || frozen[unit.first_param + i]) continue;
      return absl::InvalidArgumentError(absl::StrCat(
          "parameter \"", own.spec.name, "\" is reduced together with \"", unit.spec.params[i].name,
          "\", so it cannot be frozen alone; declare it freezable"));
    }
  }
  return absl::OkStatus();
}

void Layout::SetFrozen(absl::Span<const int> params) {
  for (UnitLayout& unit : units) {
    for (FlatLayout& flat : unit.flats) flat.frozen = false;
  }
  for (const int param : params) {
    const ParamPlace own = PlaceOf(param);
    units[own.unit].flats[own.param.flat].frozen = true;
  }
}

absl::Status Layout::CheckParam(int param) const {
  if (param >= 0 && param < param_count) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("there is no parameter ", param, "; the model has ", param_count));
}

absl::Status Layout::CheckUnit(UnitId unit) const {
  if (unit.value() >= 0 && unit.value() < std::ssize(units)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("there is no unit ", unit, "; the model has ", units.size()));
}

ParamPlace Layout::PlaceOf(int param) const {
  const auto unit = --std::ranges::upper_bound(units, param, {}, &UnitLayout::first_param);
  const ParamLayout& place = unit->params[param - unit->first_param];
  return {static_cast<int>(unit - units.begin()), unit->spec.params[param - unit->first_param],
          unit->flats[place.flat], place};
}

int64_t Layout::RoomForSlices(absl::Span<const int> params) const {
  std::unordered_map<const FlatLayout*, int64_t> left;  // Of each flat's shard.
  int64_t room = 0;
  for (const int param : params) {
    const ParamPlace place = PlaceOf(param);
    int64_t& free = left.try_emplace(&place.flat, place.flat.shard_count).first->second;
    const int64_t taken = std::min(free, RoundUp(place.param.count, place.flat.alignment));
    free -= taken;
    room += taken;
  }
  return room;
}

std::vector<fp8::Product> Layout::Fp8LayersIn(int phase) const {
  std::vector<fp8::Product> layers;
  for (const UnitLayout& unit : units) {
    for (const ParamSpec& spec : unit.spec.params) {
      if (spec.quantized()) layers.push_back({spec.name, spec.recipe_in(phase)});
    }
  }
  return layers;
}

LocalSlice SliceOf(const FlatLayout& flat, const ParamLayout& param, int rank) {
  const int64_t shard_begin = flat.shard_count * rank;
  const int64_t begin = std::max(shard_begin, param.offset);
  const int64_t end = std::min(shard_begin + flat.shard_count, param.offset + param.count);
  if (begin >= end) return {};
  return {begin - param.offset, begin - shard_begin, end - begin};
}

}  // namespace shard8::fsdp
