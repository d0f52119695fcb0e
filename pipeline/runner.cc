#include "pipeline/runner.h"

#include <algorithm>
#include <ranges>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace shard8::pipeline {
namespace {

using Kind = Action::Kind;
using Direction = comm::Message::Direction;

std::vector<comm::Fact> FactsOf(const Schedule& schedule, absl::Span<const StageSpec> stages) {
  std::vector<comm::Fact> facts;
  for (size_t rank = 0; rank < schedule.ranks.size(); ++rank) {
    for (size_t i = 0; i < schedule.ranks[rank].size(); ++i) {
      facts.push_back(
          {absl::StrCat("action ", i, " of pipeline rank ", rank), Name(schedule.ranks[rank][i])});
    }
  }
  for (size_t i = 0; i < stages.size(); ++i) {
    std::string text =
        absl::StrCat(stages[i].output_count, " ", Name(stages[i].output_dtype), " from");
    for (const fsdp::UnitSpec& unit : stages[i].units) {
      absl::StrAppend(&text, " ", unit.name, unit.needs_backward() ? "" : " (no backward)");
    }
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
    : mesh_(mesh), placement_(std::move(placement)) {}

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
  for (const auto& [dtype, count, label] : placement_.buffers_) {
    ABSL_ASSIGN_OR_RETURN(Buffer buffer, device.Allocate(dtype, count, Purpose::kActivations));
    ABSL_RETURN_IF_ERROR(transfers_->Zero(buffer.view()));  // A short batch sends all of it.
    buffers_.push_back({std::move(buffer), comm::Future()});
  }
  return transfers_->Synchronize();
}

absl::Status Runner::Transfer(int index, Direction direction, int other_stage,
                              std::optional<int> microbatch, Stream& stream) {
  ABSL_RETURN_IF_ERROR(stream.Record(*ready_));
  ABSL_RETURN_IF_ERROR(transfers_->WaitFor(*ready_));
  const comm::Message message = {direction,
                                 buffers_[index].buffer.view(),
                                 comm::Rank(placement_.shape().rank_of_stage[other_stage]),
                                 {placement_.buffers_[index].label, microbatch}};
  if (Trace* trace = placement_.options().trace; trace != nullptr) {
    const std::string verb = direction == Direction::kSend ? "send" : "receive";
    trace->Mark(*transfers_, {verb, absl::StrCat(verb, " ", message.label.text), microbatch});
  }
  ABSL_ASSIGN_OR_RETURN(buffers_[index].transfer, mesh_.pipeline->Exchange(*transfers_, {message}));
  return absl::OkStatus();
}

absl::StatusOr<View> Runner::Claim(int index, Stream& stream) {
  if (index == Placement::kNone) return View{};
  ABSL_RETURN_IF_ERROR(std::exchange(buffers_[index].transfer, comm::Future()).Wait(stream));
  return buffers_[index].buffer.view();
}

// A tied unit may serve another stage later, so it stays, and is reduced, until the step's end.
absl::Status Runner::ForUnits(const Task& task, fsdp::Step& step) {
  const std::vector<fsdp::UnitId>& units = placement_.stages()[task.local_stage].units;
  if (task.action.kind == Kind::kUnshard) {
    for (const fsdp::UnitId unit : units) ABSL_RETURN_IF_ERROR(shards_->Unshard(unit));
    return absl::OkStatus();
  }
  for (const fsdp::UnitId unit : units | std::views::reverse) {
    if (placement_.units()[unit.value()].tied) continue;
    ABSL_RETURN_IF_ERROR(task.action.kind == Kind::kReshard ? shards_->Reshard(unit)
                                                            : step.ReduceGradients(unit));
  }
  return absl::OkStatus();
}

absl::Status Runner::Execute(const Task& task, fsdp::Step& step, Stream& stream, Stage& stage) {
  const auto [kind, number, round] = task.action;
  if (kind == Kind::kUnshard || kind == Kind::kReshard || kind == Kind::kReduceGradients) {
    return ForUnits(task, step);
  }
  if (round >= std::ssize(step.local_microbatches())) return absl::OkStatus();
  Work work = {.microbatch = step.microbatch(round), .round = round, .slot = task.slot};
  const int microbatch = work.microbatch.value();
  switch (kind) {
    case Kind::kSendForward:
      return Transfer(task.output, Direction::kSend, number + 1, microbatch, stream);
    case Kind::kReceiveForward:
      return Transfer(task.input, Direction::kReceive, number - 1, microbatch, stream);
    case Kind::kSendBackward:
      return Transfer(task.input_gradient, Direction::kSend, number - 1, microbatch, stream);
    case Kind::kReceiveBackward:
      return Transfer(task.output_gradient, Direction::kReceive, number + 1, microbatch, stream);
    default:
      break;
  }
  ABSL_ASSIGN_OR_RETURN(work.input, Claim(task.input, stream));
  ABSL_ASSIGN_OR_RETURN(work.output, Claim(task.output, stream));
  ABSL_ASSIGN_OR_RETURN(work.output_gradient, Claim(task.output_gradient, stream));
  ABSL_ASSIGN_OR_RETURN(work.input_gradient, Claim(task.input_gradient, stream));
  if (kind == Kind::kForward) return stage.Forward(step, stream, work);
  if (kind == Kind::kBackward) return stage.Backward(step, stream, work);
  return kind == Kind::kInputGradients ? stage.InputGradients(step, stream, work)
                                       : stage.WeightGradients(step, stream, work);
}

absl::Status Runner::Conclude(absl::Status status, Stream& stream) {
  for (int index = 0; index < std::ssize(buffers_); ++index) {
    if (!status.ok()) mesh_.pipeline->Abort(status);
    status.Update(Claim(index, stream).status());
  }
  if (!status.ok()) mesh_.world->Abort(status);
  return status;
}

absl::Status Runner::Run(fsdp::Step& step, Stream& stream, absl::Span<Stage* const> stages) {
  absl::Status status;
  if (stages.size() != placement_.stages().size() || std::ranges::count(stages, nullptr) > 0) {
    status = absl::InvalidArgumentError(
        absl::StrCat("this rank needs ", placement_.stages().size(), " stages, none of them null"));
  } else if (step.rounds() != placement_.shape().microbatches) {
    status = absl::InvalidArgumentError(
        absl::StrCat("the schedule has ", placement_.shape().microbatches,
                     " microbatches, but the step has ", step.rounds(), " for each pipeline"));
  }
  for (auto task = placement_.tasks_.begin(); status.ok() && task != placement_.tasks_.end();
       ++task) {
    status = Execute(*task, step, stream, *stages[task->local_stage]);
  }
  for (int unit = 0; unit < std::ssize(placement_.units()); ++unit) {
    status.Update(shards_->Reshard(fsdp::UnitId(unit)));
  }
  return Conclude(std::move(status), stream);
}

absl::Status Runner::Evaluate(
    Stream& stream, absl::FunctionRef<absl::Status(int index, View input, View output)> forward) {
  const auto is_remote = [&](int stage) {
    return placement_.shape().rank_of_stage[stage] != mesh_.pipeline->rank().value();
  };
  // Microbatch 0 has its forwards in the order of the stages, and a buffer at each boundary.
  const auto evaluate = [&](const Task& task) -> absl::Status {
    const int stage = task.action.stage;
    if (task.input != Placement::kNone && is_remote(stage - 1)) {
      ABSL_RETURN_IF_ERROR(Transfer(task.input, Direction::kReceive, stage - 1, {}, stream));
    }
    ABSL_ASSIGN_OR_RETURN(const View input, Claim(task.input, stream));
    ABSL_ASSIGN_OR_RETURN(const View output, Claim(task.output, stream));
    ABSL_RETURN_IF_ERROR(forward(task.local_stage, input, output));
    if (output.empty() || !is_remote(stage + 1)) return absl::OkStatus();
    return Transfer(task.output, Direction::kSend, stage + 1, {}, stream);
  };
  absl::Status status;
  for (const Task& task : placement_.tasks_) {
    if (status.ok() && task.action.kind == Kind::kForward && task.action.microbatch == 0) {
      status = evaluate(task);
    }
  }
  return Conclude(std::move(status), stream);
}

}  // namespace shard8::pipeline
