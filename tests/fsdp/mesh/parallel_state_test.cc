// Optimizers, whole-parameter access and checkpoints for parameters that are cut or an expert's.

#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "fsdp/checkpoint/checkpointer.h"
#include "fsdp/muon.h"
#include "tests/fsdp/toy.h"
#include "tests/support/files.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

// The same matrices are dense, and those of the last expert rank.
std::vector<fsdp::UnitSpec> CutMatrices(int64_t rows, int64_t cols, const comm::MeshShape& shape) {
  std::vector<fsdp::UnitSpec> units = {
      {"dense"}, {.name = "expert", .expert_rank = shape.expert_ranks.value_or(1) - 1}};
  for (fsdp::UnitSpec& unit : units) {
    unit.params = {RandomMatrix(unit.name + ".whole", rows, cols),
                   RandomMatrix(unit.name + ".by_rows", rows, cols, 0),
                   RandomMatrix(unit.name + ".by_columns", rows, cols, 1)};
  }
  return units;
}

std::vector<Floats> AllWeights(Rank& rank, const Toy& toy) {
  std::vector<Floats> weights(toy.shards().params().size());
  for (int param = 0; param < std::ssize(weights); ++param) {
    weights[param] = GatherWhole(rank, toy.shards(), param);
  }
  return weights;
}

void TrainSteps(Rank& rank, const Toy& toy, fsdp::Optimizer& optimizer, int first, int end) {
  const std::vector<int64_t>& shape = toy.shards().params()[0].spec->shape;
  for (int step = first; step < end; ++step) {
    toy.RunStep([&](int param) { return Random(shape[0] * shape[1], 10 * step + param); });
    Must(optimizer.Step(rank.stream(), 0.01));
  }
}

TEST_CASE("AdamW gives the same bits however parameters are cut, and through a checkpoint") {
  using enum fsdp::OptimizerState;
  const auto [state, cols] =
      GENERATE(std::pair(kF32, 36), std::pair(kBF16, 192), std::pair(k8Bit, 1024));
  const fsdp::Options options = {
      .master_dtype = state == kF32 ? DType::kF32 : DType::kBF16,
      .optimizer_state = state,
      .offload = GENERATE(fsdp::Offload::kNone, fsdp::Offload::kOptimizer)};
  const TempFolder folder;
  // It trains from step `first`, which it loads unless that is 0, and saves if it does not reach 3.
  const auto train = [&, cols = cols](int ranks, const comm::MeshShape& shape, int first, int end) {
    std::vector<Floats> result;
    OnRanks(ranks, [&](Rank& rank) {
      const Toy toy(rank, CutMatrices(12, cols, shape), options, shape);
      const auto optimizer = Must(fsdp::AdamW::Create(toy.shards()));
      const auto checkpointer = Must(fsdp::Checkpointer::Create(rank.ranks(), {folder.path()}));
      const fsdp::ModelPart part = {&toy.shards(), optimizer->State()};
      if (first > 0) Must(checkpointer->Load(rank.stream(), {part}));
      TrainSteps(rank, toy, *optimizer, first, end);
      if (end < 3) Must(checkpointer->Save(rank.stream(), {part}, {end}));
      const std::vector<Floats> weights = AllWeights(rank, toy);
      if (rank.index() == 0) result = weights;
    });
    return result;
  };
  const std::vector<Floats> plain = train(1, {}, 0, 3);
  train(4, {.tensor_ranks = 2, .expert_ranks = 2}, 0, 1);
  train(4, {.tensor_ranks = 4}, 1, 2);
  CHECK((train(6, {.tensor_ranks = 2}, 2, 3) == plain));
  CHECK((train(2, {}, 2, 3) == plain));
}

// Its products round to BF16, and the parts' sums are grouped differently, so bits differ. PyTorch
// is the reference for whole matrices.
TEST_CASE("Muon orthogonalises a matrix as a whole, though it is cut or an expert's") {
  const auto [rows, cols] = GENERATE(std::pair(32, 64), std::pair(64, 32));
  const auto updates = [&, rows = rows, cols = cols](int ranks, const comm::MeshShape& shape) {
    std::vector<Floats> result;
    OnRanks(ranks, [&](Rank& rank) {
      std::vector<fsdp::UnitSpec> units = CutMatrices(rows, cols, shape);
      for (fsdp::UnitSpec& unit : units) {
        for (fsdp::ParamSpec& param : unit.params) param.init = fsdp::Constant(0);
      }
      const Toy toy(rank, units, {}, shape);
      TrainSteps(rank, toy, *Must(fsdp::Muon::Create(toy.shards(), {.matrix_groups = {0}})), 0, 2);
      const std::vector<Floats> weights = AllWeights(rank, toy);
      if (rank.index() == ranks - 1) result = weights;
    });
    return result;
  };
  const std::vector<Floats> whole = updates(1, {});
  CHECK((updates(4, {.expert_ranks = 2}) == whole));
  CHECK((updates(4, {.replicas = 4, .expert_ranks = 2}) == whole));
  const std::vector<Floats> cut = updates(4, {.tensor_ranks = 2, .expert_ranks = 2});
  for (size_t param = 0; param < whole.size(); ++param) {
    ExpectClose(cut[param], whole[param], param % 3 == 0 ? 0 : 0.04);
  }
}

