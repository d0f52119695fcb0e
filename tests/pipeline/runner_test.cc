// A user's own stages under the runner. Each unit multiplies a row by a square matrix, and the loss
// is half the square of the last row.

#include "pipeline/runner.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "pipeline/csv.h"
#include "pipeline/generators.h"
#include "tests/pipeline/failure_of.h"
#include "tests/pipeline/random_schedule.h"
#include "tests/support/bench.h"

namespace shard8::testing {
namespace {

using pipeline::Schedule;
using pipeline::StageSpec;
using pipeline::Work;
using Chain = std::vector<StageSpec>;

constexpr int64_t kWidth = 12;  // A matrix then spans two shards.

Floats Draw(const std::string& name, int64_t count, float stddev) {
  Floats values(count);
  Must(fsdp::Normal(1, name, stddev)(0, absl::MakeSpan(values)));
  return values;
}

Floats InputOf(int microbatch) { return Draw(absl::StrCat("x", microbatch), kWidth, 1); }

// Stages have one or two units. The first `frozen` of them do not train.
Chain MakeChain(int stages, bool tied = false, int frozen = 0) {
  Chain chain(stages, {.output_count = kWidth});
  const auto add = [&](int stage, const std::string& name, bool trains) {
    chain[stage].units.push_back(
        {.name = name,
         .params =
             {{name, {kWidth, kWidth}, DType::kF32, trains, 0, 1, fsdp::Normal(1, name, 0.3F)}},
         .inputs = trains ? 1 : 0,
         .tied = name == "tied"});
  };
  if (tied) add(0, "tied", true);
  for (int stage = 0; stage < stages; ++stage) {
    for (int i = 0; i <= stage % 2; ++i) add(stage, absl::StrCat("w", stage, i), stage >= frozen);
  }
  if (tied) add(stages - 1, "tied", true);
  return chain;
}

Chain ReducingEveryMicrobatch(Chain chain) {
  for (StageSpec& stage : chain) stage.reduce_every_microbatch = stage.joins_idle_rounds = true;
  return chain;
}

struct Serial {
  std::map<std::string, Floats> gradients;
  Floats last_output;  // For microbatch 0.
  double norm = 0;
};

Serial RunSerially(const Chain& chain, int microbatches) {
  std::vector<const fsdp::UnitSpec*> units;
  for (const StageSpec& stage : chain) {
    for (const fsdp::UnitSpec& unit : stage.units) units.push_back(&unit);
  }
  Serial serial;
  for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
    std::vector<Floats> rows = {InputOf(microbatch)};
    for (const fsdp::UnitSpec* unit : units) {
      const Floats w = Draw(unit->name, kWidth * kWidth, 0.3F);
      Floats y(kWidth);
      for (int i = 0; i < kWidth * kWidth; ++i) y[i % kWidth] += rows.back()[i / kWidth] * w[i];
      rows.push_back(y);
    }
    if (microbatch == 0) serial.last_output = rows.back();
    Floats dy = rows.back();
    for (int u = std::ssize(units) - 1; u >= 0 && units[u]->params[0].trainable; --u) {
      const Floats w = Draw(units[u]->name, kWidth * kWidth, 0.3F);
      Floats& dw = serial.gradients.try_emplace(units[u]->name, w.size()).first->second;
      Floats dx(kWidth);
      for (int i = 0; i < kWidth * kWidth; ++i) {
        dw[i] += rows[u][i / kWidth] * dy[i % kWidth] / static_cast<float>(microbatches);
        dx[i / kWidth] += dy[i % kWidth] * w[i];
      }
      dy = dx;
    }
  }
  for (const auto& [name, values] : serial.gradients) {
    for (const float value : values) serial.norm = std::hypot(serial.norm, value);
  }
  return serial;
}

class ChainStage final : public pipeline::Stage {
 public:
  ChainStage(Rank& rank, const pipeline::LocalStage& local, int microbatches)
      : units_(local.units), slots_(local.slots) {
    for (int i = 0; i < microbatches; ++i) inputs_.push_back(rank.Put(InputOf(i)));
    for (Slot& slot : slots_) {
      for (size_t i = 0; i <= units_.size(); ++i) {
        slot.rows.push_back(rank.New(DType::kF32, kWidth));
        slot.gradients.push_back(rank.New(DType::kF32, kWidth));
      }
    }
  }

