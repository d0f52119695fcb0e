#include "pipeline/placement.h"

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace shard8::pipeline {
namespace {

using Kind = Action::Kind;

bool CanBeOne(const fsdp::UnitSpec& a, const fsdp::UnitSpec& b) {
  return a.tied && b.tied && a.expert_rank == b.expert_rank &&
         std::ranges::equal(a.params, b.params, [](const auto& p, const auto& q) {
           // One scaler keeps a weight's FP8 state, and the other holders read it as BF16.
           const fsdp::ParamSpec& in_fp8 = p.quantized() ? p : q;
           if (in_fp8.quantized() &&
               (!std::ranges::all_of(in_fp8.recipes(), &fp8::Recipe::keep_bf16) ||
                p.dtype == q.dtype)) {
             return false;
           }
           return p.gathered_dtype() == q.gathered_dtype() &&
                  std::tie(p.name, p.shape, p.trainable, p.group, p.tensor_dim, p.partial_gradient,
                           p.freezable) == std::tie(q.name, q.shape, q.trainable, q.group,
                                                    q.tensor_dim, q.partial_gradient, q.freezable);
         });
}

std::vector<TensorSpec> OutputsOf(const StageSpec& stage) {
  if (!stage.outputs.empty()) return stage.outputs;
  return {{.dtype = stage.output_dtype, .max_count = stage.output_count}};
}

absl::Status CheckStage(const StageSpec& stage, bool is_last) {
  constexpr int64_t kMaxCount = int64_t{1} << 40;  // Keeps a step's bytes inside 64 bits.
  if (stage.units.empty() || (!is_last && stage.outputs.empty() && stage.output_count <= 0)) {
    return absl::InvalidArgumentError("needs a unit, and an output unless it is the last");
  }
  if (!stage.outputs.empty() && stage.output_count != 0) {
    return absl::InvalidArgumentError(
        "has both `output_count` and `outputs`; list all its tensors in `outputs`");
  }
  for (size_t i = 0; i < stage.outputs.size(); ++i) {
    const int64_t count = stage.outputs[i].max_count;
    if (count > 0 && count <= kMaxCount) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("needs a `max_count` from 1 to 2^40 for output ", i, ", not ", count));
  }
  return absl::OkStatus();
}

absl::Status Check(absl::Span<const StageSpec> stages, const Shape& shape) {
  if (stages.size() != shape.rank_of_stage.size()) {
    return absl::InvalidArgumentError(absl::StrCat("the schedule has ", shape.rank_of_stage.size(),
                                                   " stages, but the model has ", stages.size()));
  }
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    if (stages[stage].reduce_every_microbatch != stages[0].reduce_every_microbatch) {
      return absl::InvalidArgumentError(absl::StrCat(
          "stages 0 and ", stage, " differ in `reduce_every_microbatch`; set it in all or none"));
    }
    const absl::Status status = CheckStage(stages[stage], stage + 1 == stages.size());
    if (status.ok()) continue;
    return absl::InvalidArgumentError(absl::StrCat("stage ", stage, " ", status.message()));
  }
  return absl::OkStatus();
}

int FirstTrained(absl::Span<const StageSpec> stages) {
  const auto trains = [](const StageSpec& stage) {
    return std::ranges::any_of(stage.units, &fsdp::UnitSpec::needs_backward);
  };
  return static_cast<int>(std::ranges::find_if(stages, trains) - stages.begin());
}

bool IsNeeded(const Action& action, int first_trained) {
  switch (action.kind) {
    case Kind::kSendBackward:
      return action.stage > first_trained;
    case Kind::kBackward:
    case Kind::kInputGradients:
    case Kind::kWeightGradients:
    case Kind::kReceiveBackward:
      return action.stage >= first_trained;
    default:
      return true;
  }
}

// What a slot or a buffer holds for a microbatch. Outputs and their gradients go by the producing
// stage.
enum class Content : uint8_t { kActivations, kOutput, kOutputGradient };

struct Use {
  Content content = Content::kActivations;
  int stage = 0;
  int* index = nullptr;
};

}  // namespace

absl::Status Placement::CollectUnits(absl::Span<const StageSpec> stages, int rank) {
  struct Known {
    const fsdp::UnitSpec* spec = nullptr;
    std::set<int> ranks;
    std::optional<fsdp::UnitId> id;
  };
  std::map<std::string_view, Known> by_name;
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    const bool is_local = shape_.rank_of_stage[stage] == rank;
    if (is_local) stages_.push_back({.stage = stage});
    for (const fsdp::UnitSpec& unit : stages[stage].units) {
      const auto [entry, is_new] = by_name.try_emplace(unit.name, &unit);
      Known& known = entry->second;
      if (!is_new && !CanBeOne(*known.spec, unit)) {
        return absl::InvalidArgumentError(absl::StrCat(
            "stage ", stage, " has unit \"", unit.name,
            "\" again, so both need `tied` and the same parameters, placed alike, none of them in "
            "FP8 unless one stage has it so with keep_bf16"));
      }
      const bool in_fp8 = std::ranges::any_of(unit.params, &fsdp::ParamSpec::quantized);
      if (in_fp8) known.spec = &unit;
      known.ranks.insert(shape_.rank_of_stage[stage]);
      if (!is_local) continue;
      if (!known.id.has_value()) {
        known.id = fsdp::UnitId(static_cast<int>(units_.size()));
        units_.push_back(unit);
      }
      if (in_fp8) units_[known.id->value()] = unit;
      stages_.back().units.push_back(*known.id);
    }
  }
  for (const auto& [name, known] : by_name) {
    if (known.ranks.size() > 1) shared_.push_back(known.id);
  }
  return absl::OkStatus();
}

