#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <string>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "fp8/linear.h"
#include "fsdp/adamw.h"
#include "tests/fp8/fp4_reference.h"
#include "tests/fp8/lab.h"
#include "tests/fp8/probes.h"
#include "tests/fp8/quantized.h"
#include "tests/fsdp/toy.h"
#include "tests/support/back_end.h"

namespace shard8::testing {
namespace {

using fp8::Role;
using fp8::Scaling;

// Units with one FP8 weight each.
std::vector<fsdp::UnitSpec> Holding(const Floats& values, const fp8::Recipe& recipe = {},
                                    int64_t cols = 16, int units = 1) {
  std::vector<fsdp::UnitSpec> specs = Stack(units);
  for (fsdp::UnitSpec& unit : specs) {
    unit.inputs = 0;
    fsdp::ParamSpec& weight = unit.params[0];
    weight.shape = {std::ssize(values) / cols, cols};
    weight.dtype = DType::kE4M3;
    weight.recipe = recipe;
    weight.init = From(values);
  }
  return specs;
}

// What the cast starts from.
Floats AsGathered(const Floats& values, const fp8::Recipe& recipe) {
  return recipe.gathers_fp8() ? values : Round(DType::kBF16, values);
}

fp8::TensorBuffer CastFor(Rank& rank, const fsdp::Fp8Weight& weight, Role role,
                          const Floats& values, int64_t rows) {
  const fp8::Recipe& recipe = weight.recipe();
  auto buffer = Must(fp8::TensorBuffer::Create(rank.device(), recipe.format(role), rows,
                                               std::ssize(values) / rows, recipe.scale_mode(role)));
  Must(weight.scaler->Cast(rank.stream(), {weight.product, role}, rank.Put(values),
                           buffer.tensor()));
  return buffer;
}

// A step that runs the first product on rank 0 only, with this input.
fsdp::StepResult RunProduct(Rank& rank, const Toy& toy, float input) {
  fsdp::Step step = toy.Begin(1);
  if (rank.index() != 0) {
    Must(step.Idle(rank.stream()));
    return toy.Finish(step);
  }
  const auto units = static_cast<int>(toy.shards().params().size());
  for (int unit = 0; unit < units; ++unit) Must(toy.Forward(step, unit).Close());
  for (int unit = units - 1; unit >= 0; --unit) {
    fsdp::Pass pass = toy.Backward(step, unit);
    if (const fsdp::Fp8Weight weight = pass.fp8_weight(0); unit == 0) {
      const auto x = CastFor(rank, weight, Role::kInput, {input}, 1);
      Must(weight.scaler->Record(rank.stream(), {weight.product}, x.tensor()));
    }
    toy.Produce(pass, 0, 1);
  }
  return toy.Finish(step);
}

void Overwrite(Rank& rank, const Toy& toy, const Floats& values) {
  const fsdp::ShardWriter writer = Must(toy.shards().Write(rank.stream()));
  const fsdp::ParamShard& shard = toy.shards().params()[0];
  const auto begin = values.begin() + shard.offset;
  rank.Set(shard.weights, {begin, begin + shard.weights.count});
}

// A 16 x 16 weight leaves all ranks but one with none of it.
TEST_CASE("Gathered FP8 bytes equal a cast of the whole weight, however it is cut") {
  const Scaling scaling = GENERATE(from_range(kScalings));
  const auto shape = GENERATE(std::array{1, 48, 16}, std::array{3, 16, 16}, std::array{2, 48, 16},
                              std::array{3, 144, 176});
  OnRanks(shape[0], [&](Rank& rank) {
    Floats values = Scaled(Uneven(shape[1], shape[2], 1), 0.2F);
    values.back() = -100;
    const fp8::Recipe recipe = RecipeOn(rank.device(), scaling);
    const Toy toy(rank, Holding(values, recipe, shape[2]));
    for (int step = 0; step < 2; ++step) {
      {
        const fsdp::Pass pass = Must(toy.shards().Evaluate(UnitId(0), rank.stream()));
        const fp8::Tensor tensor = pass.fp8_weight(0).tensor;
        ExpectCast(rank, tensor, AsGathered(values, recipe), scaling, Role::kWeight);
        Expect(tensor.transposed.empty() && pass.param(0).data == tensor.bytes.data);
      }
      Expect(RunProduct(rank, toy, 1).fp8[1].amax == 100);
      Must(toy.shards().Write(rank.stream()).status());
    }
  });
}

TEST_CASE("A cached cast keeps its scale, and new weights get a new cast and transpose") {
  const Scaling scaling = GENERATE(from_range(kScalings));
  const bool keeps = GENERATE(false, true);
  OnRanks(2, [&](Rank& rank) {
    Floats first = Uneven(32, 16, 1), second = Uneven(32, 16, 2);
    first[0] = second[1] = 448;  // So a delayed scale is that of a cast with no history.
    fp8::Recipe recipe = RecipeOn(rank.device(), scaling);
    recipe.weight.history = 1;
    std::vector<fsdp::UnitSpec> units = Holding(first, recipe);
    units[0].reshard_after_forward = units[0].reshard_after_backward = !keeps;
    const Toy toy(rank, units, {.allow_unused = true});
    const auto expect_weight = [&](const Floats& values) {
      fsdp::Step step = toy.Begin();
      const fsdp::Pass pass = toy.Backward(step, 0);
      const fp8::Tensor tensor = pass.fp8_weight(0).tensor;
      Expect(!tensor.bytes.empty() && !tensor.transposed.empty());
      ExpectCast(rank, tensor, AsGathered(values, recipe), scaling, Role::kWeight);
      toy.Finish(step);
    };
    RunProduct(rank, toy, 1);
    expect_weight(first);
    Overwrite(rank, toy, second);
    expect_weight(second);
    if (scaling != Scaling::kDelayed) return;

    const Floats small = Round(DType::kE4M3, Random(512, 1));
    Overwrite(rank, toy, small);
    Expect(RunProduct(rank, toy, 1).fp8[1].next_scale > 100);
    const fsdp::Pass pass = Must(toy.shards().Evaluate(UnitId(0), rank.stream()));
    ExpectEqual(rank.Get(pass.param(0)), small);
    Expect(StateOf(rank, pass.fp8_weight(0).tensor).scale == 1);
  });
}

// Holds the orientations that a weight has to the reference.
void ExpectWeight(const Bench& bench, const fsdp::Fp8Weight& weight, const Floats& masters) {
  const fp8::Recipe& recipe = weight.recipe();
  const fp8::Tensor& tensor = weight.tensor;
  const Floats values = AsGathered(masters, recipe);
  Expect(!tensor.bytes.empty() || !tensor.transposed.empty());
  if (!recipe.is_fp4()) {
    return tensor.bytes.empty()
               ? ExpectTranspose(bench, tensor, values, recipe.scaling, Role::kWeight)
               : ExpectCast(bench, tensor, values, recipe.scaling, Role::kWeight);
  }
  Expect(tensor.bytes.empty() ||
         ReadFp4(bench, tensor, false) == QuantizeFp4(values, tensor.rows, recipe, Role::kWeight));
  Expect(tensor.transposed.empty() ||
         ReadFp4(bench, tensor, true) ==
             QuantizeFp4(Fp4Transpose(values, tensor.rows, recipe, Role::kWeight), tensor.cols,
                         recipe, Role::kWeight));
}

// Each letter is a pass on a stream of its own: forward, backward, or backward with recomputation.
TEST_CASE("Passes that share a gather get the orientations that they read, in any order") {
  const Scaling scaling = GENERATE(from_range(kScalings), Scaling::kNvfp4, Scaling::kMxfp4);
  const std::string order = GENERATE("fb", "bf", "br");
  const bool keep_bf16 = GENERATE(false, true);
  CAPTURE(Name(scaling), order, keep_bf16);
  OnRanks(1, [&](Rank& rank) {
    Floats values = Uneven(144, 48, 1);
    values[5] = -100;
    fp8::Recipe recipe = RecipeOn(rank.device(), scaling);
    recipe.keep_bf16 = keep_bf16;
    const std::array<Bench, 2> streams = {Bench(rank.device()), Bench(rank.device())};
    const Toy toy(rank, Holding(values, recipe, 48), {.max_open_passes = 2, .allow_unused = true});
    fsdp::Step step = toy.Begin(2);
    std::vector<fsdp::Pass> passes;
    for (int round = 0; round < 2; ++round) {
      const char kind = order[round];
      const Bench& bench = streams[round];
      const MicrobatchId microbatch = step.microbatch(round);
      passes.push_back(Must(kind == 'f' ? step.Forward(UnitId(0), microbatch, bench.stream())
                                        : step.Backward(UnitId(0), microbatch, bench.stream(),
                                                        {.recomputes = kind == 'r'})));
      const fp8::Tensor tensor = passes.back().fp8_weight(0).tensor;
      Expect(tensor.bytes.empty() == (kind == 'b') && tensor.transposed.empty() == (kind == 'f'));
      Expect(passes.back().param(0).empty() == (kind == 'b' && !keep_bf16));
      Expect(std::bit_cast<float>(StateOf(bench, tensor).amax) == 100);
      for (const fsdp::Pass& pass : passes) ExpectWeight(bench, pass.fp8_weight(0), values);
    }
    toy.Finish(step);
  });
}

TEST_CASE("A pass neither casts nor disturbs the orientation that it does not read") {
  const Scaling scaling =
      GENERATE(Scaling::kRowwise, Scaling::kMxfp8, Scaling::kNvfp4, Scaling::kMxfp4);
  OnRanks(1, [&](Rank& rank) {
    const Floats first = Uneven(48, 16, 1), second = Scaled(Uneven(48, 16, 2), 8);
    const Toy toy(rank, Holding(first, RecipeOn(rank.device(), scaling)), {.allow_unused = true});
    // The unit has one buffer, so these views go on showing what is in it.
    const auto backward = [&](bool recomputes) {
      fsdp::Step step = toy.Begin();
      const fsdp::Fp8Weight weight =
          toy.Backward(step, 0, 0, {.recomputes = recomputes}).fp8_weight(0);
      toy.Finish(step);
      return weight;
    };
    fsdp::Fp8Weight plain = backward(true);
    plain.tensor.transposed = {};
    Overwrite(rank, toy, second);
    const fsdp::Fp8Weight transposed = backward(false);
    ExpectWeight(rank, plain, first);
    Overwrite(rank, toy, Scaled(first, 3));
    Must(toy.shards().Evaluate(UnitId(0), rank.stream()).status());
    ExpectWeight(rank, transposed, second);
  });
}

TEST_CASE("A weight's statistics are those of one whole cast, however its passes divide that") {
  const Scaling scaling = GENERATE(Scaling::kRowwise, Scaling::kNvfp4);
  const bool keeps = GENERATE(false, true);
  OnRanks(1, [&](Rank& rank) {
    const Floats values = Round(DType::kBF16, Uneven(144, 304, 1));
    const fp8::Recipe recipe = RecipeOn(rank.device(), scaling);
    Lab lab(rank, recipe, {.statistics = true});
    const fp8::TensorState whole =
        StateOf(rank, lab.CastMatrix(rank.Put(values), 144, Role::kWeight));
    std::vector<fsdp::UnitSpec> units = Holding(values, recipe, 304);
    units[0].reshard_after_forward = !keeps;
    const Toy toy(rank, units, {.allow_unused = true, .fp8 = {.statistics = true}});
    fsdp::Step step = toy.Begin();
    Must(toy.Forward(step, 0).Close());
    const fp8::TensorState state =
        StateOf(rank, toy.Backward(step, 0, 0, {.recomputes = false}).fp8_weight(0).tensor);
    toy.Finish(step);
    Expect(state.elements == 2 * values.size() && state.underflowed == whole.underflowed &&
           state.scale_max == whole.scale_max &&
           state.inverted_scale_min == whole.inverted_scale_min);
    Expect(std::abs(state.error.Total() / whole.error.Total() - 1) < 1e-5);
  });
}

TEST_CASE("A microbatch's gradient is that of a serial run, whatever forward came between") {
  const Scaling scaling = GENERATE(from_range(kScalings));
  OnRanks(1, [&](Rank& rank) {
    const Floats x = Uneven(8, 16, 1), dy = Uneven(8, 16, 2);
    const Toy toy(rank, Holding(Random(256, 3), RecipeOn(rank.device(), scaling)));
    fsdp::Step step = toy.Begin(2, 1);
    std::vector<fp8::TensorBuffer> inputs;
    for (int round = 0; round < 2; ++round) {
      const fsdp::Pass pass = toy.Forward(step, 0, round);
      Expect(pass.fp8_weight(0).microbatch == round);
      inputs.push_back(
          CastFor(rank, pass.fp8_weight(0), Role::kInput, Scaled(x, round == 0 ? 1 : 100), 8));
    }
    fsdp::Pass pass = toy.Backward(step, 0, 0);
    const fsdp::Fp8Weight weight = pass.fp8_weight(0);
    const auto gradient = CastFor(rank, weight, Role::kGradOutput, dy, 8);
    Must(fp8::LinearWeightGradient(rank.stream(), gradient.tensor(), inputs[0].tensor(),
                                   pass.grad(0).view, {}, weight.recipe()));
    Must(pass.GradReady(0));
    toy.Finish(step);
    ExpectClose(
        toy.Gradient(0),
        Product(QuantizeTransposed(dy, 8, scaling, Role::kGradOutput).Values(),
                Transposed(QuantizeTransposed(x, 8, scaling, Role::kInput).Values(), 16, 16), 16),
        back_end::Fp8SumTolerance(16));
  });
}

TEST_CASE("A non-finite amax skips the step on every rank, though all gradients are finite") {
  const Scaling scaling = GENERATE(from_range(kScalings));
  OnRanks(2, [&](Rank& rank) {
    Floats values(512, 1);
    const Toy toy(rank, Holding(values, RecipeOn(rank.device(), scaling)));
    Expect(RunProduct(rank, toy, 1).finite);
    const fsdp::StepResult result = RunProduct(rank, toy, INFINITY);
    Expect(!result.finite && std::isfinite(result.grad_norm));
    values.back() = NAN;
    Overwrite(rank, toy, values);
    Expect(!RunProduct(rank, toy, 1).finite);
  });
}

TEST_CASE("After a skipped step the weights are cast with the new scale, as after loading") {
  OnRanks(2, [&](Rank& rank) {
    const Toy toy(rank, Holding(Floats(512, 1)));
    const auto optimizer = Must(fsdp::AdamW::Create(toy.shards()));
    RunProduct(rank, toy, 1);
    Overwrite(rank, toy, Floats(512, 4));
    Expect(!RunProduct(rank, toy, INFINITY).finite);
    Must(optimizer->Step(rank.stream(), 1));
    const fsdp::Pass pass = Must(toy.shards().Evaluate(UnitId(0), rank.stream()));
    ExpectClose(Dequantized(rank, pass.fp8_weight(0).tensor), Floats(512, 4), 1e-6);
  });
}

TEST_CASE("FP8 gathers send half of BF16's bytes, and a step has at most two amax collectives") {
  const Scaling scaling = GENERATE(from_range(kScalings));
  const int depth = GENERATE(1, 5);
  OnRanks(2, [&](Rank& rank) {
    const fp8::Recipe recipe = RecipeOn(rank.device(), scaling);
    std::vector<fsdp::UnitSpec> units = Holding(Floats(1024, 1), recipe, 32, depth);
    const Toy toy(rank, units);
    const comm::Traffic& traffic = toy.mesh().shard->traffic();
    for (int step = 0; step < 3; ++step) {
      const int64_t before = traffic.all_reduces;
      const fsdp::StepResult result = RunProduct(rank, toy, 1);
      // Only the first product runs, so delayed scaling keeps measuring the weights of the others.
      const bool measures =
          scaling == Scaling::kDelayed ? step == 0 || depth > 1 : recipe.gathers_fp8();
      Expect(traffic.all_reduces - before == (measures ? 2 : 1) + 1);  // And the step's own.
      Expect(result.fp8[depth].ran && result.fp8[2 * depth - 1].ran == (depth == 1));
      Must(toy.shards().Write(rank.stream()).status());
    }
    const auto gathered_bytes = [&](const Toy& model) {
      fsdp::Step step = model.Begin();
      const int64_t before = model.mesh().shard->traffic().bytes_sent;
      for (int unit = 0; unit < depth; ++unit) Must(model.Forward(step, unit).Close());
      const int64_t bytes = model.mesh().shard->traffic().bytes_sent - before;
      model.Finish(step);
      return bytes;
    };
    for (fsdp::UnitSpec& unit : units) unit.params[0].dtype = DType::kBF16;
    const int64_t in_bf16 = gathered_bytes(Toy(rank, units));
    Expect(in_bf16 == depth * 1024 &&
           gathered_bytes(toy) == (recipe.gathers_fp8() ? in_bf16 / 2 : in_bf16));
  });
}

}  // namespace
}  // namespace shard8::testing
