// The reference rounds with libtorch's own FP8 types, and multiplies in double precision.

#include "fsdp/libtorch/fp8_linear.h"

#include <algorithm>
#include <iostream>
#include <memory>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "tests/fsdp/libtorch/harness.h"
#include "tests/support/expect.h"

namespace shard8::testing {
namespace {

using fsdp::libtorch::Fp8Linear;

struct Fp8Layer : Net {
  explicit Fp8Layer(const fp8::Recipe& recipe)
      : layer(register_module("layer", Unit<Fp8Linear>(32, 48, recipe))) {}

  // The amaxes rise and fall from step to step, and differ between ranks.
  static Tensor Input(Sample sample) { return sample.Normal({3, 7, 32}) * (1 + sample.step % 3); }
  static Tensor OutputGradient(Sample sample) {
    return sample.Normal({3, 7, 48}, /*salt=*/1) * 1e-3 * (3 - sample.step % 3);
  }

  Tensor Loss(Sample sample) override {
    input = Input(sample).to(type).requires_grad_();
    output = layer(input);
    return (output * OutputGradient(sample)).sum();
  }

  Unit<Fp8Linear> layer;
  at::ScalarType type = torch::kFloat;
  Tensor input, output;
};

float AmaxOf(const Tensor& values) { return values.abs().max().item<float>(); }

// With no history, `amax` is 0.
Tensor Rounded(const Tensor& values, float amax, at::ScalarType format) {
  const float largest = format == torch::kFloat8_e4m3fn ? 448 : 57344;
  const float scale = largest / (amax > 0 ? amax : AmaxOf(values));
  return (values * scale).clamp(-largest, largest).to(format).to(torch::kDouble) / scale;
}

double RelativeGap(const Tensor& actual, const Tensor& expected) {
  return Gap(actual, expected) / AmaxOf(expected);
}

TEST_CASE("Fp8Linear's three products are those of operands rounded by libtorch") {
  const int ranks = GENERATE(1, 2, 3);
  const fp8::Scaling scaling = GENERATE(fp8::Scaling::kDelayed, fp8::Scaling::kCurrent);
  const Scenario scenario = {.net = Maker<Fp8Layer>(fp8::Recipe{.scaling = scaling}),
                             .ranks = ranks};
  RunSharded(scenario, [&](const RankRun& run) {
    const auto& net = dynamic_cast<Fp8Layer&>(run.net);
    const fsdp::ParamShard shard = run.model.CheckpointPart().shards->params()[0];
    float x_amax = 0, w_amax = 0, dy_amax = 0;
    double worst = 0;
    for (int step = 0; step < scenario.steps; ++step) {
      const Tensor weight = run.model.GatherParameter("layer.weight");
      const Tensor bias = run.model.GatherParameter("layer.bias");
      run.model.Evaluate([&] { return run.net.Loss({2, 77}); });  // It must record nothing.
      run.Train(step);

      const Tensor w = Rounded(weight, w_amax, torch::kFloat8_e4m3fn);
      Tensor dw = torch::zeros_like(w);
      std::vector<double> gaps;
      for (int rank = 0; rank < ranks; ++rank) {
        const Tensor x = Rounded(Fp8Layer::Input({step, rank}), x_amax, torch::kFloat8_e4m3fn);
        const Tensor dy =
            Rounded(Fp8Layer::OutputGradient({step, rank}), dy_amax, torch::kFloat8_e5m2);
        dw += dy.flatten(0, 1).t().mm(x.flatten(0, 1)) / ranks;
        if (rank != run.rank) continue;
        gaps = {RelativeGap(net.output, x.matmul(w.t()) + bias),
                RelativeGap(net.input.grad(), dy.matmul(w))};
      }
      gaps.push_back(RelativeGap(run.model.named_parameters()["layer.weight"].grad(),
                                 dw.flatten().narrow(0, shard.offset, shard.weights.count)));
      for (const double gap : gaps) ExpectWithinTolerance(gap, "a product");
      worst = std::max(worst, std::ranges::max(gaps));

      for (int rank = 0; rank < ranks && scaling == fp8::Scaling::kDelayed; ++rank) {
        x_amax = std::max(x_amax, AmaxOf(Fp8Layer::Input({step, rank})));
        w_amax = std::max(w_amax, AmaxOf(weight));
        dy_amax = std::max(dy_amax, AmaxOf(Fp8Layer::OutputGradient({step, rank})));
      }
    }
    if (run.rank == 0) std::cout << "FP8 products, " << ranks << " ranks: " << worst << "\n";
  });
}

TEST_CASE("Under every recipe, and in BF16, Fp8Linear is near Linear") {
  using enum fp8::Scaling;
  const fp8::Scaling scaling = GENERATE(kDelayed, kRowwise, kBlockwise, kMxfp8);
  const at::ScalarType type = GENERATE(torch::kFloat, torch::kBFloat16);
  const bool frozen = GENERATE(false, true);
  const NetMaker maker = [&] {
    auto net = std::make_shared<Fp8Layer>(fp8::Recipe{.scaling = scaling});
    net->to(net->type = type);
    net->layer->weight.requires_grad_(!frozen);
    return net;
  };
  RunSharded({.net = maker, .microbatches = 1}, [&](const RankRun& run) {
    const auto& net = dynamic_cast<Fp8Layer&>(run.net);
    const Tensor weight = run.model.GatherParameter("layer.weight");
    const Tensor bias = run.model.GatherParameter("layer.bias");
    run.Train(0);
    if (run.rank > 0) return;
    // Each factor is off by up to 2^-4 in E4M3 and 2^-3 in E5M2, and far less on average.
    const auto expect_near = [](const Tensor& actual, const Tensor& exact) {
      const auto error = ((actual - exact).norm() / exact.norm()).item<double>();
      Expect(error > 0.01 && error < 0.08);
    };
    const Tensor x = Fp8Layer::Input({}), dy = Fp8Layer::OutputGradient({});
    Expect(net.output.scalar_type() == type);
    expect_near(net.output, torch::linear(x, weight, bias));
    expect_near(net.input.grad(), dy.matmul(weight));
    if (frozen) return;
    const Tensor dw = run.model.named_parameters()["layer.weight"].grad();
    expect_near(dw, dy.flatten(0, 1).t().mm(x.flatten(0, 1)).flatten().narrow(0, 0, dw.numel()));
  });
}

TEST_CASE(
    "In a later phase, each of Fp8Linear's products is in FP4 or in BF16, as its recipe says") {
  const int wide = GENERATE(0, 1, 2, 4, 7);
  const fp8::Recipe later = {.scaling = fp8::Scaling::kNvfp4,
                             .bf16 = {(wide & 1) != 0, (wide & 2) != 0, (wide & 4) != 0}};
  const auto add_phase = [&](fsdp::UnitSpec& unit) { unit.params[0].later_recipes = {later}; };
  RunSharded(
      {.net = Maker<Fp8Layer>(fp8::Recipe{}), .microbatches = 1, .adjust_unit = add_phase},
      [&](const RankRun& run) {
        const auto& net = dynamic_cast<Fp8Layer&>(run.net);
        run.Train(0);
        run.model.SetRecipePhase(1);
        const Tensor weight = run.model.GatherParameter("layer.weight");
        const Tensor bias = run.model.GatherParameter("layer.bias");
        run.Train(1);
        if (run.rank > 0) return;
        const auto expect_error = [](const Tensor& actual, const Tensor& exact, bool in_bf16) {
          const auto error = ((actual - exact).norm() / exact.norm()).item<double>();
          Expect(in_bf16 ? error < 0.005 : error > 0.08 && error < 0.25);
        };
        const Tensor x = Fp8Layer::Input({1}), dy = Fp8Layer::OutputGradient({1});
        expect_error(net.output, torch::linear(x, weight, bias), later.bf16.forward);
        expect_error(net.input.grad(), dy.matmul(weight), later.bf16.input_gradient);
        const Tensor dw = run.model.named_parameters()["layer.weight"].grad();
        expect_error(dw,
                     dy.flatten(0, 1).t().mm(x.flatten(0, 1)).flatten().narrow(0, 0, dw.numel()),
                     later.bf16.weight_gradient);
      });
}

TEST_CASE("Fp8Linear refuses what FP8 cannot take") {
  ExpectError(Thrown([] { Fp8Linear(16, 10); }), {"multiples of 16", "torch::nn::Linear"});
  Fp8Linear alone(16, 16);
  ExpectError(Thrown([&] { alone(torch::ones({2, 16})); }), {"only in a ShardedModel"});
  ExpectError(Thrown([&] { alone(torch::ones({2, 32})); }), {"16 Float or BFloat16", "[2, 32]"});
}

}  // namespace
}  // namespace shard8::testing
