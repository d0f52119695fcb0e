#include "fsdp/muon.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "fsdp/plan.h"
#include "tests/fsdp/toy.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

fsdp::ParamSpec MuonMatrix(int index, int64_t rows, int64_t cols) {
  return {.name = absl::StrCat("m", index),
          .shape = {rows, cols},
          .group = 1,
          .init = fsdp::Constant(0.5F)};
}

fsdp::MuonOptions MuonOnGroupOne() {
  return {.matrix_groups = {1}, .adamw = {.groups = {{}, {0.3, 2}}}, .momentum = 0.8};
}

// The published iteration, which keeps each of its three results as BF16.
Floats Orthogonalized(Floats x, int64_t rows, int64_t cols) {
  if (rows > cols) {
    return Transposed(Orthogonalized(Transposed(x, rows, cols), cols, rows), cols, rows);
  }
  const auto sum = [](float a, Floats first, float b, const Floats& second) {
    for (size_t i = 0; i < first.size(); ++i) first[i] = a * first[i] + b * second[i];
    return Round(DType::kBF16, first);
  };
  x = Round(DType::kBF16, x);
  const float norm = Round(DType::kBF16, std::sqrt(Product(x, x, rows * cols)[0]));
  for (float& value : x) value = Round(DType::kBF16, value / norm);
  for (int i = 0; i < 5; ++i) {
    const Floats s = Round(DType::kBF16, Product(x, Transposed(x, rows, cols), cols));
    x = sum(3.4445F, x, 1, Product(sum(-4.775F, s, 2.0315F, Product(s, s, rows)), x, rows));
  }
  return x;
}

struct SerialMatrix {
  void Step(const Floats& gradient, float rate) {
    Floats update(gradient.size());
    for (size_t i = 0; i < update.size(); ++i) {
      momentum[i] += 0.2F * (gradient[i] - momentum[i]);
      update[i] = gradient[i] + 0.8F * (momentum[i] - gradient[i]);
    }
    update = Orthogonalized(update, rows, cols);
    const float factor = 0.2F * std::sqrt(static_cast<float>(std::max(rows, cols)));
    for (size_t i = 0; i < update.size(); ++i) {
      weights[i] -= rate * (0.3F * weights[i] + factor * update[i]);
    }
  }

  int64_t rows, cols;
  Floats weights = Floats(rows * cols, 0.5F);
  Floats momentum = Floats(rows * cols);
};

TEST_CASE("Muon matches a serial one on any mesh, with groups and an unused matrix") {
  const auto [ranks, replicas] = GENERATE(std::pair(1, 1), std::pair(3, 1), std::pair(4, 2));
  OnRanks(ranks, [&](Rank& rank) {
    std::vector<SerialMatrix> serial = {{29, 7}, {5, 41}, {12, 12}, {1, 9}, {13, 11}};
    fsdp::UnitSpec unit = {.name = "unit", .inputs = 0};
    for (int i = 0; i < std::ssize(serial); ++i) {
      unit.params.push_back(MuonMatrix(i, serial[i].rows, serial[i].cols));
    }
    unit.params.push_back(Vector("bias", 3));
    const Toy toy(rank, {unit}, {.allow_unused = true}, replicas);
    const auto optimizer = Must(fsdp::Muon::Create(toy.shards(), MuonOnGroupOne()));
    for (int index = 0; index < 3; ++index) {
      fsdp::Step step = toy.Begin();
      fsdp::Pass pass = toy.Backward(step, 0);
      for (int i = 0; i < std::ssize(serial); ++i) {
        if (i == index) continue;
        // BF16 values, whose mean over the ranks is exact.
        const Floats gradient =
            Round(DType::kBF16, Random(std::ssize(serial[i].weights), 10 * index + i));
        toy.Produce(pass, i, gradient);
        serial[i].Step(gradient, 2 * 0.25F);
      }
      toy.Produce(pass, 5, 1);
      toy.Finish(step);
      Must(optimizer->Step(rank.stream(), 0.25));
    }
    // A sum in another order may round to the next BF16 value, and later iterations enlarge that.
    for (int i = 0; i < std::ssize(serial); ++i) {
      ExpectClose(toy.Weights(i), serial[i].weights, 1e-2);
    }
    ExpectClose(toy.Weights(5), {0.25, 1.25, 2.25}, 1e-6);
  });
}

