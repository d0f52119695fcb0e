#include "fsdp/layout.h"

#include <algorithm>
#include <functional>
#include <memory_resource>
#include <numeric>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "device/view.h"
#include "fp8/linear.h"
#include "fsdp/optim/encoding.h"

namespace shard8::fsdp {
namespace {

constexpr int64_t kMaxUnitElements = int64_t{1} << 44;

absl::StatusOr<int64_t> CountElements(const ParamSpec& param) {
  const auto invalid = [&](std::string_view rule) {
    return absl::InvalidArgumentError(absl::StrCat("parameter \"", param.name, "\" [",
                                                   absl::StrJoin(param.shape, ", "), "]: ", rule));
  };
  int64_t count = 1;
  for (const int64_t size : param.shape) {
    if (size <= 0) return invalid("every size must be positive");
    if (size > kMaxUnitElements / count) return invalid("it has more than 2^44 elements");
    count *= size;
  }
  if (param.quantized()) {
    if (param.shape.size() != 2 || !fp8::SupportsWeight(param.shape[0], param.shape[1])) {
      return invalid("an FP8 weight needs two sizes that are multiples of 16; use bf16");
    }
    if (param.later_recipes.size() >= kMaxRecipePhases) {
      return invalid(absl::StrCat("it has more than ", kMaxRecipePhases, " recipes"));
    }
    for (const fp8::Recipe& recipe : param.recipes()) {
      const absl::Status status = fp8::CheckRecipe(recipe);
      if (!status.ok()) return invalid(status.message());
    }
  } else if (!param.later_recipes.empty()) {
    return invalid(
        "only an e4m3 weight takes later_recipes; a recipe can have all products in bf16");
  } else if (!IsWideFloat(param.dtype)) {
    return invalid("its type must be fp32, bf16, fp16 or e4m3");
  }
  if (param.uses < 1) return invalid("`uses` must be at least 1");
  if (param.group < 0) return invalid("its optimizer group cannot be negative");
  if (!param.init) return invalid("it has no initialiser");
  return count;
}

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
  const auto found = std::ranges::find_if(unit.flats, [&](const FlatLayout& flat) {
    return flat.wires == wires && flat.trainable == param.trainable;
  });
  const auto index = static_cast<int>(found - unit.flats.begin());
  if (found == unit.flats.end()) {
    unit.flats.push_back(
        {.label = absl::StrCat(unit.spec.name, param.trainable ? "" : " (frozen)"),
         .wires = wires,
         .dtype = widest,
         .trainable = param.trainable,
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
int64_t DerivedBytes(const ParamSpec& spec) {
  constexpr fp8::Role kWeight = fp8::Role::kWeight;
  int64_t bytes = 0;
  for (const fp8::Recipe& recipe : spec.recipes()) {
    if (!recipe.casts(kWeight)) continue;
    bytes = std::max(bytes, recipe.gathers_fp8()
                                ? RoundUp(spec.shape[0] * spec.shape[1], kAlignment)
                                : fp8::Tensor::BytesIn(recipe.format(kWeight), spec.shape[0],
                                                       spec.shape[1], recipe.scale_mode(kWeight)));
  }
  return bytes;
}

absl::Status PlaceParams(UnitLayout& unit, int ranks, const Options& options, Layout& layout) {
  unit.params.reserve(unit.spec.params.size());
  for (const ParamSpec& spec : unit.spec.params) {
    ABSL_ASSIGN_OR_RETURN(const int64_t count, CountElements(spec));
    const int index = FindOrAddFlat(unit, spec, layout.recipe_phases, options);
    FlatLayout& flat = unit.flats[index];
    ParamLayout& param = unit.params.emplace_back(index, flat.count, count);
    flat.count += RoundUp(count, flat.alignment);
    if (flat.count > kMaxUnitElements) {
      return absl::InvalidArgumentError(
          absl::StrCat("unit \"", unit.spec.name, "\" has more than 2^44 elements"));
    }
    if (!spec.quantized()) continue;
    param.fp8_layer = layout.fp8_layers++;
    param.cast_offset = unit.gathered_bytes;
    unit.gathered_bytes += DerivedBytes(spec);
  }
  for (FlatLayout& flat : unit.flats) {
    flat.shard_count = RoundUp(CeilDiv(flat.count, ranks), flat.alignment);
    flat.count = flat.shard_count * ranks;
    flat.gathered_offset = unit.gathered_bytes;
    if (ranks > 1) unit.gathered_bytes += flat.count * SizeOf(flat.dtype);
    flat.gradient_offset = unit.gradient_count;
    if (flat.trainable) unit.gradient_count += flat.count;
  }
  FindGradientPadding(unit);
  return absl::OkStatus();
}

// Abseil's hash sets do not compile under GCC's UBSan.
using NameSet = std::pmr::unordered_set<std::string_view>;

absl::Status ClaimName(NameSet& taken, std::string_view kind, const std::string& name) {
  if (!name.empty() && taken.insert(name).second) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("every ", kind, " needs a name of its own, but got \"", name, "\""));
}

}  // namespace

absl::StatusOr<Layout> Layout::Create(absl::Span<const UnitSpec> specs, int ranks,
                                      const Options& options) {
  if (specs.empty()) return absl::InvalidArgumentError("the model has no units");
  Layout layout = {.sharded = ranks > 1};
  layout.units.reserve(specs.size());
  std::pmr::monotonic_buffer_resource arena;  // Saves an allocation for each name.
  NameSet unit_names(&arena);
  NameSet param_names(&arena);
  unit_names.reserve(specs.size());
  param_names.reserve(
      std::transform_reduce(specs.begin(), specs.end(), size_t{0}, std::plus(),
                            [](const UnitSpec& spec) { return spec.params.size(); }));
  for (const UnitSpec& spec : specs) {
    for (const ParamSpec& param : spec.params) {
      const auto phases = static_cast<int>(1 + param.later_recipes.size());
      layout.recipe_phases = std::clamp(phases, layout.recipe_phases, kMaxRecipePhases);
    }
  }
  for (const UnitSpec& spec : specs) {
    ABSL_RETURN_IF_ERROR(ClaimName(unit_names, "unit", spec.name));
    for (const ParamSpec& param : spec.params) {
      ABSL_RETURN_IF_ERROR(ClaimName(param_names, "parameter", param.name));
    }
    if (spec.params.empty() || spec.inputs < 0 || spec.inputs > kMaxInputs) {
      return absl::InvalidArgumentError(absl::StrCat(
          "unit \"", spec.name, "\" needs a parameter, and from 0 to ", kMaxInputs, " inputs"));
    }
    UnitLayout unit = {.spec = spec, .first_param = layout.param_count};
    ABSL_RETURN_IF_ERROR(PlaceParams(unit, ranks, options, layout));
    for (const ParamLayout& param : unit.params) {
      layout.largest_param = std::max(layout.largest_param, param.count);
    }
    layout.param_count += static_cast<int>(spec.params.size());
    for (const FlatLayout& flat : unit.flats) {
      layout.master_count += flat.shard_count;
      if (flat.trainable) layout.gradient_count += flat.shard_count;
      if (flat.has_cast) layout.cast_bytes += flat.shard_count * SizeOf(flat.dtype);
    }
    layout.units.push_back(std::move(unit));
  }
  return layout;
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