void Placement::AssignBuffers(int first_trained) {
  const auto uses_of = [&](Task& task) {
    const auto [kind, stage, microbatch] = task.action;
    const bool forward = kind == Kind::kForward;
    const bool to_input = kind == Kind::kBackward || kind == Kind::kInputGradients;
    const bool backward = to_input || kind == Kind::kWeightGradients;
    const bool has_output = stage < std::ssize(outputs_);
    std::vector<Use> uses;
    if (forward || backward) uses.push_back({Content::kActivations, stage, &task.slot});
    if (stage > 0 && (forward || backward || kind == Kind::kReceiveForward)) {
      uses.push_back({Content::kOutput, stage - 1, &task.input});
    }
    if (has_output && (forward || kind == Kind::kSendForward)) {
      uses.push_back({Content::kOutput, stage, &task.output});
    }
    if (has_output && (backward || kind == Kind::kReceiveBackward)) {
      uses.push_back({Content::kOutputGradient, stage, &task.output_gradient});
    }
    if (stage > first_trained && (to_input || kind == Kind::kSendBackward)) {
      uses.push_back({Content::kOutputGradient, stage - 1, &task.input_gradient});
    }
    return uses;
  };
  using Key = std::tuple<Content, int, int>;
  std::map<Key, const Task*> last_use;
  for (Task& task : tasks_) {
    for (const Use& use : uses_of(task)) {
      last_use[{use.content, use.stage, task.action.microbatch}] = &task;
    }
  }
  std::map<Key, int> taken;
  std::map<std::pair<Content, int>, std::deque<int>> free;
  std::set<std::pair<Content, int>> sent;
  for (Task& task : tasks_) {
    for (const auto& [content, stage, index] : uses_of(task)) {
      const Key key = {content, stage, task.action.microbatch};
      std::deque<int>& unused = free[{content, stage}];
      // The latest buffer to be sent rests, so that its transfer overlaps the next computation.
      if (!taken.contains(key) && unused.size() > sent.count({content, stage})) {
        taken[key] = unused.front();
        unused.pop_front();
      } else if (!taken.contains(key) && content == Content::kActivations) {
        taken[key] = stages_[task.local_stage].slots++;
      } else if (!taken.contains(key)) {
        taken[key] = static_cast<int>(buffers_.size());
        buffers_.push_back({stage, content == Content::kOutputGradient});
      }
      *index = taken[key];
      if (last_use[key] != &task) continue;
      unused.push_back(*index);
      const Kind kind = task.action.kind;
      if (kind == Kind::kSendForward || kind == Kind::kSendBackward) sent.emplace(content, stage);
    }
  }
}

absl::StatusOr<Placement> Placement::Create(const Schedule& schedule,
                                            absl::Span<const StageSpec> stages,
                                            comm::Rank pipeline_rank, fsdp::Options options) {
  ABSL_ASSIGN_OR_RETURN(const CheckedSchedule checked, CheckedSchedule::Create(schedule));
  return Create(checked, stages, pipeline_rank, std::move(options));
}

absl::StatusOr<Placement> Placement::Create(const CheckedSchedule& schedule,
                                            absl::Span<const StageSpec> stages,
                                            comm::Rank pipeline_rank, fsdp::Options options) {
  const Schedule& lowered = schedule.lowered();
  const int rank = pipeline_rank.value();
  Placement placement;
  placement.options_ = std::move(options);
  placement.shape_ = schedule.shape();
  ABSL_RETURN_IF_ERROR(Check(stages, placement.shape_));
  if (rank < 0 || rank >= std::ssize(lowered.ranks)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the schedule has ", lowered.ranks.size(), " ranks, and no rank ", rank));
  }
  ABSL_RETURN_IF_ERROR(placement.CollectUnits(stages, rank));
  const int first_trained = FirstTrained(stages);
  std::vector<LocalStage>& local = placement.stages_;
  for (const Action& action : lowered.ranks[rank]) {
    if (!IsNeeded(action, first_trained)) continue;
    const auto stage = std::ranges::lower_bound(local, action.stage, {}, &LocalStage::stage);
    stage->splits_backward = stage->splits_backward || action.kind == Kind::kInputGradients;
    placement.tasks_.push_back({action, static_cast<int>(stage - local.begin())});
  }
  placement.options_.reduce = stages.front().reduce_every_microbatch
                                  ? fsdp::Reduce::kEveryMicrobatch
                                  : fsdp::Reduce::kOnRequest;
  placement.joins_idle_rounds_ = std::ranges::all_of(stages, &StageSpec::joins_idle_rounds);
  placement.ChooseResidency();
  placement.outputs_.reserve(stages.size() - 1);
  for (const StageSpec& stage : stages.first(stages.size() - 1)) {
    placement.outputs_.push_back(OutputsOf(stage));
  }
  placement.AssignBuffers(first_trained);
  return placement;
}

int64_t Placement::BytesOf(const BufferSpec& buffer, int64_t alignment) const {
  int64_t bytes = 0;
  for (const TensorSpec& tensor : outputs_[buffer.stage]) {
    if (buffer.Holds(tensor)) bytes += RoundUp(tensor.max_count * SizeOf(tensor.dtype), alignment);
  }
  return bytes;
}

int64_t Placement::sent_bytes() const {
  int64_t bytes = 0;
  for (const Task& task : tasks_) {
    const bool forward = task.action.kind == Kind::kSendForward;
    if (!forward && task.action.kind != Kind::kSendBackward) continue;
    bytes += BytesOf(buffers_[forward ? task.output : task.input_gradient], /*alignment=*/1);
  }
  return bytes;
}

int64_t Placement::buffer_bytes() const {
  int64_t bytes = 0;
  for (const BufferSpec& buffer : buffers_) bytes += BytesOf(buffer, kAlignment);
  return bytes;
}

}  // namespace shard8::pipeline