TEST_CASE("Ranges of a cut parameter and of an expert's are gathered and scattered") {
  const comm::MeshShape shape = {.tensor_ranks = 2, .expert_ranks = 2};
  const DType masters = GENERATE(DType::kF32, DType::kBF16);
  OnRanks(4, [&](Rank& rank) {
    const std::vector<fsdp::UnitSpec> units = CutMatrices(10, 32, shape);
    const Toy toy(rank, units, {.master_dtype = masters}, shape);
    for (int param = 0; param < 6; ++param) {
      const fsdp::ParamSpec& spec = units[param / 3].params[param % 3];
      Floats expected = Round(masters, Random(320, spec.name.size()));
      const Floats given = Scaled(Counting(250), -1);
      std::ranges::copy(given, expected.begin() + 21);
      const View range = rank.New(DType::kF32, 290);
      fsdp::ShardWriter writer = Must(toy.shards().Write(rank.stream()));
      Must(writer.Scatter({.param = param, .offset = 21, .count = 250}, rank.Put(given)));
      Must(writer.Gather({.param = param, .offset = 7, .count = 290}, range));
      Must(writer.Close());
      ExpectEqual(rank.Get(range), {expected.begin() + 7, expected.begin() + 297});
      if (!toy.shards().Holds(UnitId(param / 3))) continue;
      const fsdp::Pass pass = Must(toy.shards().Evaluate(UnitId(param / 3), rank.stream()));
      ExpectEqual(rank.Get(pass.param(param % 3)), PartOf(spec, expected, toy.mesh()));
    }
  });
}

TEST_CASE("An expert's parameter takes no root") {
  OnRanks(1, [](Rank& rank) {
    const comm::MeshShape shape = {.expert_ranks = 1};
    const Toy toy(rank, CutMatrices(2, 2, shape), {}, shape);
    ExpectError(
        Must(toy.shards().Read(rank.stream())).Gather({.param = 3, .root = comm::Rank(0)}, {}),
        {"expert.whole", "no root"});
  });
}

fsdp::UnitSpec Counted(int64_t inner, std::optional<int> dim) {
  fsdp::ParamSpec param = Vector("w", 1);
  param.shape = {3, 12, inner};
  param.tensor_dim = dim;
  return {"unit", {param}};
}

void SaveCounted(const TempFolder& folder, int64_t inner, int dim) {
  OnRanks(4, [&](Rank& rank) {
    const Toy toy(rank, {Counted(inner, dim)}, {}, comm::MeshShape{.tensor_ranks = 2});
    Must(Must(fsdp::Checkpointer::Create(rank.ranks(), {folder.path()}))
             ->Save(rank.stream(), {{&toy.shards()}}, {1}));
  });
}

// Each slice has several chunks, which end within runs.
TEST_CASE("A large tensor loads under any other cut", "[cpu]") {
  constexpr int64_t kInner = 30006;
  const TempFolder folder;
  SaveCounted(folder, kInner, GENERATE(1, 2));
  for (const std::optional<int> dim : std::vector<std::optional<int>>{std::nullopt, 0, 1, 2}) {
    OnRanks(3, [&](Rank& rank) {
      fsdp::UnitSpec unit = Counted(kInner, dim);
      unit.params[0].init = fsdp::Constant(0);
      const Toy toy(rank, {unit}, {}, comm::MeshShape{.tensor_ranks = 3});
      Must(Must(fsdp::Checkpointer::Create(rank.ranks(), {folder.path()}))
               ->Load(rank.stream(), {{&toy.shards()}}));
      Expect(rank.GetRaw<float>(toy.shards().params()[0].weights) ==
             PartOf(unit.params[0], Counting(36 * kInner), toy.mesh()));
    });
  }
}

TEST_CASE("Only a cut that reorders elements needs format 2, which stores part after part") {
  const TempFolder by_rows, by_columns;
  OnRanks(2, [&](Rank& rank) {
    for (const int dim : {0, 1}) {
      fsdp::ParamSpec param = Vector("w", 1);
      param.shape = {2, 4};
      param.tensor_dim = dim;
      const Toy toy(rank, {{"unit", {param}}}, {}, comm::MeshShape{.tensor_ranks = 2});
      Must(
          Must(fsdp::Checkpointer::Create(rank.ranks(), {(dim == 0 ? by_rows : by_columns).path()}))
              ->Save(rank.stream(), {{&toy.shards()}}, {1}));
    }
  });
  const auto file = [](const TempFolder& folder, const char* name) {
    return ReadFile(folder.path() / "step-00000001" / name);
  };
  const std::string_view slices = R"("dtype":"F32","shape":[2,4],"slices":[[0,4,0],[4,4,1]]})";
  CHECK(absl::StrContains(
      file(by_rows, "manifest.json"),
      absl::StrCat(R"("format_version":1,"step":1,"tensors":{"weights/w":{)", slices)));
  CHECK(absl::StrContains(
      file(by_columns, "manifest.json"),
      absl::StrCat(R"("format_version":2,"step":1,"tensors":{"weights/w":{"cut":[1,2],)", slices)));
  const std::string second = file(by_columns, "rank-00001.safetensors");
  const Floats part = {3, 4, 7, 8};
  CHECK(absl::StrContains(second, R"("cut:weights/w":"1,2")"));
  CHECK(second.ends_with(std::string_view(reinterpret_cast<const char*>(part.data()), 16)));
}

}  // namespace
}  // namespace shard8::testing
