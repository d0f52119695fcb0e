// Random models on random meshes of pipeline x replicas x shards x tensor ranks, with expert
// groups, against the serial model.

#include <algorithm>
#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "fsdp/checkpoint/checkpointer.h"
#include "pipeline/generators.h"
#include "pipeline/runner.h"
#include "tests/fsdp/mesh/parallel_stage.h"
#include "tests/fsdp/toy.h"
#include "tests/support/back_end.h"
#include "tests/support/files.h"

namespace shard8::testing {
namespace {

struct RandomMesh {
  RandomMesh(const RandomModel& model, uint32_t seed) {
    std::mt19937 random(seed);
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    const auto factor_of = [&](int number) {
      int factor = 1 + below(number);
      while (number % factor != 0) factor = 1 + below(number);
      return factor;
    };
    const auto sometimes_set = [&](int size) {
      return size > 1 || below(3) == 0 ? std::optional(size) : std::nullopt;
    };
    // Each prime factor of the number of ranks goes to the pipeline, the tensor group or the data.
    constexpr std::array kRankCounts = {1, 2, 3, 4, 4, 4, 6, 6, 8, 8, 8, 8, 8, 8};
    ranks = kRankCounts[below(back_end::IsMpi() ? 6 : kRankCounts.size())];
    std::array sizes = {1, 1, 1};
    for (int left = ranks; left > 1; left /= left % 2 == 0 ? 2 : 3) {
      sizes[std::min(below(4), 2)] *= left % 2 == 0 ? 2 : 3;
    }
    const auto [stages, tensor, data] = sizes;
    shape = {factor_of(data), model.units[0].tied ? stages : sometimes_set(stages),
             sometimes_set(tensor), sometimes_set(factor_of(data))};
    const int rounds = 1 + below(3);
    microbatches = rounds * data - below(data);
    schedule_name =
        stages > 4 ? "1f1b" : pipeline::kScheduleNames[below(pipeline::kScheduleNames.size())];
    schedule = Must(pipeline::Generate(schedule_name, stages, rounds));
    options = {.prefetch_depth = below(3),
               .reduce = static_cast<fsdp::Reduce>(below(3)),
               .accumulate_in_place = below(3) == 0};
    if (below(4) == 0) options.offload = fsdp::Offload::kOptimizer;
    if (below(4) == 0) options.reduce_hook = fsdp::DivideAndSum;
  }

  std::string Describe() const {
    return absl::StrFormat(
        "%d ranks: pipeline %d (%s), replicas %d, tensor %d, expert %d; %d microbatches", ranks,
        shape.pipeline_ranks.value_or(0), schedule_name, shape.replicas,
        shape.tensor_ranks.value_or(0), shape.expert_ranks.value_or(0), microbatches);
  }

  int ranks, microbatches;
  comm::MeshShape shape;
  std::string_view schedule_name;
  pipeline::Schedule schedule;
  fsdp::Options options;
};

// One rank's part of the training on a mesh.
class ParallelJob {
 public:
  ParallelJob(Rank& rank, const RandomModel& model, const RandomMesh& mesh,
              const TempFolder& folder)
      : rank_(rank),
        model_(model),
        groups_(Must(comm::MeshGroups::Split(rank.ranks(), mesh.shape))),
        script_({.microbatches = mesh.microbatches}) {
    const std::vector<fsdp::UnitSpec> units = model.UnitsFor(groups_.mesh().expert_size());
    if (groups_.mesh().pipeline == nullptr) {
      own_shards_ = Must(fsdp::ShardManager::Create(groups_.mesh(), units, mesh.options));
      AddStage(units, model.layers, std::vector<UnitId>(model.layers.begin(), model.layers.end()));
    } else {
      BuildPipeline(units, mesh);
    }
    optimizer_ = Must(fsdp::AdamW::Create(shards(), SmoothAdamW()));
    // Under MPI each process has made a folder.
    const std::string path =
        Must(rank.ranks().BroadcastText(folder.path().string(), comm::Rank(0)));
    checkpointer_ = Must(fsdp::Checkpointer::Create(rank.ranks(), {path}));
  }

  void Save() const {
    Must(checkpointer_->Save(rank_.stream(), {{&shards(), optimizer_->State()}}, {}));
  }
  void Load() const {
    Expect(Must(checkpointer_->Load(rank_.stream(), {{&shards(), optimizer_->State()}}))
               .progress.has_value());
  }

  void TrainLike(int step, const SerialModel::Step& serial) {
    const fsdp::StepResult result = RunStep(step);
    Must(optimizer_->Step(rank_.stream(), kSmoothRate));
    Expect(result.finite && result.divisor == serial.divisor);
    ExpectClose({result.grad_norm}, {serial.norm}, 1e-5);
    const View norms = rank_.New(DType::kF32, std::ssize(shards().params()));
    Must(Must(shards().Read(rank_.stream())).GradientNorms(norms));
    const Floats own_norms = rank_.Get(norms);
    for (int param = 0; param < std::ssize(own_norms); ++param) {
      const int index = IndexInModel(param);
      ExpectClose({own_norms[param]}, {serial.norms[index]}, 1e-5);
      ExpectClose(GatherWhole(rank_, shards(), param), serial.weights[index], 1e-5);
      if (serial.gradients[index].empty()) continue;
      ExpectClose(GatherWhole(rank_, shards(), param, /*gradient=*/true), serial.gradients[index],
                  1e-5);
    }
  }