  size_t most_live() const { return most_live_; }
  View last_output() const { return slots_[0].rows.back(); }

  void Multiply(const std::function<fsdp::Pass(fsdp::UnitId)>& open, Stream& stream,
                const Work& work) {
    const std::vector<View>& rows = slots_.at(work.slot).rows;
    if (work.idle) {
      for (const fsdp::UnitId unit : units_) Must(open(unit).Close());
      return;
    }
    Must(stream.Copy(work.input.empty() ? inputs_[work.microbatch.value()] : work.input, rows[0]));
    for (size_t i = 0; i < units_.size(); ++i) {
      const fsdp::Pass pass = open(units_[i]);
      Must(stream.Matmul({.a = Row(rows[i]), .b = Square(pass.param(0)), .out = rows[i + 1]}));
    }
    Must(stream.Copy(rows.back().First(work.output.count), work.output));
  }

  absl::Status Forward(fsdp::Step& step, Stream& stream, const Work& work) override {
    Multiply([&](fsdp::UnitId unit) { return Must(step.Forward(unit, work.microbatch, stream)); },
             stream, work);
    live_.insert(work.round);
    most_live_ = std::max(most_live_, live_.size());
    return absl::OkStatus();
  }

  absl::Status Backward(fsdp::Step& step, Stream& stream, const Work& work) override {
    Must(InputGradients(step, stream, work));
    return WeightGradients(step, stream, work);
  }

  absl::Status InputGradients(fsdp::Step& step, Stream& stream, const Work& work) override {
    auto& [rows, gradients, paused] = slots_[work.slot];
    Must(stream.Copy(work.output_gradient.empty() ? rows.back() : work.output_gradient,
                     gradients.back()));
    for (int i = std::ssize(units_) - 1; i >= 0; --i) {
      fsdp::Pass& pass = paused.emplace_back(
          Must(step.Backward(units_[i], work.microbatch, stream, {.paused = true})));
      if (work.idle) continue;
      Must(stream.Matmul(
          {.a = Row(gradients[i + 1]), .b = Square(pass.param(0)).T(), .out = gradients[i]}));
      Must(pass.InputGradReady(0));
    }
    return stream.Copy(gradients[0].First(work.input_gradient.count), work.input_gradient);
  }

  absl::Status WeightGradients(fsdp::Step& /*step*/, Stream& stream, const Work& work) override {
    auto& [rows, gradients, paused] = slots_[work.slot];
    for (size_t i = 0; i < units_.size(); ++i, paused.pop_back()) {
      fsdp::Pass& pass = paused.back();
      Must(pass.Resume());
      if (work.idle) continue;  // Dropping the pass closes it.
      Must(stream.Matmul(
          {.a = Row(rows[i]).T(), .b = Row(gradients[i + 1]), .out = pass.grad(0).view}));
      Must(pass.GradReady(0));
      Must(pass.Close());
    }
    live_.erase(work.round);
    return absl::OkStatus();
  }

 private:
  struct Slot {
    std::vector<View> rows, gradients;
    std::vector<fsdp::Pass> paused;
  };

  static Matrix Row(View view) { return {view, 1, kWidth}; }
  static Matrix Square(View view) { return {view, kWidth, kWidth}; }

  std::vector<fsdp::UnitId> units_;
  std::vector<View> inputs_;
  std::vector<Slot> slots_;
  std::set<int> live_;
  size_t most_live_ = 0;
};

struct Job {
  Job(Rank& rank, const Schedule& schedule, const Chain& chain, int microbatches, int replicas = 1)
      : rank(rank),
        microbatches(microbatches),
        groups(Must(comm::MeshGroups::Split(rank.ranks(), {replicas, std::ssize(schedule.ranks)}))),
        // A `ChainStage` pauses up to two untied passes at once, even in a whole backward.
        runner(
            Must(pipeline::Runner::Create(groups.mesh(), schedule, chain, {.max_held_units = 1}))) {
    for (const pipeline::LocalStage& local : runner->placement().stages()) {
      pointers.push_back(
          stages.emplace_back(std::make_unique<ChainStage>(rank, local, microbatches)).get());
    }
  }

