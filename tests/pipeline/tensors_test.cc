// Stages that pass several tensors of varying sizes. Each stage multiplies a token's value by the
// weight that its position picks, and the loss is half the square of the last values.

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "pipeline/generators.h"
#include "pipeline/runner.h"
#include "tests/pipeline/failure_of.h"
#include "tests/pipeline/random_schedule.h"
#include "tests/support/back_end.h"
#include "tests/support/bench.h"

namespace shard8::testing {
namespace {

using Positions = std::vector<uint32_t>;

enum TensorIndex : uint8_t { kPositions, kValues, kSide };

constexpr int kTableSize = 5, kMaxTokens = 6, kMaxSide = 2;

// Microbatch 1 has no tokens, and microbatch 2 the most.
int TokensOf(int microbatch) { return std::array{3, 0, kMaxTokens, 1, 4}[microbatch % 5]; }

int64_t CountOf(int stage, int tensor, fsdp::MicrobatchId microbatch) {
  return tensor == kSide ? (stage + microbatch.value()) % (kMaxSide + 1)
                         : TokensOf(microbatch.value());
}

float FirstValue(int microbatch, int token) { return 1 + 0.25F * (microbatch - token); }

// What a stage puts in its BF16 tensor. The next stage returns `-1` times that as the gradient.
Floats SideOf(int stage, fsdp::MicrobatchId microbatch, float sign = 1) {
  Floats side(CountOf(stage, kSide, microbatch));
  for (int i = 0; i < std::ssize(side); ++i) side[i] = sign * (1 + i + stage + microbatch.value());
  return side;
}

float TableEntry(int stage, int64_t index) { return 0.5F + 0.125F * (stage + 2 * index); }

std::vector<pipeline::StageSpec> TableStages(int count) {
  std::vector<pipeline::StageSpec> stages(count);
  for (int stage = 0; stage < count; ++stage) {
    const auto init = [stage](int64_t offset, absl::Span<float> values) {
      for (float& value : values) value = TableEntry(stage, offset++);
      return absl::OkStatus();
    };
    const std::string name = absl::StrCat(stage);
    stages[stage] = {
        .units = {{name, {{.name = name, .shape = {kTableSize}, .init = init}}, /*inputs=*/0}},
        .outputs = {{"positions", DType::kU32, kMaxTokens, /*has_gradient=*/false},
                    {"values", DType::kF32, kMaxTokens},
                    {"side", DType::kBF16, kMaxSide}}};
  }
  return stages;
}

// A token starts at its index plus its microbatch, and moves on by one position in each stage.
Floats LastValues(int stages, int microbatch) {
  Floats values(TokensOf(microbatch));
  for (int token = 0; token < std::ssize(values); ++token) {
    values[token] = FirstValue(microbatch, token);
    for (int stage = 0; stage < stages; ++stage) {
      values[token] *= TableEntry(stage, (token + microbatch + stage) % kTableSize);
    }
  }
  return values;
}

Floats TableGradient(int stage, int stages, int microbatches) {
  Floats gradient(kTableSize);
  for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
    const Floats last = LastValues(stages, microbatch);
    for (int token = 0; token < std::ssize(last); ++token) {
      const int index = (token + microbatch + stage) % kTableSize;
      gradient[index] += last[token] * last[token] / TableEntry(stage, index) / microbatches;
    }
  }
  return gradient;
}

// It computes on the host, and keeps no activations: its inputs stay until its last call.
class TableStage final : public pipeline::Stage {
 public:
  TableStage(Rank& rank, const pipeline::LocalStage& local)
      : rank_(rank), stage_(local.stage), unit_(local.units.front()) {}

  Floats Multiply(const fsdp::Pass& pass, fsdp::MicrobatchId microbatch,
                  absl::Span<const View> inputs, absl::Span<const View> outputs) const {
    auto [positions, values] = Read(microbatch, inputs);
    const Floats table = rank_.Get(pass.param(0));
    for (size_t i = 0; i < values.size(); ++i) values[i] *= table[positions[i]++ % kTableSize];
    if (outputs.empty()) return values;
    Expect(outputs[kPositions].count == std::ssize(positions));
    Must(rank_.stream().Upload(positions.data(), outputs[kPositions]));
    Write(outputs[kValues], values);
    Write(outputs[kSide], SideOf(stage_, microbatch));
    return values;
  }

  absl::Status Forward(fsdp::Step& step, Stream& stream, const pipeline::Work& work) override {
    Expect(work.inputs.empty() || work.input.data == work.inputs.front().data);
    Multiply(Must(step.Forward(unit_, work.microbatch, stream)), work.microbatch, work.inputs,
             work.outputs);
    return absl::OkStatus();
  }

