#include "pipeline/runner.h"

#include <algorithm>
#include <ranges>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "pipeline/tensor_counts.h"

namespace shard8::pipeline {
namespace {

using Kind = Action::Kind;
using Direction = comm::Message::Direction;

View FirstOf(absl::Span<const View> views) { return views.empty() ? View{} : views.front(); }

std::vector<comm::Fact> FactsOf(const Schedule& schedule, absl::Span<const StageSpec> stages) {
  std::vector<comm::Fact> facts;
  for (size_t rank = 0; rank < schedule.ranks.size(); ++rank) {
    for (size_t i = 0; i < schedule.ranks[rank].size(); ++i) {
      facts.push_back(
          {absl::StrCat("action ", i, " of pipeline rank ", rank), Name(schedule.ranks[rank][i])});
    }
  }
  for (size_t i = 0; i < stages.size(); ++i) {
    std::string text = absl::StrCat(stages[i].output_count, " ", Name(stages[i].output_dtype));
    if (!stages[i].outputs.empty() && stages[i].output_count == 0) text.clear();
    for (const TensorSpec& tensor : stages[i].outputs) {
      absl::StrAppend(&text, "[\"", tensor.name, "\", ", tensor.max_count, " ", Name(tensor.dtype),
                      tensor.has_gradient ? "]" : ", no gradient]");
    }
    absl::StrAppend(&text, " from");
    for (const fsdp::UnitSpec& unit : stages[i].units) {
      absl::StrAppend(&text, " ", unit.name, unit.needs_backward() ? "" : " (no backward)");
    }
    absl::StrAppend(&text, stages[i].reduce_every_microbatch ? ", reducing every microbatch" : "",
                    stages[i].joins_idle_rounds ? ", joining idle rounds" : "");
    facts.push_back({absl::StrCat("stage ", i), std::move(text)});
  }
  return facts;
}

absl::Status CheckSameSchedule(const comm::Mesh& mesh, const Schedule& schedule,
                               absl::Span<const StageSpec> stages) {
  if (mesh.pipeline == nullptr || mesh.world == nullptr) {
    return absl::InvalidArgumentError("the mesh has no pipeline; see MeshGroups::Split");
  }
  ABSL_RETURN_IF_ERROR(mesh.world->CheckAgreement(FactsOf(schedule, stages)));
  if (mesh.pipeline->size() != std::ssize(schedule.ranks)) {
    return absl::InvalidArgumentError(absl::StrCat("the schedule has ", schedule.ranks.size(),
                                                   " ranks, but the pipeline has ",
                                                   mesh.pipeline->size()));
  }
  return absl::OkStatus();
}

}  // namespace

Runner::Runner(const comm::Mesh& mesh, Placement placement)
    : mesh_(mesh),
      placement_(std::move(placement)),
      needs_idle_stages_(placement_.options().reduce == fsdp::Reduce::kEveryMicrobatch ||
                         mesh.expert_size() > 1) {}

absl::StatusOr<std::unique_ptr<Runner>> Runner::Create(const comm::Mesh& mesh,
                                                       const Schedule& schedule,
                                                       absl::Span<const StageSpec> stages,
                                                       const fsdp::Options& options) {
  const absl::StatusOr<CheckedSchedule> checked = CheckedSchedule::Create(schedule);
  if (checked.ok()) return Create(mesh, *checked, stages, options);
  // The other ranks may have a valid one, and must not wait for this rank.
  ABSL_RETURN_IF_ERROR(CheckSameSchedule(mesh, schedule, stages));
  return checked.status();
}

absl::StatusOr<std::unique_ptr<Runner>> Runner::Create(const comm::Mesh& mesh,
                                                       const CheckedSchedule& schedule,
                                                       absl::Span<const StageSpec> stages,
                                                       const fsdp::Options& options) {
  ABSL_RETURN_IF_ERROR(CheckSameSchedule(mesh, schedule.written(), stages));
  ABSL_ASSIGN_OR_RETURN(Placement placement,
                        Placement::Create(schedule, stages, mesh.pipeline->rank(), options));
  std::unique_ptr<Runner> runner(new Runner(mesh, std::move(placement)));
  absl::Status status = runner->Allocate();
  if (status.ok()) return runner;
  mesh.world->Abort(status);
  return status;
}

absl::Status Runner::Allocate() {
  fsdp::Options options = placement_.options();
  for (const std::optional<fsdp::UnitId>& unit : placement_.shared_) {
    ABSL_ASSIGN_OR_RETURN(holders_.emplace_back(),
                          mesh_.pipeline->Split(unit ? std::optional(0) : std::nullopt, 0, "tied"));
    if (unit.has_value()) options.shared_units.push_back({*unit, holders_.back().get()});
  }
  ABSL_ASSIGN_OR_RETURN(shards_, fsdp::ShardManager::Create(mesh_, placement_.units(), options));
  Device& device = shards_->device();
  ABSL_ASSIGN_OR_RETURN(transfers_, device.CreateHighPriorityStream());
  if (options.trace != nullptr) options.trace->NameTrack(*transfers_, "transfers");
  ABSL_ASSIGN_OR_RETURN(ready_, device.CreateEvent());
  for (const Placement::BufferSpec& spec : placement_.buffers_) {
    TransferBuffer& buffer = buffers_.emplace_back();
    const std::vector<TensorSpec>& tensors = placement_.outputs_[spec.stage];
    for (int i = 0; i < std::ssize(tensors); ++i) {
      auto& [memory, label] = buffer.tensors.emplace_back();
      if (!spec.Holds(tensors[i])) continue;
      label = (spec.gradients ? "the gradient of " : "") + NameOfOutput(spec.stage, tensors, i);
      ABSL_ASSIGN_OR_RETURN(
          memory, device.Allocate(tensors[i].dtype, tensors[i].max_count, Purpose::kActivations));
      ABSL_RETURN_IF_ERROR(transfers_->Zero(memory.view()));  // A stage need not write all of it.
    }
  }
  return transfers_->Synchronize();
}

std::vector<View> Runner::ViewsOf(int index, const TensorCounts& counts, int round) const {
  std::vector<View> views;
  if (index == Placement::kNone) return views;
  const std::vector<TransferTensor>& tensors = buffers_[index].tensors;
  views.reserve(tensors.size());
  for (int i = 0; i < std::ssize(tensors); ++i) {
    const View whole = tensors[i].memory.view();
    const int64_t count = counts.Of(placement_.buffers_[index].stage, i, round);
    views.push_back(whole.First(whole.empty() ? 0 : count));
  }
  return views;
}

// A tensor with no elements still has its message, so that the two ranks' messages pair up even if
// their counts differ.
absl::Status Runner::Transfer(int index, absl::Span<const View> views, Direction direction,
                              int other_stage, std::optional<int> microbatch, Stream& stream) {
  const std::vector<TransferTensor>& tensors = buffers_[index].tensors;
  const comm::Rank peer(placement_.shape().rank_of_stage[other_stage]);
  std::vector<comm::Message> messages;
  messages.reserve(tensors.size());
  for (int i = 0; i < std::ssize(tensors); ++i) {
    if (tensors[i].memory.view().empty()) continue;
    messages.push_back({direction, views[i], peer, {tensors[i].label, microbatch}});
  }
  if (messages.empty()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(stream.Record(*ready_));
  ABSL_RETURN_IF_ERROR(transfers_->WaitFor(*ready_));
  if (Trace* trace = placement_.options().trace; trace != nullptr) {
    const std::string verb = direction == Direction::kSend ? "send" : "receive";
    for (const comm::Message& message : messages) {
      trace->Mark(*transfers_, {verb, absl::StrCat(verb, " ", message.label.text), microbatch});
    }
  }
  ABSL_ASSIGN_OR_RETURN(buffers_[index].transfer, mesh_.pipeline->Exchange(*transfers_, messages));
  return absl::OkStatus();
}

absl::Status Runner::Claim(int index, Stream& stream) {
  if (index == Placement::kNone) return absl::OkStatus();
  return std::exchange(buffers_[index].transfer, comm::Future()).Wait(stream);
}

// A tied unit may serve another stage later, so it stays, and is reduced, until the step's end.
absl::Status Runner::ForUnits(const Task& task, fsdp::Step& step) {
  const std::vector<fsdp::UnitId>& units = placement_.stages()[task.local_stage].units;
  if (task.action.kind == Kind::kUnshard) {
    for (size_t i = 0; i < units.size(); ++i) {
      ABSL_RETURN_IF_ERROR(shards_->Unshard(units[task.for_backward ? units.size() - 1 - i : i]));
    }
    return absl::OkStatus();
  }
  for (const fsdp::UnitId unit : units | std::views::reverse) {
    if (placement_.units()[unit.value()].tied) continue;
    ABSL_RETURN_IF_ERROR(task.action.kind == Kind::kReshard ? shards_->Reshard(unit)
                                                            : step.ReduceGradients(unit));
  }
  return absl::OkStatus();
}

absl::Status Runner::Execute(const Task& task, fsdp::Step& step, Stream& stream, Stage& stage,
                             const TensorCounts& counts) {
  const auto [kind, number, round] = task.action;
  if (kind == Kind::kUnshard || kind == Kind::kReshard || kind == Kind::kReduceGradients) {
    return ForUnits(task, step);
  }
  Work work = {.microbatch = step.microbatch(round),
               .round = round,
               .slot = task.slot,
               .idle = round >= std::ssize(step.local_microbatches())};
  if (work.idle && !needs_idle_stages_) return absl::OkStatus();
  const auto views_of = [&](int index) {
    return work.idle ? std::vector<View>() : ViewsOf(index, counts, work.round);
  };
  const auto transfer = [&](int index, Direction direction, int other_stage) {
    if (work.idle) return absl::OkStatus();  // So are all other ranks of this pipeline.
    return Transfer(index, views_of(index), direction, other_stage, work.microbatch.value(),
                    stream);
  };
  switch (kind) {
    case Kind::kSendForward:
      return transfer(task.output, Direction::kSend, number + 1);
    case Kind::kReceiveForward:
      return transfer(task.input, Direction::kReceive, number - 1);
    case Kind::kSendBackward:
      return transfer(task.input_gradient, Direction::kSend, number - 1);
    case Kind::kReceiveBackward:
      return transfer(task.output_gradient, Direction::kReceive, number + 1);
    default:
      break;
  }
  const auto lend = [&](int index, std::vector<View>& all, View& first) {
    all = views_of(index);
    first = FirstOf(all);
    return Claim(index, stream);
  };
  ABSL_RETURN_IF_ERROR(lend(task.input, work.inputs, work.input));
  ABSL_RETURN_IF_ERROR(lend(task.output, work.outputs, work.output));
  ABSL_RETURN_IF_ERROR(lend(task.output_gradient, work.output_gradients, work.output_gradient));
  ABSL_RETURN_IF_ERROR(lend(task.input_gradient, work.input_gradients, work.input_gradient));
  if (kind == Kind::kForward) return stage.Forward(step, stream, work);
  if (kind == Kind::kBackward) return stage.Backward(step, stream, work);
  return kind == Kind::kInputGradients ? stage.InputGradients(step, stream, work)
                                       : stage.WeightGradients(step, stream, work);
}

absl::Status Runner::Conclude(absl::Status status, Stream& stream) {
  for (int index = 0; index < std::ssize(buffers_); ++index) {
    if (!status.ok()) mesh_.pipeline->Abort(status);
    status.Update(Claim(index, stream));
  }
  if (!status.ok()) mesh_.world->Abort(status);
  return status;
}

absl::Status Runner::RunTasks(fsdp::Step& step, Stream& stream, absl::Span<Stage* const> stages,
                              const TensorCounts& counts) {
  if (stages.size() != placement_.stages().size() || std::ranges::count(stages, nullptr) > 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("this rank needs ", placement_.stages().size(), " stages, none of them null"));
  }
  if (step.rounds() != placement_.shape().microbatches) {
    return absl::InvalidArgumentError(
        absl::StrCat("the schedule has ", placement_.shape().microbatches,
                     " microbatches, but the step has ", step.rounds(), " for each pipeline"));
  }
  if (step.has_idle_round() && needs_idle_stages_ && !placement_.joins_idle_rounds_) {
    return absl::InvalidArgumentError(absl::StrCat(
        "pipeline ", mesh_.data_rank(),
        " has no microbatch in the step's last round, and with experts or "
        "`reduce_every_microbatch` its stages must still join the collectives; begin the step "
        "with ",
        step.rounds() * mesh_.data_size(),
        " global_microbatches, or obey `Work::idle` and set `joins_idle_rounds` in all stages"));
  }
  absl::Status status;
  for (auto task = placement_.tasks_.begin(); status.ok() && task != placement_.tasks_.end();
       ++task) {
    status = Execute(*task, step, stream, *stages[task->local_stage], counts);
  }
  for (int unit = 0; unit < std::ssize(placement_.units()); ++unit) {
    status.Update(shards_->Reshard(fsdp::UnitId(unit)));
  }
  return status;
}

absl::Status Runner::Run(fsdp::Step& step, Stream& stream, absl::Span<Stage* const> stages) {
  return Conclude(RunTasks(step, stream, stages, TensorCounts(placement_.outputs_)), stream);
}

absl::Status Runner::RunSized(fsdp::Step& step, Stream& stream, absl::Span<Stage* const> stages,
                              absl::FunctionRef<int64_t(int, int, fsdp::MicrobatchId)> count) {
  TensorCounts counts(placement_.outputs_);
  absl::Status status;
  for (const fsdp::MicrobatchId microbatch : step.local_microbatches()) {
    status.Update(
        counts.AddRound([&](int stage, int tensor) { return count(stage, tensor, microbatch); },
                        absl::StrCat("microbatch ", microbatch)));
  }
  if (status.ok()) status = counts.Announce(*mesh_.pipeline, *transfers_);
  if (status.ok()) status = RunTasks(step, stream, stages, counts);
  return Conclude(std::move(status), stream);
}

// Microbatch 0 has its forwards in the order of the stages, and a buffer at each boundary.
absl::Status Runner::RunForwards(Stream& stream, const TensorCounts& counts,
                                 ForwardTensors forward) {
  const auto transfer = [&](int index, absl::Span<const View> views, Direction direction,
                            int other_stage) {
    const bool is_remote =
        index != Placement::kNone &&
        placement_.shape().rank_of_stage[other_stage] != mesh_.pipeline->rank().value();
    return is_remote ? Transfer(index, views, direction, other_stage, {}, stream)
                     : absl::OkStatus();
  };
  for (const Task& task : placement_.tasks_) {
    if (task.action.kind != Kind::kForward || task.action.microbatch != 0) continue;
    const std::vector<View> inputs = ViewsOf(task.input, counts, 0);
    const std::vector<View> outputs = ViewsOf(task.output, counts, 0);
    ABSL_RETURN_IF_ERROR(transfer(task.input, inputs, Direction::kReceive, task.action.stage - 1));
    ABSL_RETURN_IF_ERROR(Claim(task.input, stream));
    ABSL_RETURN_IF_ERROR(Claim(task.output, stream));
    ABSL_RETURN_IF_ERROR(forward(task.local_stage, inputs, outputs));
    ABSL_RETURN_IF_ERROR(transfer(task.output, outputs, Direction::kSend, task.action.stage + 1));
  }
  return absl::OkStatus();
}

absl::Status Runner::Evaluate(
    Stream& stream, absl::FunctionRef<absl::Status(int index, View input, View output)> forward) {
  const auto on_first = [&](int index, absl::Span<const View> inputs,
                            absl::Span<const View> outputs) {
    return forward(index, FirstOf(inputs), FirstOf(outputs));
  };
  return Conclude(RunForwards(stream, TensorCounts(placement_.outputs_), on_first), stream);
}

absl::Status Runner::EvaluateSized(Stream& stream, absl::FunctionRef<int64_t(int, int)> count,
                                   ForwardTensors forward) {
  TensorCounts counts(placement_.outputs_);
  absl::Status status = counts.AddRound(count, "the batch to evaluate");
  if (status.ok()) status = counts.Announce(*mesh_.pipeline, *transfers_);
  if (status.ok()) status = RunForwards(stream, counts, forward);
  return Conclude(std::move(status), stream);
}

}  // namespace shard8::pipeline
