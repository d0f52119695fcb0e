#include "tests/fsdp/toy.h"

#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"

namespace shard8::testing {

fsdp::ParamSpec Vector(std::string name, int64_t count, bool trainable) {
  return {.name = std::move(name),
          .shape = {count},
          .trainable = trainable,
          .init = [](int64_t offset, absl::Span<float> values) {
            std::iota(values.begin(), values.end(), static_cast<float>(offset + 1));
            return absl::OkStatus();
          }};
}

Floats Counting(int64_t count) {
  Floats values(count);
  std::iota(values.begin(), values.end(), 1.0F);
  return values;
}

std::vector<fsdp::UnitSpec> Stack(int units, int64_t count) {
  std::vector<fsdp::UnitSpec> specs;
  specs.reserve(units);
  for (int i = 0; i < units; ++i) {
    specs.push_back({absl::StrCat("u", i), {Vector(absl::StrCat("w", i), count)}});
  }
  return specs;
}

Toy::Toy(Rank& rank, const std::vector<fsdp::UnitSpec>& units, const fsdp::Options& options,
         int replicas)
    : rank_(rank),
      units_(units),
      groups_(Must(comm::MeshGroups::Split(rank.ranks(), {replicas}))),
      shards_(Must(fsdp::ShardManager::Create(mesh(), units, options))),
      one_(rank.Put({1})) {}

fsdp::Step Toy::Begin(int microbatches, std::optional<float> divisor) const {
  return Must(shards_->BeginStep({microbatches == 0 ? rank_.size() : microbatches, divisor}));
}

fsdp::Pass Toy::Forward(fsdp::Step& step, int unit, int round) const {
  return Must(step.Forward(UnitId(unit), step.microbatch(round), rank_.stream()));
}

fsdp::Pass Toy::Backward(fsdp::Step& step, int unit, int round,
                         const fsdp::BackwardOptions& options) const {
  return Must(step.Backward(UnitId(unit), step.microbatch(round), rank_.stream(), options));
}

fsdp::StepResult Toy::Finish(fsdp::Step& step) const { return Must(step.Finish(rank_.stream())); }

void Toy::Produce(fsdp::Pass& pass, int param, const Floats& values) const {
  const fsdp::Gradient gradient = pass.grad(param);
  Must(rank_.stream().Matmul({.a = {one_, 1, 1},
                              .b = {rank_.Put(values), 1, std::ssize(values)},
                              .out = gradient.view,
                              .addend = gradient.addend()}));
  Must(pass.GradReady(param));
}

void Toy::Produce(fsdp::Pass& pass, int param, float value) const {
  Produce(pass, param, Floats(pass.grad(param).view.count, value));
}

void Toy::RunRound(fsdp::Step& step, int round, float value) const {
  const auto units = static_cast<int>(units_.size());
  for (int unit = 0; unit < units; ++unit) Must(Forward(step, unit, round).Close());
  for (int unit = units - 1; unit >= 0; --unit) {
    fsdp::Pass pass = Backward(step, unit, round);
    for (int param = 0; param < std::ssize(units_[unit].params); ++param) {
      if (units_[unit].params[param].trainable) Produce(pass, param, value);
    }
    for (int input = 0; input < units_[unit].inputs; ++input) Must(pass.InputGradReady(input));
    Must(pass.Close());
  }
}

Floats Toy::Assemble(int param, View slice) const {
  const fsdp::ParamShard& shard = shards_->params()[param];
  const std::vector<int64_t>& shape = shard.spec->shape;
  const View whole =
      rank_.Put(Floats(std::accumulate(shape.begin(), shape.end(), 1, std::multiplies())));
  const View own = whole.Slice(shard.offset, slice.count);
  if (slice.dtype == own.dtype) {
    Must(rank_.stream().Copy(slice, own));
  } else {
    rank_.Set(own, rank_.Get(slice));
  }
  Must(rank_.Complete(mesh().shard->AllReduceInPlace(rank_.stream(), whole, comm::ReduceOp::kSum)));
  return rank_.Get(whole);
}

Floats Toy::Gradient(int param) const {
  return Assemble(param, shards_->params()[param].gradients);
}

Floats Toy::Weights(int param) const { return Assemble(param, shards_->params()[param].weights); }

}  // namespace shard8::testing