  absl::StatusOr<fsdp::StepResult> Step() const {
    absl::StatusOr<fsdp::Step> step = runner->shards().BeginStep({microbatches});
    const absl::Status status =
        step.ok() ? runner->Run(*step, rank.stream(), pointers) : step.status();
    return status.ok() ? step->Finish(rank.stream()) : status;
  }

  void ExpectStepLike(const Serial& serial) const {
    ExpectClose({Must(Step()).grad_norm}, {static_cast<float>(serial.norm)}, 1e-5);
    for (const fsdp::ParamShard& param : runner->shards().params()) {
      if (!param.spec->trainable) continue;
      const Floats& expected = serial.gradients.at(param.spec->name);
      Floats actual = expected;
      std::ranges::copy(rank.Get(param.gradients), actual.begin() + param.offset);
      ExpectClose(actual, expected, 1e-5);
    }
  }

  // After one step.
  void ExpectPlannedTraffic() const {
    const comm::Mesh& mesh = groups.mesh();
    const int shards = mesh.shard->size();
    const fsdp::Plan plan = Must(runner->placement().PlanShards(
        {shards, mesh.data_size() / shards, microbatches, mesh.pipeline->size()}));
    int64_t gathered = 0, reduced = 0;
    for (const comm::Operation& operation : rank.ranks().RecentOperations()) {
      const int64_t bytes = operation.count * SizeOf(DType::kF32) * (shards - 1);
      if (operation.name == "all-gather") gathered += bytes;
      if (operation.name.starts_with("reduce-scatter")) reduced += bytes / shards;
    }
    Expect(gathered == plan.gather_bytes);
    Expect(reduced == plan.reduce_bytes);
  }

  int64_t BytesFor(Purpose purpose) const {
    return rank.device().memory_stats().bytes_by_purpose[static_cast<int>(purpose)];
  }

