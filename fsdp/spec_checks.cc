#include "fsdp/spec_checks.h"

#include <functional>
#include <memory_resource>
#include <numeric>
#include <string>
#include <string_view>
#include <unordered_set>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "fp8/linear.h"
#include "fsdp/optim/kernels.h"

namespace shard8::fsdp {
namespace {

// These return the rule that a parameter breaks, or nothing.
std::string BrokenShapeRule(const ParamSpec& param) {
  int64_t count = 1;
  for (const int64_t size : param.shape) {
    if (size <= 0) return "every size must be positive";
    if (size > kMaxUnitElements / count) return "it has more than 2^44 elements";
    count *= size;
  }
  const int dim = param.tensor_dim.value_or(0);
  if (param.tensor_dim.has_value() && (dim < 0 || dim >= std::ssize(param.shape))) {
    return absl::StrCat("it has no dimension ", dim, " to cut");
  }
  if (param.tensor_dim.has_value() && param.partial_gradient) {
    return "each part of it has a gradient of its own, so it takes no partial_gradient";
  }
  if (param.uses < 1) return "`uses` must be at least 1";
  if (param.group < 0) return "its optimizer group cannot be negative";
  return param.init ? "" : "it has no initialiser";
}

std::string BrokenTypeRule(const ParamSpec& param) {
  if (!param.quantized()) {
    if (!param.later_recipes.empty()) {
      return "only an e4m3 weight takes later_recipes; a recipe can have all products in bf16";
    }
    return IsWideFloat(param.dtype) ? "" : "its type must be fp32, bf16, fp16 or e4m3";
  }
  if (param.shape.size() != 2 || !fp8::SupportsWeight(param.shape[0], param.shape[1])) {
    return "an FP8 weight needs two sizes that are multiples of 16; use bf16";
  }
  if (param.later_recipes.size() >= kMaxRecipePhases) {
    return absl::StrCat("it has more than ", kMaxRecipePhases, " recipes");
  }
  for (const fp8::Recipe& recipe : param.recipes()) {
    if (const absl::Status status = fp8::CheckRecipe(recipe); !status.ok()) {
      return std::string(status.message());
    }
  }
  return "";
}

// No block of scales or of moments may reach across two parts, or results would depend on the cut.
std::string BrokenCutRule(const ParamSpec& param, int parts, const Options& options) {
  if (!param.tensor_dim.has_value() || parts == 1) return "";
  const int dim = *param.tensor_dim;
  const std::string cut = absl::StrCat("cut along dimension ", dim, " for ", parts, " ranks, ");
  if (param.shape[dim] % parts != 0) return cut + "its parts would not be equal; pad it";
  for (const fp8::Recipe& recipe : param.recipes()) {
    const int64_t block =
        ScaleLayout{recipe.scale_mode(fp8::Role::kWeight), kFp8Multiple, kFp8Multiple}.block_cols();
    if (param.shape[dim] / parts % block == 0) continue;
    return absl::StrCat(cut, "its parts have a size of ", param.shape[dim] / parts, ", and the ",
                        Name(recipe.scaling), " recipe needs a multiple of ", block);
  }
  const int64_t run =
      std::reduce(param.shape.begin() + dim, param.shape.end(), int64_t{1}, std::multiplies()) /
      parts;
  const auto needs = [&](std::string_view who, int64_t multiple) {
    if (!param.trainable || run % multiple == 0) return std::string();
    return absl::StrCat(cut, "its parts have runs of ", run, " consecutive elements, and ", who,
                        " need a multiple of ", multiple);
  };
  if (options.optimizer_state == OptimizerState::k8Bit) return needs("8-bit moments", kMomentBlock);
  const bool narrow =
      options.optimizer_state != OptimizerState::kF32 || options.master_dtype != DType::kF32;
  return narrow && Cut::Of(param.shape, dim, parts).reorders()
             ? needs("bf16 masters or moments", Stored::kRunMultiple)
             : "";
}

absl::Status CheckParam(const ParamSpec& param, int tensor_ranks, const Options& options) {
  std::string rule = BrokenShapeRule(param);
  if (rule.empty()) rule = BrokenTypeRule(param);
  if (rule.empty()) rule = BrokenCutRule(param, tensor_ranks, options);
  if (rule.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("parameter \"", param.name, "\" [",
                                                 absl::StrJoin(param.shape, ", "), "]: ", rule));
}

absl::Status CheckUnit(const UnitSpec& unit, int expert_ranks) {
  if (unit.params.empty() || unit.inputs < 0 || unit.inputs > kMaxInputs) {
    return absl::InvalidArgumentError(absl::StrCat(
        "unit \"", unit.name, "\" needs a parameter, and from 0 to ", kMaxInputs, " inputs"));
  }
  const int rank = unit.expert_rank.value_or(0);
  if (rank >= 0 && rank < expert_ranks) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("unit \"", unit.name, "\" has expert_rank ", rank,
                                                 ", but the size of the mesh's expert group is ",
                                                 expert_ranks));
}

// Abseil's hash sets do not compile under GCC's UBSan.
using NameSet = std::pmr::unordered_set<std::string_view>;

absl::Status ClaimName(NameSet& taken, std::string_view kind, const std::string& name) {
  if (!name.empty() && taken.insert(name).second) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("every ", kind, " needs a name of its own, but got \"", name, "\""));
}

}  // namespace

absl::Status CheckUnits(absl::Span<const UnitSpec> units, const MeshPlace& mesh,
                        const Options& options) {
  if (units.empty()) return absl::InvalidArgumentError("the model has no units");
  std::pmr::monotonic_buffer_resource arena;  // Saves an allocation for each name.
  NameSet unit_names(&arena);
  NameSet param_names(&arena);
  unit_names.reserve(units.size());
  param_names.reserve(
      std::transform_reduce(units.begin(), units.end(), size_t{0}, std::plus(),
                            [](const UnitSpec& unit) { return unit.params.size(); }));
  for (const UnitSpec& unit : units) {
    ABSL_RETURN_IF_ERROR(ClaimName(unit_names, "unit", unit.name));
    ABSL_RETURN_IF_ERROR(CheckUnit(unit, mesh.expert_ranks));
    for (const ParamSpec& param : unit.params) {
      ABSL_RETURN_IF_ERROR(ClaimName(param_names, "parameter", param.name));
      ABSL_RETURN_IF_ERROR(CheckParam(param, mesh.tensor_ranks, options));
    }
  }
  return absl::OkStatus();
}

}  // namespace shard8::fsdp
