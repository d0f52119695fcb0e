// FP8 weights that are cut or an expert's.

#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/strings/match.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "fp8/linear.h"
#include "fsdp/adamw.h"
#include "fsdp/checkpoint/checkpointer.h"
#include "tests/fp8/lab.h"
#include "tests/fp8/probes.h"
#include "tests/fp8/quantized.h"
#include "tests/fsdp/toy.h"
#include "tests/support/files.h"

namespace shard8::testing {
namespace {

fsdp::ParamSpec InFp8(fsdp::ParamSpec param, const fp8::Recipe& recipe) {
  param.dtype = DType::kE4M3;
  param.recipe = recipe;
  return param;
}

// The backward pass of a unit with one weight of 32 x 32 on this rank. The tokens' inputs are all
// `input`, and their gradients all 1.
void RunTokens(Rank& rank, const Toy& toy, fsdp::Step& step, int unit, int64_t tokens,
               float input) {
  fsdp::Pass pass = toy.Backward(step, unit, 0, {.inputs = 0});
  const fsdp::Fp8Weight weight = pass.fp8_weight(0);
  const fp8::Recipe& recipe = weight.recipe();
  const auto cast = [&](fp8::Role role, float value) {
    const View memory =
        rank.New(DType::kU8, fp8::Tensor::BytesFor(tokens, 32, recipe.scale_mode(role)));
    const fp8::Tensor tensor =
        fp8::Tensor::Place(memory.data, recipe.format(role), tokens, 32, recipe.scale_mode(role));
    Must(weight.scaler->Cast(rank.stream(), {weight.product, role},
                             rank.Put(Floats(tokens * 32, value)), tensor, weight.microbatch));
    Must(weight.scaler->Record(rank.stream(), {weight.product, role}, tensor));
    return tensor;
  };
  const fp8::Tensor x = cast(fp8::Role::kInput, input), dy = cast(fp8::Role::kGradOutput, 1);
  Must(fp8::LinearWeightGradient(rank.stream(), dy, x, pass.grad(0).view, {}, recipe));
  Must(pass.GradReady(0));
}

// A dense weight that two ranks cut, and an expert on each of two ranks.
std::vector<fsdp::UnitSpec> Fp8Units(const fp8::Recipe& recipe) {
  return {
      {"dense", {InFp8(RandomMatrix("w", 32, 64, 1), recipe)}},
      {.name = "busy", .params = {InFp8(RandomMatrix("busy.w", 32, 32), recipe)}, .expert_rank = 0},
      {.name = "idle",
       .params = {InFp8(RandomMatrix("idle.w", 32, 32), recipe)},
       .expert_rank = 1}};
}

constexpr comm::MeshShape kTwoByTwo = {.tensor_ranks = 2, .expert_ranks = 2};

// The second expert gets no token.
fsdp::StepResult RunFp8Step(Rank& rank, const Toy& toy, float dense_input) {
  fsdp::Step step = toy.Begin();
  const int expert = toy.mesh().expert_rank();
  RunTokens(rank, toy, step, 1 + expert, expert == 0 ? 16 : 0, 3);
  RunTokens(rank, toy, step, 0, 16, dense_input);
  return toy.Finish(step);
}

TEST_CASE("The parts of a weight are cast as the whole is") {
  const fp8::Scaling scaling =
      GENERATE(fp8::Scaling::kDelayed, fp8::Scaling::kCurrent, fp8::Scaling::kBlockwise,
               fp8::Scaling::kMxfp8, fp8::Scaling::kNvfp4);
  const bool keep_bf16 = GENERATE(false, true);
  const int dim = GENERATE(0, 1);
  if (kSanitized && keep_bf16 == (dim == 1)) return;
  OnRanks(4, [&](Rank& rank) {
    Floats values = Uneven(256, 256, 1);
    values.back() = 1000;
    fsdp::ParamSpec cut =
        InFp8(RandomMatrix("cut", 256, 256, dim), RecipeOn(rank.device(), scaling));
    cut.init = From(values);
    cut.recipe.keep_bf16 = keep_bf16;
    cut.trainable = false;
    fsdp::ParamSpec whole = cut;
    whole.name = "whole";
    whole.tensor_dim.reset();
    const fsdp::ParamSpec other =
        InFp8(RandomMatrix("other", 16, 16), {.scaling = fp8::Scaling::kCurrent});
    const Toy toy(rank, {{"unit", {cut, whole, other}}}, {.allow_unused = true},
                  comm::MeshShape{.tensor_ranks = 2});
    Must(toy.shards().WriteTrainable(rank.stream()).status());  // Only `other` is cast again.
    const auto expect_part = [&](View part, View of_whole, int along) {
      const auto bytes = [&](View view) {
        const std::vector<uint8_t> raw = rank.GetRaw<uint8_t>(view);
        return Floats(raw.begin(), raw.end());
      };
      cut.shape[1] = of_whole.bytes() / 256;  // FP4 has two elements in a byte.
      cut.tensor_dim = along;
      ExpectEqual(bytes(part), PartOf(cut, bytes(of_whole), toy.mesh()));
    };
    fsdp::Step step = toy.Begin();
    fsdp::Pass pass = toy.Forward(step, 0);
    const fp8::Tensor part = pass.fp8_weight(0).tensor;
    Expect(part.rows == (dim == 0 ? 128 : 256) && part.cols == (dim == 0 ? 256 : 128));
    expect_part(part.bytes, pass.fp8_weight(1).tensor.bytes, dim);
    Must(pass.Close());
    pass = toy.Backward(step, 0, 0, {.recomputes = false});
    expect_part(pass.fp8_weight(0).tensor.transposed, pass.fp8_weight(1).tensor.transposed,
                1 - dim);
    toy.Finish(step);
  });
}

TEST_CASE("All ranks share the amaxes through two collectives, and an expert may get no token") {
  const fp8::Scaling scaling =
      GENERATE(fp8::Scaling::kDelayed, fp8::Scaling::kCurrent, fp8::Scaling::kRowwise,
               fp8::Scaling::kMxfp8, fp8::Scaling::kNvfp4);
  OnRanks(4, [&](Rank& rank) {
    std::vector<fsdp::UnitSpec> units = Fp8Units(RecipeOn(rank.device(), scaling));
    units[0].params.push_back(
        InFp8(RandomMatrix("beside", 16, 16), {.scaling = fp8::Scaling::kCurrent}));
    const Toy toy(rank, units, {.allow_unused = true}, kTwoByTwo);
    const auto optimizer = Must(fsdp::AdamW::Create(toy.shards()));
    const auto amax_collectives = [&] {
      return std::ranges::count_if(rank.ranks().RecentOperations(),
                                   [](const comm::Operation& operation) {
                                     return absl::StrContains(operation.name, "(max)");
                                   });
    };
    for (int step = 0; step < 2; ++step) {
      const int64_t before = amax_collectives();
      const fsdp::StepResult result = RunFp8Step(rank, toy, static_cast<float>(1 + rank.index()));
      Expect(result.finite && result.used == std::vector{true, false, true, true});
      // The reports begin with the inputs.
      ExpectEqual({result.fp8[0].amax, result.fp8[2].amax, result.fp8[3].amax}, {4, 3, 0});
      Must(toy.shards().Read(rank.stream()).status());
      Must(optimizer->Step(rank.stream(), 0.01));
      Expect(amax_collectives() - before <= 2);
      ExpectEqual(GatherWhole(rank, toy.shards(), 3, /*gradient=*/true), Floats(1024));
      Expect(GatherWhole(rank, toy.shards(), 2, /*gradient=*/true)[0] != 0);
    }
  });
}

TEST_CASE("An infinite input on one rank, which saturates, skips the step on all") {
  OnRanks(4, [](Rank& rank) {
    const Toy toy(rank, Fp8Units({}), {}, kTwoByTwo);
    Expect(RunFp8Step(rank, toy, 1).finite);
    const fsdp::StepResult result = RunFp8Step(rank, toy, rank.index() == 3 ? INFINITY : 1);
    Expect(!result.finite && std::isfinite(result.grad_norm));
  });
}

TEST_CASE("The amax histories of cut weights and of experts load on a plain mesh") {
  const TempFolder folder;
  OnRanks(4, [&](Rank& rank) {
    const Toy toy(rank, Fp8Units({}), {}, kTwoByTwo);
    RunFp8Step(rank, toy, static_cast<float>(1 + rank.index()));
    Must(Must(fsdp::Checkpointer::Create(rank.ranks(), {folder.path()}))
             ->Save(rank.stream(), {{&toy.shards()}}, {1}));
  });
  OnRanks(1, [&](Rank& rank) {
    std::vector<fsdp::UnitSpec> units = Fp8Units({});
    units[2].expert_rank = 0;
    const Toy toy(rank, units);
    Must(Must(fsdp::Checkpointer::Create(rank.ranks(), {folder.path()}))
             ->Load(rank.stream(), {{&toy.shards()}}));
    fp8::ScalerState state = Must(toy.shards().fp8_scaler()->SaveState(rank.stream()));
    ExpectEqual(state.products["w"][0].history, {4});
    ExpectEqual(
        state.products["w"][1].history,
        {std::abs(std::ranges::max(Random(2048, 1), {}, [](float x) { return std::abs(x); }))});
    ExpectEqual(state.products["busy.w"][0].history, {3});
    Expect(state.products["idle.w"][0].history.empty());
  });
}

}  // namespace
}  // namespace shard8::testing