TEST_CASE("A matrix with no gradient at all only decays") {
  OnRanks(1, [](Rank& rank) {
    const Toy toy(rank, {{"unit", {MuonMatrix(0, 3, 4)}}});
    const auto optimizer = Must(fsdp::Muon::Create(toy.shards(), MuonOnGroupOne()));
    fsdp::Step step = toy.Begin();
    toy.RunRound(step, 0, 0);
    toy.Finish(step);
    Must(optimizer->Step(rank.stream(), 1));
    ExpectClose(toy.Weights(0), Floats(12, 0.5F * 0.4F), 1e-6);
  });
}

// Each matrix is spread over both ranks of a replica, so only its owner receives it first.
TEST_CASE("Each matrix has one owner among all replicas, and owners get equal work") {
  std::vector<fsdp::UnitSpec> units;
  units.reserve(8);
  for (int i = 0; i < 8; ++i) {
    units.push_back({absl::StrCat("u", i), {MuonMatrix(i, 8, i % 2 == 0 ? 16 : 64)}});
  }
  std::array<std::vector<int>, 4> owned;
  OnRanks(4, [&](Rank& rank) {
    const Toy toy(rank, units, {}, /*replicas=*/2);
    const auto optimizer = Must(fsdp::Muon::Create(toy.shards(), MuonOnGroupOne()));
    fsdp::Step step = toy.Begin();
    toy.RunRound(step, 0, 1);
    toy.Finish(step);
    Must(optimizer->Step(rank.stream(), 1));
    const std::vector<comm::Operation> operations = rank.ranks().RecentOperations();
    for (int i = 0; i < 8; ++i) {
      const auto first =
          std::ranges::find(operations, absl::StrCat("m", i), &comm::Operation::label);
      if (first != operations.end() && first->name.starts_with("receive")) {
        owned[rank.index()].push_back(i);
      }
    }
  });
  std::vector<int> all;
  for (const std::vector<int>& matrices : owned) {
    REQUIRE(matrices.size() == 2);
    CHECK(matrices[0] % 2 != matrices[1] % 2);
    all.insert(all.end(), matrices.begin(), matrices.end());
  }
  std::ranges::sort(all);
  CHECK(all == std::vector{0, 1, 2, 3, 4, 5, 6, 7});
}

TEST_CASE("Muon's buffers do not grow with the number of matrices") {
  const auto workspace = [](int matrices, std::vector<int> groups) {
    std::vector<fsdp::UnitSpec> units;
    units.reserve(matrices);
    for (int i = 0; i < matrices; ++i) {
      units.push_back({absl::StrCat("u", i), {MuonMatrix(i, 512, 2048)}});
    }
    return Must(fsdp::PlanShards(units, {.shards = 4, .muon_groups = std::move(groups)}))
        .memory_bytes[static_cast<int>(Purpose::kWorkspace)];
  };
  CHECK(workspace(4, {1}) - workspace(4, {}) == workspace(400, {1}) - workspace(400, {}));
}

TEST_CASE("With many replicas, Muon's slices take no more room than a rank's shard") {
  fsdp::UnitSpec unit = {"unit"};
  for (int i = 0; i < 64; ++i) unit.params.push_back(MuonMatrix(i, 16, 256));
  const auto workspace = [&](int replicas) {
    const auto bytes = [&](std::vector<int> groups) {
      return Must(
                 fsdp::PlanShards(
                     {unit}, {.shards = 8, .replicas = replicas, .muon_groups = std::move(groups)}))
          .memory_bytes[static_cast<int>(Purpose::kWorkspace)];
    };
    return bytes({1}) - bytes({});
  };
  CHECK(workspace(8) == workspace(1));
}

TEST_CASE("Muon refuses bad options on all ranks") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, {{"unit", {MuonMatrix(0, 3, 4), Vector("bias", 3)}}});
    const auto refusal = [&](auto change) {
      fsdp::MuonOptions options = MuonOnGroupOne();
      if (rank.index() == 1) change(options);
      return fsdp::Muon::Create(toy.shards(), options).status();
    };
    ExpectError(refusal([](auto& options) { options.matrix_groups = {}; }),
                {"needs matrix_groups"});
    ExpectError(refusal([](auto& options) { options.matrix_groups = {0}; }),
                {"\"bias\" is not a matrix"});
    ExpectError(refusal([](auto& options) { options.matrix_groups = {2}; }),
                {"matrix_groups has 2"});
    ExpectError(refusal([](auto& options) { options.momentum = 1; }), {"momentum in [0, 1)"});
    ExpectError(refusal([](auto& options) { options.momentum = 0.5; }), {"Muon's momentum", "0.5"});
  });
}

}  // namespace
}  // namespace shard8::testing