  absl::Status Backward(fsdp::Step& step, Stream& stream, const pipeline::Work& work) override {
    fsdp::Pass pass = Must(step.Backward(unit_, work.microbatch, stream));
    const auto [positions, values] = Read(work.microbatch, work.inputs);
    Floats flow = Multiply(pass, work.microbatch, work.inputs, {});
    if (!work.output_gradients.empty()) {
      Expect(work.output_gradients[kPositions].empty());
      ExpectEqual(rank_.Get(work.output_gradients[kSide]), SideOf(stage_, work.microbatch, -1));
      flow = rank_.Get(work.output_gradients[kValues]);
    }
    const Floats table = rank_.Get(pass.param(0));
    Floats gradient(kTableSize);
    for (size_t i = 0; i < values.size(); ++i) {
      gradient[positions[i] % kTableSize] += values[i] * flow.at(i);
      flow[i] *= table[positions[i] % kTableSize];
    }
    Write(pass.grad(0).view, gradient);
    if (!work.input_gradients.empty()) {
      Write(work.input_gradients[kValues], flow);
      Write(work.input_gradients[kSide], SideOf(stage_ - 1, work.microbatch, -1));
    }
    return pass.GradReady(0);
  }

 private:
  void Write(View view, const Floats& values) const {
    Expect(view.count == std::ssize(values));
    rank_.Set(view, values);
  }

  std::pair<Positions, Floats> Read(fsdp::MicrobatchId microbatch,
                                    absl::Span<const View> inputs) const {
    if (stage_ > 0) {
      ExpectEqual(rank_.Get(inputs[kSide]), SideOf(stage_ - 1, microbatch));
      return {rank_.GetRaw<uint32_t>(inputs[kPositions]), rank_.Get(inputs[kValues])};
    }
    Positions positions(TokensOf(microbatch.value()));
    Floats values(positions.size());
    for (int token = 0; token < std::ssize(values); ++token) {
      positions[token] = token + microbatch.value();
      values[token] = FirstValue(microbatch.value(), token);
    }
    return {positions, values};
  }

  Rank& rank_;
  const int stage_;
  const fsdp::UnitId unit_;
};

struct TableJob {
  TableJob(Rank& rank, const pipeline::Schedule& schedule, int stage_count)
      : rank(rank),
        groups(Must(comm::MeshGroups::Split(rank.ranks(), {1, std::ssize(schedule.ranks)}))),
        runner(Must(pipeline::Runner::Create(groups.mesh(), schedule, TableStages(stage_count)))) {
    for (const pipeline::LocalStage& local : runner->placement().stages()) {
      pointers.push_back(stages.emplace_back(std::make_unique<TableStage>(rank, local)).get());
    }
  }

  absl::Status Step(int microbatches,
                    absl::FunctionRef<int64_t(int, int, fsdp::MicrobatchId)> count) const {
    absl::StatusOr<fsdp::Step> step = runner->shards().BeginStep({microbatches});
    const absl::Status status =
        step.ok() ? runner->RunSized(*step, rank.stream(), pointers, count) : step.status();
    return status.ok() ? step->Finish(rank.stream()).status() : status;
  }

