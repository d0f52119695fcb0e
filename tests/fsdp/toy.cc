#include "tests/fsdp/toy.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tests/support/reference.h"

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

fsdp::Initializer From(Floats values) {
  return [values = std::move(values)](int64_t offset, absl::Span<float> to) {
    std::copy_n(values.begin() + offset, to.size(), to.begin());
    return absl::OkStatus();
  };
}

fsdp::ParamSpec RandomMatrix(std::string name, int64_t rows, int64_t cols,
                             std::optional<int> tensor_dim) {
  const Floats values = Random(rows * cols, name.size());
  return {.name = std::move(name),
          .shape = {rows, cols},
          .init = From(values),
          .tensor_dim = tensor_dim};
}

Floats PartOf(const fsdp::ParamSpec& param, const Floats& whole, const comm::Mesh& mesh) {
  if (!param.tensor_dim.has_value()) return whole;
  const int64_t size = param.shape[*param.tensor_dim];
  const int64_t stride = std::accumulate(param.shape.begin() + *param.tensor_dim + 1,
                                         param.shape.end(), 1, std::multiplies());
  Floats part;
  for (int64_t i = 0; i < std::ssize(whole); ++i) {
    if (i / stride % size * mesh.tensor_size() / size == mesh.tensor_rank()) {
      part.push_back(whole[i]);
    }
  }
  return part;
}

Floats GatherWhole(Rank& rank, fsdp::ShardManager& shards, int param, bool gradient) {
  const std::vector<int64_t>& shape = shards.params()[param].spec->shape;
  const View whole =
      rank.New(DType::kF32, std::accumulate(shape.begin(), shape.end(), 1, std::multiplies()));
  Must(Must(shards.Read(rank.stream())).Gather({param, gradient}, whole));
  return rank.Get(whole);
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
    : Toy(rank, units, options, comm::MeshShape{replicas}) {}

Toy::Toy(Rank& rank, const std::vector<fsdp::UnitSpec>& units, const fsdp::Options& options,
         const comm::MeshShape& shape)
    : rank_(rank),
      units_(units),
      groups_(Must(comm::MeshGroups::Split(rank.ranks(), shape))),
      shards_(Must(fsdp::ShardManager::Create(mesh(), units, options))),
      one_(rank.Put({1})) {}

fsdp::Step Toy::Begin(int microbatches, std::optional<float> divisor) const {
  return Must(shards_->BeginStep({microbatches == 0 ? mesh().data_size() : microbatches, divisor}));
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

fsdp::StepResult Toy::RunStep(const std::function<Floats(int param)>& gradient) const {
  fsdp::Step step = Begin(/*microbatches=*/0, /*divisor=*/1);
  int first = 0;
  for (int unit = 0; unit < std::ssize(units_); first += std::ssize(units_[unit++].params)) {
    if (!shards_->Holds(UnitId(unit))) continue;
    // Of all microbatches that reach the unit, only the first has a gradient.
    const bool is_expert = units_[unit].expert_rank.has_value();
    const bool is_first = mesh().data_rank() < (is_expert ? mesh().expert_size() : 1);
    fsdp::Pass pass = Backward(step, unit, 0, {.inputs = 0});
    for (int i = 0; i < std::ssize(units_[unit].params); ++i) {
      if (pass.grad(i).view.empty()) continue;
      const Floats part = PartOf(units_[unit].params[i], gradient(first + i), mesh());
      Produce(pass, i, is_first ? part : Floats(part.size()));
    }
  }
  return Finish(step);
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