  Rank& rank;
  int microbatches;
  comm::MeshGroups groups;
  std::unique_ptr<pipeline::Runner> runner;
  std::vector<std::unique_ptr<ChainStage>> stages;
  std::vector<pipeline::Stage*> pointers;
};

TEST_CASE("Random schedules on random meshes give the serial gradients, norm and output") {
  const int seed = GENERATE(range(0, Trials(40)));
  const bool every_microbatch = GENERATE(false, true);
  CAPTURE(seed, every_microbatch);
  std::mt19937 random(seed);
  const auto below = [&](int count) { return static_cast<int>(random() % count); };
  const int ranks = 1 + below(4);
  const int width = 1 + below(4 / ranks);
  const int replicas = below(3) == 0 ? width : 1;
  const int stages = std::max(2, ranks + below(4));
  const int rounds = 1 + below(4);
  const int microbatches = rounds * width - below(width);
  const bool tied = below(2) == 0;
  Chain chain = MakeChain(stages, tied, tied ? 0 : below(stages));
  if (every_microbatch) chain = ReducingEveryMicrobatch(chain);
  const Schedule schedule = RandomSchedule(random, ranks, stages, rounds);
  const Serial serial = RunSerially(chain, microbatches);
  OnRanks(ranks * width, [&](Rank& rank) {
    const Job job(rank, schedule, chain, microbatches, replicas);
    job.ExpectStepLike(serial);
    job.ExpectPlannedTraffic();
    const auto open = [&](fsdp::UnitId unit) {
      return Must(job.runner->shards().Evaluate(unit, rank.stream()));
    };
    Must(job.runner->Evaluate(rank.stream(), [&](int index, View input, View output) {
      job.stages[index]->Multiply(open, rank.stream(), {.input = input, .output = output});
      return absl::OkStatus();
    }));
    if (job.runner->placement().stages().back().stage == stages - 1) {
      ExpectClose(rank.Get(job.stages.back()->last_output()), serial.last_output, 1e-5);
    }
    const int64_t allocations = rank.device().memory_stats().allocations;
    job.ExpectStepLike(serial);
    Expect(rank.device().memory_stats().allocations == allocations);
  });
}

TEST_CASE("1F1B holds a microbatch for each later stage, and moves each unit once") {
  const int ranks = GENERATE(2, 4);
  const Chain chain = MakeChain(ranks);
  const Schedule schedule = Must(pipeline::Generate("1f1b", ranks, 9));
  OnRanks(4, [&](Rank& rank) {
    const Job job(rank, schedule, chain, 9 * 4 / ranks);
    Must(job.Step());
    const pipeline::LocalStage& local = job.runner->placement().stages().front();
    Expect(local.slots == ranks - local.stage);
    Expect(std::cmp_equal(job.stages.front()->most_live(), local.slots));
    const comm::Traffic& traffic = job.groups.mesh().shard->traffic();
    // A rank that is alone in its shard group has nothing to gather.
    Expect(traffic.all_gathers == (ranks == 4 ? 0 : std::ssize(local.units)));
    Expect(traffic.reduce_scatters == std::ssize(local.units));
  });
}

TEST_CASE("A schedule that reshards between its stages needs room for one of them") {
  const Chain chain = MakeChain(3);
  const auto pool_of = [&](std::string_view csv) {
    int64_t bytes = 0;
    OnRanks(1, [&](Rank& rank) {
      const Job job(rank, Must(pipeline::ParseCsv(csv)), chain, 1);
      job.ExpectStepLike(RunSerially(chain, 1));
      bytes = job.BytesFor(Purpose::kGatheredWeights);
    });
    return bytes;
  };
  CHECK(pool_of("0F0,1F0,2F0,2B0,1B0,0B0") ==
        2 * pool_of("0F0,0RESHARD,1UNSHARD,1F0,1RESHARD,2UNSHARD,2F0,2B0,2RESHARD,"
                    "1UNSHARD,1B0,1RESHARD,0UNSHARD,0B0"));
}

TEST_CASE("Reducing every microbatch holds two gradients, and one stage's weights at a time") {
  const bool reshards = GENERATE(true, false);
  Chain chain = ReducingEveryMicrobatch(MakeChain(4));
  for (StageSpec& stage : chain) {
    for (fsdp::UnitSpec& unit : stage.units) unit.reshard_after_forward = reshards;
  }
  const Schedule schedule = Must(pipeline::Generate("interleaved", 2, 4));
  OnRanks(4, [&](Rank& rank) {
    const Job job(rank, schedule, chain, 7);
    job.ExpectStepLike(RunSerially(chain, 7));
    job.ExpectPlannedTraffic();
    const int64_t unit = RoundUp(kWidth * kWidth * SizeOf(DType::kF32), 2 * kAlignment);
    const int64_t stage = std::ssize(job.runner->placement().stages().front().units);
    Expect(job.BytesFor(Purpose::kFullGradients) == 2 * unit);
    Expect(job.BytesFor(Purpose::kGatheredWeights) == (reshards ? 1 : 2) * stage * unit);
    Expect(job.groups.mesh().shard->traffic().reduce_scatters == 4 * (2 * stage));
  });
}

TEST_CASE("Stages that cannot join an idle round refuse an uneven step before they run") {
  Chain chain = ReducingEveryMicrobatch(MakeChain(2));
  chain[1].joins_idle_rounds = false;
  const Schedule schedule = Must(pipeline::Generate("1f1b", 2, 2));
  OnRanks(4,
          [&](Rank& rank) { Job(rank, schedule, chain, 4).ExpectStepLike(RunSerially(chain, 4)); });
  OnRanks(4, [&](Rank& rank) {
    ExpectError(FailureOf([&] { return Job(rank, schedule, chain, 3).Step().status(); }),
                {"pipeline 1 has no microbatch", "with 4 global_microbatches"});
  });
}

TEST_CASE("A file whose receives come too late for unbuffered sends runs") {
  const Schedule schedule = Must(pipeline::ReadCsv("tests/pipeline/deferred_receives.csv"));
  const pipeline::Shape shape = Must(pipeline::Validate(schedule));
  const Chain chain = MakeChain(std::ssize(shape.rank_of_stage));
  OnRanks(std::ssize(schedule.ranks), [&](Rank& rank) {
    Job(rank, schedule, chain, shape.microbatches)
        .ExpectStepLike(RunSerially(chain, shape.microbatches));
  });
}

TEST_CASE("A damaged schedule, or one that does not fit, is refused on every rank") {
  const Schedule valid = Must(pipeline::Generate("1f1b", 2, 3));
  OnRanks(2, [&](Rank& rank) {
    const auto groups = Must(comm::MeshGroups::Split(rank.ranks(), {.pipeline_ranks = 2}));
    const auto create = [&](const Schedule& schedule, const Chain& chain) {
      return pipeline::Runner::Create(groups.mesh(), schedule, chain).status();
    };
    for (size_t at = 0; at < valid.ranks[1].size(); ++at) {
      Schedule damaged = valid;
      damaged.ranks[1].erase(damaged.ranks[1].begin() + at);
      Expect(!create(damaged, MakeChain(2)).ok());
    }
    ExpectError(create(Must(pipeline::ParseCsv("0F0,0B0,0F1,0B1\n1F1,1B1,1F0,1B0")), MakeChain(2)),
                {"deadlock"});
    ExpectError(create(valid, MakeChain(3)), {"2 stages, but the model has 3"});
    ExpectError(create(Must(pipeline::Generate("1f1b", 3, 3)), MakeChain(3)), {"pipeline has 2"});
    ExpectError(
        create(rank.index() == 0 ? valid : Must(pipeline::Generate("gpipe", 2, 3)), MakeChain(2)),
        {"ranks disagree on action 2 of pipeline rank 0"});
    Chain mixed = MakeChain(2);
    mixed[1].reduce_every_microbatch = true;
    ExpectError(create(valid, mixed), {"stages 0 and 1 differ in `reduce_every_microbatch`"});
    ExpectError(create(valid, rank.index() == 0 ? MakeChain(2) : ReducingEveryMicrobatch(mixed)),
                {"ranks disagree on stage 0", "reducing every microbatch"});
    Chain untied = MakeChain(2, /*tied=*/true);
    untied[1].units.back().tied = false;
    ExpectError(create(valid, untied), {"unit \"tied\" again"});
  });
}

TEST_CASE("A gradient that overflows in one stage makes all of them skip the step") {
  Chain chain = MakeChain(2);
  // Rows are then of ordinary size, and only the first unit's gradient is huge.
  chain[0].units[0].params[0].init = fsdp::Constant(1e-37F);
  chain[1].units[0].params[0].init = fsdp::Constant(1e37F);
  OnRanks(2, [&](Rank& rank) {
    const Job job(rank, Must(pipeline::Generate("1f1b", 2, 2)), chain, 2);
    Expect(!Must(job.Step()).finite);
    if (rank.index() == 0) return;
    for (const fsdp::ParamShard& param : job.runner->shards().params()) {
      Expect(std::ranges::all_of(rank.Get(param.gradients),
                                 [](float g) { return std::abs(g) < 1e10F; }));
    }
  });
}

TEST_CASE("An error in one stage ends the step on all ranks") {
  struct Failing final : pipeline::Stage {
    absl::Status Forward(fsdp::Step& /*step*/, Stream& /*stream*/, const Work& /*work*/) override {
      return absl::InternalError("out of ideas");
    }
    absl::Status Backward(fsdp::Step& /*step*/, Stream& /*stream*/, const Work& /*work*/) override {
      return absl::OkStatus();
    }
  };
  const Chain chain = MakeChain(3);
  OnRanks(3, [&](Rank& rank) {
    Failing failing;
    const auto run = [&] {
      Job job(rank, Must(pipeline::Generate("zero_bubble", 3, 4)), chain, 4);
      if (rank.index() == 1) job.pointers = {&failing};
      return job.Step().status();
    };
    ExpectError(FailureOf(run), {"out of ideas"});
  });
}

}  // namespace
}  // namespace shard8::testing
