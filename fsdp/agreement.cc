#include "fsdp/agreement.h"

#include <algorithm>
#include <bit>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "device/split_mix.h"

namespace shard8::fsdp {
namespace {

constexpr int kOtherFacts = 24;  // Room for those of the mesh and the options.

std::string Describe(const fp8::Recipe& recipe) {
  std::string text = recipe.custom ? recipe.custom->name() : std::string(Name(recipe.scaling));
  for (const fp8::Role role : {fp8::Role::kInput, fp8::Role::kWeight, fp8::Role::kGradOutput}) {
    const fp8::ScaleOptions& scale = recipe.options(role);
    absl::StrAppendFormat(
        &text, "; %s %s, margin %d, history %d%s%s%s", Name(role), Name(recipe.format(role)),
        scale.margin, recipe.history(role), recipe.power_of_two(role) ? ", power of two" : "",
        scale.most_recent ? ", most recent" : "", scale.start_at_one ? ", start at one" : "");
    if (scale.max_headroom) absl::StrAppend(&text, ", max_headroom ", *scale.max_headroom);
  }
  if (recipe.scaling == fp8::Scaling::kNvfp4) {
    absl::StrAppend(&text, recipe.nvfp4.hadamard ? "; hadamard" : "",
                    recipe.nvfp4.weight_tiles ? "; weight tiles" : "");
  }
  if (recipe.scaling == fp8::Scaling::kMxfp4) {
    absl::StrAppend(&text, "; scale rounding ", static_cast<int>(recipe.scale_rounding));
  }
  absl::StrAppend(&text, recipe.bf16.forward ? "; forward in bf16" : "",
                  recipe.bf16.input_gradient ? "; input gradient in bf16" : "",
                  recipe.bf16.weight_gradient ? "; weight gradient in bf16" : "");
  return absl::StrCat(text, recipe.rounds_stochastically() ? "; stochastic rounding" : "",
                      recipe.fast_accumulation ? "; fast accumulation" : "",
                      recipe.emulate ? "; emulated" : "", recipe.keep_bf16 ? "; kept in bf16" : "");
}

std::string DescribePlace(const UnitSpec& unit) {
  return unit.expert_rank ? absl::StrCat(", on expert rank ", *unit.expert_rank) : "";
}

std::string DescribePlace(const ParamSpec& param) {
  return absl::StrCat(
      param.freezable ? ", freezable" : "",
      param.tensor_dim ? absl::StrCat(", cut along dimension ", *param.tensor_dim) : "",
      param.partial_gradient ? ", with a partial gradient" : "");
}

// Pipeline ranks add a shared unit's shards element by element, so those must be the same elements.
comm::Fact FactOfShared(const Groups& groups, const UnitLayout& unit) {
  std::string text = absl::StrCat("shard ", groups.ShardsOf(unit).rank(), DescribePlace(unit.spec));
  for (int i = 0; i < std::ssize(unit.params); ++i) {
    const std::string place = DescribePlace(unit.spec.params[i]);
    if (!place.empty()) absl::StrAppend(&text, "; parameter ", i, place);
  }
  return {"the place of a shared unit", text};
}

void AddFacts(const UnitSpec& unit, int index, std::vector<comm::Fact>& facts) {
  facts.push_back({absl::StrCat("unit ", index),
                   absl::StrFormat("\"%s\" with %d parameters and %d inputs%s%s%s%s", unit.name,
                                   unit.params.size(), unit.inputs, unit.tied ? ", tied" : "",
                                   unit.reshard_after_forward ? "" : ", kept after forward",
                                   unit.reshard_after_backward ? "" : ", kept after backward",
                                   DescribePlace(unit))});
  for (int i = 0; i < std::ssize(unit.params); ++i) {
    const ParamSpec& param = unit.params[i];
    facts.push_back({absl::StrCat("parameter ", i, " of unit ", index),
                     absl::StrCat("\"", param.name, "\" [", absl::StrJoin(param.shape, ", "), "] ",
                                  Name(param.dtype), " in group ", param.group,
                                  param.trainable ? "" : ", frozen", DescribePlace(param))});
    if (param.quantized()) {
      const auto describe = [](std::string* out, const auto& recipe) { *out += Describe(recipe); };
      facts.push_back({absl::StrCat("the recipe of ", param.name),
                       absl::StrJoin(param.recipes(), "; then ", describe)});
    }
  }
}

// Borrowed groups of the right sizes can still join the wrong ranks, and would then mix the shards
// of different parts or experts.
absl::Status CheckGroupsFit(const comm::Mesh& mesh) {
  if (mesh.tensor == nullptr && mesh.expert == nullptr) return absl::OkStatus();
  struct Axis {
    std::string_view name;
    comm::Communicator* group;
    std::vector<std::string_view> fixed;  // The axes on which all of the group have one place.
  };
  const std::vector<Axis> axes = {
      {"shard", mesh.shard, {"tensor"}},
      {"replicate", mesh.replicate, {"tensor", "shard"}},
      {"pipeline", mesh.pipeline, {"tensor", "expert"}},
      {"tensor", mesh.tensor, {"shard", "replicate", "expert", "expert_shard", "expert_replicate"}},
      {"expert", mesh.expert, {"tensor"}},
      {"expert_shard", mesh.expert_shard, {"tensor", "expert"}},
      {"expert_replicate", mesh.expert_replicate, {"tensor", "expert", "expert_shard"}}};
  for (const auto& [name, group, fixed] : axes) {
    if (group == nullptr) continue;
    std::vector<comm::Fact> facts;
    for (const auto& [other_name, other, unused] : axes) {
      if (other == nullptr || std::ranges::count(fixed, other_name) == 0) continue;
      facts.push_back(
          {absl::StrCat("the place in `", other_name, "`, which a `", name, "` group must share"),
           absl::StrCat(other->rank())});
    }
    ABSL_RETURN_IF_ERROR(group->CheckAgreement(facts));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ShareRefusal(comm::Communicator& world, std::string_view subject,
                          const absl::Status& refusal) {
  std::string verdict = refusal.ok() ? "none" : std::string(refusal.message());
  std::erase(verdict, '\0');
  const absl::Status agreed =
      world.CheckAgreement({{absl::StrCat("what is wrong with ", subject), verdict}});
  return refusal.ok() ? agreed : refusal;
}

absl::Status CheckSameModel(const Groups& groups, const Layout& layout, const Options& options) {
  std::vector<comm::Fact> facts;
  const auto add = [&](std::string name, auto value) {
    facts.push_back({std::move(name), absl::StrFormat("%v", value)});
  };
  facts.reserve(layout.units.size() + layout.param_count + layout.fp8_layers + kOtherFacts);
  add("the number of shards", layout.mesh.shards[kDense]);
  add("the number of expert shards", layout.mesh.shards[kExperts]);
  add("the number of tensor ranks", layout.mesh.tensor_ranks);
  add("the number of expert ranks", layout.mesh.expert_ranks);
  add("the number of units", layout.units.size());
  for (int i = 0; i < std::ssize(layout.units); ++i) AddFacts(layout.units[i].spec, i, facts);
  add("prefetch_depth", options.prefetch_depth);
  add("max_open_passes", options.max_open_passes);
  add("max_held_units", options.max_held_units);
  add("the number of shared units", options.shared_units.size());
  add("allow_unused", options.allow_unused);
  add("reduce", static_cast<int>(options.reduce));
  add("accumulate_dtype", Name(options.accumulate_dtype));
  add("reduce_dtype", Name(options.reduce_dtype));
  add("having a reduce_hook", options.reduce_hook != nullptr);
  add("accumulate_in_place", options.accumulate_in_place);
  add("reproducible", options.reproducible);
  add("master_dtype", Name(options.master_dtype));
  add("optimizer_state", static_cast<int>(options.optimizer_state));
  add("offload", static_cast<int>(options.offload));
  add("rounding_seed", options.rounding_seed);
  add("fp8.statistics", options.fp8.statistics);
  add("fp8.seed", options.fp8.seed);
  ABSL_RETURN_IF_ERROR(groups.mesh.stage->CheckAgreement(facts));
  ABSL_RETURN_IF_ERROR(CheckGroupsFit(groups.mesh));
  for (const auto& [id, holders] : options.shared_units) {
    ABSL_RETURN_IF_ERROR(holders->CheckAgreement({FactOfShared(groups, layout.units[id.value()])}));
  }
  return absl::OkStatus();
}

absl::Status CheckSameFrozen(const Groups& groups, const Layout& layout, const Options& options,
                             absl::Span<const int> params) {
  std::vector<comm::Fact> facts;
  facts.reserve(layout.param_count);
  for (int param = 0; param < layout.param_count; ++param) {
    facts.push_back(
        {absl::StrCat("parameter \"", layout.PlaceOf(param).spec.name, "\""), "not frozen"});
  }
  for (const int param : params) facts[param].value = "frozen";
  absl::Status status = groups.mesh.stage->CheckAgreement(facts);
  for (const auto& [id, holders] : options.shared_units) {
    const UnitLayout& unit = layout.units[id.value()];
    status.Update(holders->CheckAgreement(
        absl::MakeSpan(facts).subspan(unit.first_param, unit.params.size())));
  }
  return status;
}

// A group's rank 0 subtracts what each other rank adds. With four bits of a hash in a term, FP32
// sums are exact for 100,000 ranks.
void WriteHashTerms(const Groups& groups, const Divisors& divisors, absl::Span<float> terms) {
  const auto bits = [](float value) { return std::bit_cast<uint32_t>(value); };
  std::ranges::fill(terms, 0);
  for (const comm::Communicator* group : groups.all) {
    const int weight = group->rank() == comm::Rank(0) ? 1 - group->size() : 1;
    uint64_t hash = group->hash();
    if (group == groups.mesh.shard) hash = SplitMix(hash, bits(divisors.late));
    if (group == groups.mesh.expert || group == groups.mesh.tensor) {
      hash = SplitMix(hash, bits(divisors.given));
    }
    if (group == groups.mesh.tensor) hash = SplitMix(hash, bits(divisors.terms));
    for (int i = 0; i < kHashTerms; ++i) {
      terms[i] += static_cast<float>(weight * static_cast<int>((hash >> (4 * i)) & 15));
    }
  }
}

absl::Status ExplainMismatch(const Groups& groups) {
  absl::Status status;
  for (comm::Communicator* group : groups.all) status.Update(group->FindMismatch());
  status.Update(absl::FailedPreconditionError(
      "some ranks gave this step different divisors, or a tensor group different terms of it, or "
      "they issued different collectives in it; set "
      "check_collectives to find which"));
  return status;
}

}  // namespace shard8::fsdp