  Rank& rank;
  comm::MeshGroups groups;
  std::unique_ptr<pipeline::Runner> runner;
  std::vector<std::unique_ptr<TableStage>> stages;
  std::vector<pipeline::Stage*> pointers;
};

TEST_CASE("Tensors of several types and varying sizes give the serial gradients and output") {
  const int seed = GENERATE(range(0, Trials(20)));
  CAPTURE(seed);
  std::mt19937 random(seed);
  const auto below = [&](int count) { return static_cast<int>(random() % count); };
  const int ranks = 1 + below(3);
  const int width = 1 + below(4 / ranks);
  const int stages = std::max(2, ranks + below(3));
  const int rounds = 1 + below(4);
  const int microbatches = rounds * width - below(width);
  const pipeline::Schedule schedule = RandomSchedule(random, ranks, stages, rounds);
  OnRanks(ranks * width, [&](Rank& rank) {
    const TableJob job(rank, schedule, stages);
    Must(job.Step(microbatches, CountOf));
    for (const fsdp::ParamShard& param : job.runner->shards().params()) {
      const Floats expected = TableGradient(std::stoi(param.spec->name), stages, microbatches);
      Floats actual = expected;
      std::ranges::copy(rank.Get(param.gradients), actual.begin() + param.offset);
      ExpectClose(actual, expected, 1e-5);
    }
    const fsdp::MicrobatchId batch(seed);
    Must(job.runner->EvaluateSized(
        rank.stream(), [&](int stage, int tensor) { return CountOf(stage, tensor, batch); },
        [&](int index, absl::Span<const View> inputs, absl::Span<const View> outputs) {
          const fsdp::UnitId unit = job.runner->placement().stages()[index].units.front();
          const Floats values = job.stages[index]->Multiply(
              Must(job.runner->shards().Evaluate(unit, rank.stream())), batch, inputs, outputs);
          if (outputs.empty()) ExpectClose(values, LastValues(stages, seed), 1e-5);
          return absl::OkStatus();
        }));
  });
}

TEST_CASE("Only the bytes in use travel, and only the gradients that exist") {
  const pipeline::Schedule schedule = Must(pipeline::Generate("1f1b", 2, 3));
  OnRanks(2, [&](Rank& rank) {
    const TableJob job(rank, schedule, 2);
    Must(job.Step(3, CountOf));
    std::vector<int64_t> sent(3);
    for (const comm::Operation& operation : rank.ranks().RecentOperations()) {
      if (!operation.name.starts_with("send")) continue;
      sent.at(operation.microbatch.value()) += operation.count * SizeOf(operation.dtype.value());
    }
    const int64_t token = rank.index() == 0 ? 8 : 4;  // A position has no gradient.
    Expect(sent == std::vector<int64_t>{3 * token, 2, kMaxTokens * token + 4});
    Expect(job.runner->placement().sent_bytes() == 3 * sent[2]);
    const auto held = rank.device().memory_stats().bytes_by_purpose;
    Expect(job.runner->placement().buffer_bytes() == held[static_cast<int>(Purpose::kActivations)]);
  });
}

TEST_CASE("A count out of range on one rank ends the step on all ranks, and names the tensor") {
  const int64_t wrong = GENERATE(-1, kMaxTokens + 1);
  const pipeline::Schedule schedule = Must(pipeline::Generate("1f1b", 2, 3));
  OnRanks(2, [&](Rank& rank) {
    const auto count = [&](int stage, int tensor, fsdp::MicrobatchId microbatch) {
      const bool errs = rank.index() == 1 && tensor == kValues && microbatch.value() == 2;
      return errs ? wrong : CountOf(stage, tensor, microbatch);
    };
    ExpectError(FailureOf([&] { return TableJob(rank, schedule, 2).Step(3, count); }),
                {"stage 0's output \"values\" has from 0 to 6 elements",
                 absl::StrCat("microbatch 2 is ", wrong)});
  });
}

TEST_CASE("Ranks that disagree on a count get an error with both counts before any transfer") {
  const int64_t other = GENERATE(0, 2, 4);
  const pipeline::Schedule schedule = Must(pipeline::Generate("1f1b", 2, 1));
  OnRanks(2,
          [&](Rank& rank) {
            const auto count = [&](int stage, int tensor, fsdp::MicrobatchId microbatch) {
              return rank.index() == 1 && tensor == kValues ? other
                                                            : CountOf(stage, tensor, microbatch);
            };
            ExpectError(FailureOf([&] { return TableJob(rank, schedule, 2).Step(1, count); }),
                        {"disagree", "\"values\": 3", absl::StrCat("\"values\": ", other)});
            Expect(std::ranges::none_of(rank.ranks().RecentOperations(),
                                        &comm::Operation::is_transfer));
          },
          {.timeout = kLongTimeout, .check_collectives = !back_end::ComparesCalls(2)});
}

TEST_CASE("Counts that differ where no transfer shows it still fail the step") {
  struct Inert final : pipeline::Stage {
    absl::Status Forward(fsdp::Step& /*step*/, Stream& /*stream*/,
                         const pipeline::Work& /*work*/) override {
      return absl::OkStatus();
    }
    absl::Status Backward(fsdp::Step& step, Stream& stream, const pipeline::Work& work) override {
      return Forward(step, stream, work);
    }
  };
  const pipeline::Schedule schedule = Must(pipeline::Generate("1f1b", 3, 1));
  OnRanks(3, [&](Rank& rank) {
    Inert inert;
    const auto step = [&] {
      TableJob job(rank, schedule, 3);
      job.pointers = {&inert};
      return job.Step(1, [&](int stage, int /*tensor*/, fsdp::MicrobatchId /*microbatch*/) {
        return stage == 0 && rank.index() == 2 ? 2 : 1;
      });
    };
    ExpectError(FailureOf(step), {"disagree", "\"values\": 1", "\"values\": 2"});
  });
}

TEST_CASE("Outputs that are declared wrongly, or differently on two ranks, are refused") {
  const pipeline::Schedule schedule = Must(pipeline::Generate("1f1b", 2, 1));
  OnRanks(2, [&](Rank& rank) {
    const auto groups = Must(comm::MeshGroups::Split(rank.ranks(), {.pipeline_ranks = 2}));
    const auto create = [&](absl::FunctionRef<void(pipeline::StageSpec&)> change) {
      std::vector<pipeline::StageSpec> stages = TableStages(2);
      change(stages[0]);
      return pipeline::Runner::Create(groups.mesh(), schedule, stages).status();
    };
    ExpectError(create([](auto& stage) { stage.output_count = 1; }), {"stage 0 has both"});
    ExpectError(create([](auto& stage) { stage.outputs[kSide].max_count = 0; }),
                {"`max_count`", "output 2, not 0"});
    ExpectError(create([&](auto& stage) { stage.outputs[kSide].has_gradient = rank.index() == 0; }),
                {"disagree on stage 0", "2 bf16, no gradient"});
  });
}

}  // namespace
}  // namespace shard8::testing