  // A step that leaves the weights alone. Returns whether the rank had a gradient to poison.
  bool RunPoisonedStep(int rank, int gradient) {
    script_.poison = rank_.index() == rank ? gradient : -1;
    const fsdp::StepResult result = RunStep(/*index=*/3);
    script_.poison = -1;
    Expect(result.finite == (result.sums[0] == 0));
    if (!result.finite) Must(optimizer_->Step(rank_.stream(), kSmoothRate));
    return !result.finite;
  }

 private:
  fsdp::ShardManager& shards() const { return runner_ ? runner_->shards() : *own_shards_; }

  int IndexInModel(int param) const {
    const auto unit =
        std::ranges::find(model_.units, shards().params()[param].unit->name, &fsdp::UnitSpec::name);
    return static_cast<int>(unit - model_.units.begin()) * RandomModel::kParams +
           param % RandomModel::kParams;
  }

  void AddStage(const std::vector<fsdp::UnitSpec>& units, const std::vector<int>& layers,
                const std::vector<UnitId>& ids) {
    std::vector<ParallelStage::Layer> own(layers.size());
    for (size_t i = 0; i < own.size(); ++i) {
      own[i] = {layers[i], ids[i], units[layers[i]].expert_rank};
    }
    pointers_.push_back(&stages_.emplace_back(rank_, model_, shards(), own, script_));
  }

  void BuildPipeline(const std::vector<fsdp::UnitSpec>& units, const RandomMesh& mesh) {
    std::vector<pipeline::StageSpec> specs(
        Must(pipeline::Validate(mesh.schedule)).rank_of_stage.size(),
        {.output_count = RandomModel::kCount,
         .reduce_every_microbatch = mesh.options.reduce == fsdp::Reduce::kEveryMicrobatch,
         .joins_idle_rounds = true});
    std::vector<std::vector<int>> layers(specs.size());
    for (size_t i = 0; i < model_.layers.size(); ++i) {
      const size_t stage = i * specs.size() / model_.layers.size();
      layers[stage].push_back(model_.layers[i]);
      specs[stage].units.push_back(units[model_.layers[i]]);
    }
    runner_ = Must(pipeline::Runner::Create(groups_.mesh(), mesh.schedule, specs, mesh.options));
    for (const pipeline::LocalStage& local : runner_->placement().stages()) {
      AddStage(units, layers[local.stage], local.units);
    }
  }

  fsdp::StepResult RunStep(int index) {
    script_.step = index;
    std::vector<int> frozen;
    for (int param = 0; param < std::ssize(shards().params()); ++param) {
      if (std::ranges::count(model_.FrozenIn(index), IndexInModel(param)) > 0) {
        frozen.push_back(param);
      }
    }
    Must(shards().SetFrozen(frozen));
    fsdp::Step step = Must(shards().BeginStep({script_.microbatches}));
    for (ParallelStage& stage : stages_) stage.Prepare(step);
    const View flags = rank_.Put({0, 1});
    if (runner_ != nullptr) Must(runner_->Run(step, rank_.stream(), pointers_));
    for (int round = 0; runner_ == nullptr && round < step.rounds(); ++round) {
      const pipeline::Work work = {step.microbatch(round), round};
      Must(stages_[0].Forward(step, rank_.stream(), work));
      Must(stages_[0].Backward(step, rank_.stream(), work));
    }
    const bool poisoned = std::exchange(script_.poisoned, false);
    return Must(step.Finish(rank_.stream(), flags.Slice(poisoned ? 1 : 0, 1)));
  }

  Rank& rank_;
  const RandomModel& model_;
  const comm::MeshGroups groups_;
  StepScript script_;
  std::unique_ptr<fsdp::ShardManager> own_shards_;
  std::unique_ptr<pipeline::Runner> runner_;
  std::deque<ParallelStage> stages_;
  std::vector<pipeline::Stage*> pointers_;
  std::unique_ptr<fsdp::AdamW> optimizer_;
  std::unique_ptr<fsdp::Checkpointer> checkpointer_;
};

int MeshSeeds() {
  if (back_end::DeviceFlag() != "cpu" || back_end::IsMpi()) return Trials(30);
  return Trials(150);
}

TEST_CASE("Random meshes train like the serial model, skip together, and resume on each other") {
  const int seed = GENERATE(range(0, MeshSeeds()));
  const RandomModel model(seed);
  const RandomMesh before(model, 2 * seed + 1000), after(model, 2 * seed + 1001);
  CAPTURE(seed, before.Describe(), after.Describe());
  SerialModel serial(model);
  const SerialModel::Step first = serial.Train(0, before.microbatches);
  const SerialModel::Step second = serial.Train(1, before.microbatches);
  const SerialModel::Step third = serial.Train(2, after.microbatches);
  const TempFolder folder;
  OnRanks(before.ranks, [&](Rank& rank) {
    ParallelJob job(rank, model, before, folder);
    job.TrainLike(0, first);
    // A rank may be idle or hold few parameters, so the next one then gets its turn.
    int turn = seed;
    while (!job.RunPoisonedStep(turn % before.ranks, turn == seed ? seed % 11 : 0)) {
      Expect(++turn <= seed + before.ranks);
    }
    job.TrainLike(1, second);
    job.Save();
  });
  OnRanks(after.ranks, [&](Rank& rank) {
    ParallelJob job(rank, model, after, folder);
    job.Load();
    job.TrainLike(2, third);
  });
}

}  // namespace
}  // namespace shard8::testing
