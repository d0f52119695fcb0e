#include "tests/fsdp/mesh/parallel_stage.h"

namespace shard8::testing {

ParallelStage::Values ParallelStage::NewValues() {
  Values values;
  for (View& view : values) {
    view =
        rank_.New(DType::kF32, int64_t{mesh_.expert_size()} * RandomModel::kRows * model_.hidden);
  }
  return values;
}

void ParallelStage::Prepare(const fsdp::Step& step) {
  rounds_.resize(step.rounds());
  for (int i = 0; i < step.rounds(); ++i) {
    const int microbatch = step.microbatch(i).value();
    rounds_[i].x = rank_.Put(model_.Input(script_.step, microbatch));
    rounds_[i].tokens = rank_.Put({model_.Tokens(microbatch)});
    while (rounds_[i].layers.size() < layers_.size()) {
      rounds_[i].layers.push_back({NewValues(), NewValues()});
    }
  }
}

// The ranks of an expert group have neighbouring microbatches.
ParallelStage::Routing ParallelStage::Route(const Layer& layer, int microbatch, View x) const {
  const auto rows_of = [&](int index) {
    return index < script_.microbatches ? model_.RowsOf(layer.unit, script_.step, index)
                                        : RandomModel::Rows();
  };
  const auto [first, count] = rows_of(microbatch);
  Routing routing = {
      x.Slice(int64_t{first} * RandomModel::kWidth, int64_t{count} * RandomModel::kWidth),
      {},
      {},
      count};
  if (!layer.expert_rank.has_value()) return routing;
  routing.sent = routing.received = std::vector<int64_t>(mesh_.expert_size());
  routing.sent[*layer.expert_rank] = routing.own.count;
  routing.rows = 0;
  for (int peer = 0; peer < mesh_.expert_size() && shards_.Holds(layer.id); ++peer) {
    const int64_t rows = rows_of(microbatch - mesh_.expert_rank() + peer).count;
    routing.received[peer] = rows * RandomModel::kWidth;
    routing.rows += rows;
  }
  return routing;
}

void ParallelStage::Dispatch(const Layer& layer, const Routing& routing, View to) const {
  Stream& stream = rank_.stream();
  if (!layer.expert_rank.has_value() || mesh_.expert == nullptr) {
    Must(stream.Copy(routing.own, to.First(routing.own.count)));
  } else {
    Must(Must(mesh_.expert->AllToAllV(stream, routing.own, routing.sent, to, routing.received))
             .Wait(stream));
  }
}

void ParallelStage::Combine(const Layer& layer, const Routing& routing, View from) const {
  Stream& stream = rank_.stream();
  if (layer.expert_rank.has_value() && mesh_.expert != nullptr) {
    Must(Must(mesh_.expert->AllToAllV(stream, from, routing.received, returned_, routing.sent))
             .Wait(stream));
    from = returned_;
  }
  const View own = routing.own;
  Must(stream.Matmul({{one_, 1, 1}, {from.First(own.count), 1, own.count}, own, own}));
}

void ParallelStage::SumOverTensorGroup(View values) const {
  if (mesh_.tensor == nullptr || values.empty()) return;
  Must(Must(mesh_.tensor->AllReduceInPlace(rank_.stream(), values, comm::ReduceOp::kSum))
           .Wait(rank_.stream()));
}

int64_t ParallelStage::WidthOf(int index) const {
  return index == RandomModel::kDown ? model_.hidden / mesh_.tensor_size() : RandomModel::kWidth;
}

Matrix ParallelStage::RowsOf(const Values& values, int index, int64_t rows) const {
  return {values[index].First(rows * WidthOf(index)), rows, WidthOf(index)};
}

// As the right operand of the forward product.
Matrix ParallelStage::WeightOf(const fsdp::Pass& pass, int param) const {
  const int64_t in = WidthOf(param), out = WidthOf(param + 1);
  return param < RandomModel::kUp ? Matrix{pass.param(param), in, out}
                                  : Matrix{pass.param(param), out, in}.T();
}

absl::Status ParallelStage::Forward(fsdp::Step& step, Stream& stream, const pipeline::Work& work) {
  const Round& round = rounds_[work.round];
  if (!work.input.empty()) Must(stream.Copy(work.input, round.x));
  for (size_t i = 0; i < layers_.size(); ++i) {
    const Values& values = round.layers[i].values;
    const Routing routing = Route(layers_[i], work.microbatch.value(), round.x);
    Dispatch(layers_[i], routing, values.front());
    if (shards_.Holds(layers_[i].id)) {
      const fsdp::Pass pass = Must(step.Forward(layers_[i].id, work.microbatch, stream));
      for (int param = 0; param < RandomModel::kParams; ++param) {
        Must(stream.Matmul({RowsOf(values, param, routing.rows), WeightOf(pass, param),
                            RowsOf(values, param + 1, routing.rows).view}));
      }
      SumOverTensorGroup(RowsOf(values, RandomModel::kParams, routing.rows).view);
    }
    Combine(layers_[i], routing, values.back());
  }
  if (!work.output.empty()) return stream.Copy(round.x, work.output);
  const int microbatch = work.microbatch.value();
  if (!model_.counts_tokens || microbatch >= script_.microbatches) return absl::OkStatus();
  return microbatch % 2 == 0 ? step.AddToDivisor(model_.Tokens(microbatch))
                             : step.AddToDivisor(stream, round.tokens);
}

// Computes the weight gradients, and closes the pass.
void ParallelStage::FinishTurn(Turn& turn) {
  Stream& stream = rank_.stream();
  fsdp::Pass pass = std::exchange(turn.backward, std::nullopt).value();
  for (int param = 0; turn.rows.has_value() && param < RandomModel::kParams; ++param) {
    const fsdp::Gradient dw = pass.grad(param);
    if (dw.view.empty()) continue;
    const Matrix x = RowsOf(turn.values, param, *turn.rows),
                 dy = RowsOf(turn.gradients, param + 1, *turn.rows);
    const bool transposed = param >= RandomModel::kUp;
    Must(stream.Matmul({transposed ? dy.T() : x.T(), transposed ? x : dy, dw.view, dw.addend()}));
    if (script_.poison-- == 0) {
      Must(stream.Copy(infinity_, dw.view.Slice(model_.seed % dw.view.count, 1)));
      script_.poisoned = true;
    }
    Must(pass.GradReady(param));
  }
  Must(pass.Close());
}

absl::Status ParallelStage::Propagate(fsdp::Step& step, Stream& stream, const pipeline::Work& work,
                                      bool paused) {
  Round& round = rounds_[work.round];
  if (!work.output_gradient.empty()) Must(stream.Copy(work.output_gradient, round.x));
  for (int i = static_cast<int>(layers_.size()) - 1; i >= 0; --i) {
    const Layer& layer = layers_[i];
    Turn& turn = round.layers[i];
    const Routing routing = Route(layer, work.microbatch.value(), round.x);
    Dispatch(layer, routing, turn.gradients.back());
    if (shards_.Holds(layer.id)) {
      const bool reports =
          routing.rows > 0 || (layer.expert_rank.has_value() && model_.reports_empty);
      constexpr std::array<int, RandomModel::kParams> kNoUses = {};
      fsdp::BackwardOptions options = {.paused = paused};
      if (!reports) options = {0, kNoUses, paused};
      turn.rows = reports ? std::optional(routing.rows) : std::nullopt;
      fsdp::Pass& pass =
          turn.backward.emplace(Must(step.Backward(layer.id, work.microbatch, stream, options)));
      for (int param = RandomModel::kParams - 1; reports && param >= 0; --param) {
        const View dx = RowsOf(turn.gradients, param, routing.rows).view;
        Must(stream.Matmul(
            {RowsOf(turn.gradients, param + 1, routing.rows), WeightOf(pass, param).T(), dx}));
        if (param == RandomModel::kPre) SumOverTensorGroup(dx);
      }
      if (reports) Must(pass.InputGradReady(0));
      if (!paused) FinishTurn(turn);
    }
    Combine(layer, routing, turn.gradients.front());
  }
  return work.input_gradient.empty() ? absl::OkStatus() : stream.Copy(round.x, work.input_gradient);
}

absl::Status ParallelStage::Backward(fsdp::Step& step, Stream& stream, const pipeline::Work& work) {
  return Propagate(step, stream, work, /*paused=*/false);
}

absl::Status ParallelStage::InputGradients(fsdp::Step& step, Stream& stream,
                                           const pipeline::Work& work) {
  return Propagate(step, stream, work, /*paused=*/true);
}

absl::Status ParallelStage::WeightGradients(fsdp::Step& /*step*/, Stream& /*stream*/,
                                            const pipeline::Work& work) {
  for (Turn& turn : rounds_[work.round].layers) {
    if (!turn.backward.has_value()) continue;
    Must(turn.backward->Resume());
    FinishTurn(turn);
  }
  return absl::OkStatus();
}

}  // namespace shard8::testing
