#ifndef SHARD8_TESTS_FP8_LAB_H_
#define SHARD8_TESTS_FP8_LAB_H_

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "fp8/linear.h"
#include "fp8/scaler.h"
#include "tests/support/bench.h"
#include "tests/support/reference.h"

namespace shard8::testing {

// Those of FP8.
inline constexpr std::array kScalings = {fp8::Scaling::kDelayed, fp8::Scaling::kCurrent,
                                         fp8::Scaling::kRowwise, fp8::Scaling::kBlockwise,
                                         fp8::Scaling::kMxfp8};

// Emulated only where the device needs that.
inline fp8::Recipe RecipeOn(const Device& device, fp8::Scaling scaling) {
  fp8::Recipe recipe = {.scaling = scaling};
  recipe.emulate =
      !device.HasProduct(recipe.format(fp8::Role::kInput), recipe.scale_mode(fp8::Role::kInput));
  return recipe;
}

// Delayed scaling with the same options for all roles.
inline fp8::Recipe Delayed(const fp8::ScaleOptions& options) {
  return {.input = options, .weight = options, .grad_output = options};
}

// A scaler with two products.
class Lab {
 public:
  Lab(Bench& bench, const fp8::Recipe& recipe, const fp8::ScalerOptions& options = {})
      : bench_(bench),
        recipe_(recipe),
        scaler_(
            Must(fp8::Scaler::Create(bench.stream(), {{"a", recipe}, {"b", recipe}}, options))) {}

  fp8::Scaler& scaler() { return *scaler_; }

  fp8::Tensor CastMatrix(View source, int64_t rows, fp8::Role role, int product = 0,
                         std::optional<int> microbatch = 0) {
    buffers_.push_back(
        Must(fp8::TensorBuffer::Create(bench_.device(), recipe_.format(role), rows,
                                       source.count / rows, recipe_.scale_mode(role))));
    const fp8::Tensor tensor = buffers_.back().tensor();
    Must(scaler_->Cast(bench_.stream(), {fp8::ProductId(product), role}, source, tensor,
                       microbatch));
    return tensor;
  }

  // These take one row.
  fp8::Tensor Cast(const Floats& values, fp8::Role role = fp8::Role::kInput, int product = 0) {
    return CastMatrix(bench_.Put(values), 1, role, product);
  }

  fp8::Tensor Record(const Floats& values, fp8::Role role = fp8::Role::kInput, int product = 0) {
    const fp8::Tensor tensor = Cast(values, role, product);
    Must(scaler_->Record(bench_.stream(), {fp8::ProductId(product), role}, tensor));
    return tensor;
  }

  // Returns the report of product 0's input.
  fp8::SlotReport Update(Rank& rank, fp8::Direction direction = fp8::Direction::kBoth) {
    Must(scaler_->Update(rank.stream(), rank.ranks(), direction));
    Must(rank.ranks().Await(rank.stream()));
    reports_ = Must(scaler_->FinishUpdate());
    return reports_[0];
  }

  const fp8::SlotReport& Report(fp8::Role role, int product = 0) const {
    return reports_[static_cast<int>(role) * 2 + product];
  }

 private:
  Bench& bench_;
  const fp8::Recipe recipe_;
  std::unique_ptr<fp8::Scaler> scaler_;
  std::vector<fp8::TensorBuffer> buffers_;
  std::vector<fp8::SlotReport> reports_;
};

struct Products {
  Floats y, dx, dw;
};

// The weight gradient is computed twice, and added up.
inline Products Multiply(Bench& bench, const fp8::Recipe& recipe, int64_t tokens,
                         const Floats& x_values, const Floats& w_values, const Floats& dy_values) {
  Lab lab(bench, recipe);
  const fp8::Tensor x = lab.CastMatrix(bench.Put(x_values), tokens, fp8::Role::kInput);
  const fp8::Tensor dy = lab.CastMatrix(bench.Put(dy_values), tokens, fp8::Role::kGradOutput);
  const fp8::Tensor w = lab.CastMatrix(bench.Put(w_values), dy.cols, fp8::Role::kWeight);
  const View y = bench.New(DType::kF32, tokens * w.rows);
  const View dx = bench.Put(Floats(x_values.size()));
  const View dw = bench.New(DType::kF32, w.rows * w.cols);
  Must(fp8::LinearForward(bench.stream(), x, w, y, {}, recipe));
  Must(fp8::LinearInputGradient(bench.stream(), dy, w, dx, dx, recipe));
  Must(fp8::LinearWeightGradient(bench.stream(), dy, x, dw, {}, recipe));
  Must(fp8::LinearWeightGradient(bench.stream(), dy, x, dw, dw, recipe));
  return {bench.Get(y), bench.Get(dx), Scaled(bench.Get(dw), 0.5)};
}

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_FP8_LAB_H_
