// Each forward kernel against a scalar function in FP64, and each backward kernel against finite
// differences of that function.

#include "models/kernels.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <utility>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "models/fused_attention.h"
#include "models/shared_rows.h"
#include "tests/support/back_end.h"
#include "tests/support/bench.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

using Doubles = std::vector<double>;
using Function = std::function<Doubles(const std::vector<Doubles>&)>;

// A function with random inputs, and a random gradient of its output.
class Problem : public Bench {
 public:
  Problem(const std::vector<int64_t>& sizes, Function function, int samples = 48,
          std::optional<DType> only = {})
      : dtype_(only ? *only : GENERATE(DType::kF32, DType::kBF16)),
        function_(std::move(function)),
        samples_(samples) {
    for (const int64_t size : sizes) {
      const Floats values = Round(dtype_, Random(size, inputs_.size()));
      inputs_.emplace_back(values.begin(), values.end());
      views_.push_back(Put(values, dtype_));
    }
    const Doubles output = function_(inputs_);
    output_.assign(output.begin(), output.end());
    dy_ = output.size() == 1 ? Floats{1} : Round(dtype_, Random(std::ssize(output), 99));
  }

  const models::Kernels& kernels() const { return *Must(models::KernelsFor(device())); }
  View input(int index) const { return views_[index]; }
  View NewLike(int index) { return New(dtype_, views_[index].count); }
  View NewOutput() { return New(dtype_, std::ssize(output_)); }
  View NewOutputGradient() { return Put(dy_, dtype_); }

  void ExpectOutput(View y, Where where = Where::current()) const {
    ExpectClose(Get(y), output_, Tolerance(), where);
  }

  // Checks every element of a small input, and a spread of a large one's.
  void ExpectGradient(int index, View gradient, float times = 1, Where where = Where::current()) {
    const Floats all = Get(gradient);
    Expect(all.size() == inputs_[index].size(), where);
    Expect(std::ranges::none_of(all, [](float value) { return std::isnan(value); }), where);
    Floats actual;
    Floats expected;
    for (size_t i = 0; i < all.size(); i += all.size() / samples_ + 1) {
      constexpr double kStep = 1e-5;
      const double original = inputs_[index][i];
      inputs_[index][i] = original + kStep;
      const double above = Objective();
      inputs_[index][i] = original - kStep;
      expected.push_back(times * static_cast<float>((above - Objective()) / (2 * kStep)));
      inputs_[index][i] = original;
      actual.push_back(all[i]);
    }
    ExpectClose(actual, expected, Tolerance(), where);
  }

 private:
  // Under BF16: two roundings, each of up to half a step.
  double Tolerance() const { return dtype_ == DType::kF32 ? 5e-6 : 0x1p-7; }

  double Objective() const {
    const Doubles output = function_(inputs_);
    return std::inner_product(output.begin(), output.end(), dy_.begin(), 0.0);
  }

  DType dtype_;
  Function function_;
  size_t samples_;
  std::vector<Doubles> inputs_;
  std::vector<View> views_;
  Floats output_;
  Floats dy_;
};

Doubles Softmax(Doubles scores) {
  double sum = 0;
  for (double& score : scores) sum += score = std::exp(score);
  for (double& score : scores) score /= sum;
  return scores;
}

TEST_CASE("Embedding") {
  const int64_t width = GENERATE(21, 72);
  const std::vector<uint32_t> tokens = {3, 0, 3, 4, 3, 1, 0};
  Problem problem({6 * width}, [&](const auto& in) {
    Doubles y;
    for (const uint32_t token : tokens) {
      y.insert(y.end(), in[0].begin() + token * width, in[0].begin() + (token + 1) * width);
    }
    return y;
  });
  const View y = problem.NewOutput();
  models::EmbeddingGradientArgs args = {problem.PutRaw(tokens, DType::kU32),
                                        problem.NewOutputGradient(),
                                        problem.New(DType::kF32, 6 * width)};
  Must(problem.kernels().Embed(problem.stream(), args.tokens, problem.input(0), y));
  problem.ExpectOutput(y);
  for (const float times : {1, 2}) {
    args.accumulate = times == 2;
    Must(problem.kernels().EmbedBackward(problem.stream(), args));
    problem.ExpectGradient(0, args.table_gradient, times);
  }
  args.accumulate = false;
  args.pad_token = 3;
  Must(problem.kernels().EmbedBackward(problem.stream(), args));
  ExpectEqual(problem.Get(args.table_gradient.Slice(3 * width, width)), Floats(width));
}

TEST_CASE("RMSNorm") {
  const auto [rows, width] =
      GENERATE(std::pair<int64_t, int64_t>(5, 21), std::pair<int64_t, int64_t>(70, 520));
  constexpr float kEpsilon = 0.25F;
  Problem problem({rows * width, width}, [&](const auto& in) {
    Doubles y = in[0];
    for (auto row = y.begin(); row != y.end(); row += width) {
      const double mean =
          std::inner_product(row, row + width, row, 0.0) / static_cast<double>(width);
      for (int64_t i = 0; i < width; ++i) row[i] *= in[1][i] / std::sqrt(mean + kEpsilon);
    }
    return y;
  });
  const View y = problem.NewOutput();
  Must(problem.kernels().RmsNorm(problem.stream(), problem.input(0), problem.input(1), kEpsilon,
                                 {models::Rows::Of(y, rows, width)}));
  problem.ExpectOutput(y);
  models::RmsNormGradientArgs args = {.x = problem.input(0),
                                      .weight = problem.input(1),
                                      .epsilon = kEpsilon,
                                      .dy = problem.NewOutputGradient(),
                                      .dx = problem.NewLike(0),
                                      .weight_gradient = problem.New(DType::kF32, width)};
  for (const float times : {1, 2}) {
    args.add_to_dx = args.accumulate = times == 2;
    Must(problem.kernels().RmsNormBackward(problem.stream(), args));
    problem.ExpectGradient(0, args.dx, times);
    problem.ExpectGradient(1, args.weight_gradient, times);
  }
}

TEST_CASE("RoPE") {
  const int64_t dim = GENERATE(6, 48);
  const models::AttentionShape shape = {2, 5, 2, 1, dim};
  const Floats table = Random(5 * dim, 7);
  const auto rotation = [&](int64_t heads) {
    return [&, heads](const std::vector<Doubles>& in) {
      Doubles y(in[0].size());
      for (int64_t i = 0; i < std::ssize(y); ++i) {
        const float* angle = &table[i / (heads * dim) % 5 * dim + i % (dim / 2)];
        const double partner = i % dim < dim / 2 ? -in[0][i + dim / 2] : in[0][i - dim / 2];
        y[i] = in[0][i] * angle[0] + partner * angle[dim / 2];
      }
      return y;
    };
  };
  const bool of_keys = GENERATE(false, true);
  Problem problem({10 * dim * (of_keys ? 1 : 2)}, rotation(of_keys ? 1 : 2));
  const auto rotate = [&](View x, bool inverse) {
    const View other = problem.New(x.dtype, 30 * dim - x.count);
    Must(problem.kernels().Rope(problem.stream(), shape, problem.Put(table).as<float>(), inverse,
                                {models::Rows::Of(of_keys ? other : x, 10, 2 * dim),
                                 models::Rows::Of(of_keys ? x : other, 10, dim)},
                                {}));
    return x;
  };
  problem.ExpectOutput(rotate(problem.input(0), false));
  problem.ExpectGradient(0, rotate(problem.NewOutputGradient(), true));
}

Doubles SerialAttention(const models::AttentionShape& shape, const std::vector<Doubles>& in) {
  const int64_t dim = shape.head_dim;
  Doubles y(in[0].size());
  for (int64_t query = 0; query < std::ssize(y) / dim; ++query) {
    const int64_t token = query / shape.heads;
    const int64_t key_head = query % shape.heads / (shape.heads / shape.key_heads);
    const auto key = [&](int64_t position) {
      return ((token - token % shape.length + position) * shape.key_heads + key_head) * dim;
    };
    Doubles scores(token % shape.length + 1);
    for (int64_t j = 0; j < std::ssize(scores); ++j) {
      const double* q = &in[0][query * dim];
      scores[j] = std::inner_product(q, q + dim, &in[1][key(j)], 0.0) / std::sqrt(dim);
    }
    scores = Softmax(scores);
    for (int64_t j = 0; j < std::ssize(scores); ++j) {
      for (int64_t i = 0; i < dim; ++i) y[query * dim + i] += scores[j] * in[2][key(j) + i];
    }
  }
  return y;
}

TEST_CASE("Causal grouped-query attention") {
  using Shape = models::AttentionShape;
  // The last has several tiles on a GPU, and the wider ones on a CPU.
  const Shape shape = GENERATE(Shape{1, 1, 1, 1, 2}, Shape{2, 7, 2, 2, 16}, Shape{1, 45, 6, 2, 6},
                               Shape{1, 19, 2, 1, 64}, Shape{2, 515, 2, 1, 2});
  const int64_t per_head = shape.sequences * shape.length * shape.head_dim;
  Problem problem(
      {per_head * shape.heads, per_head * shape.key_heads, per_head * shape.key_heads},
      [&](const auto& in) { return SerialAttention(shape, in); }, shape.length > 100 ? 5 : 48);
  const auto rows = [&](View view) {
    const int64_t tokens = shape.sequences * shape.length;
    return models::Rows::Of(view, tokens, view.count / tokens);
  };
  const models::Qkv in = {rows(problem.input(0)), rows(problem.input(1)), rows(problem.input(2))};
  const View y = problem.NewOutput();
  Must(problem.kernels().Attention(problem.stream(), shape, in, y));
  problem.ExpectOutput(y);
  const models::Qkv gradients = {rows(problem.NewLike(0)), rows(problem.NewLike(1)),
                                 rows(problem.NewLike(2))};
  Must(problem.kernels().AttentionBackward(problem.stream(), shape, in, problem.NewOutputGradient(),
                                           gradients));
  problem.ExpectGradient(0, gradients.q.view());
  problem.ExpectGradient(1, gradients.k.view());
  problem.ExpectGradient(2, gradients.v.view());
}

TEST_CASE("cuDNN's attention, with queries, keys and values in one buffer or apart") {
  if (models::cudnn::Build == nullptr) {
    const Bench bench;
    return ExpectError(
        models::FusedAttention(bench.device(), false).Prepare({1, 8, 1, 1, 8}, true).status(),
        {"this build has no cuDNN", "--config=cudnn"});
  }
  if (back_end::DeviceFlag() != "cuda") SKIP("cuDNN needs a GPU.");
  using Shape = models::AttentionShape;
  const Shape shape =
      GENERATE(Shape{2, 7, 2, 2, 16}, Shape{2, 45, 6, 2, 8}, Shape{1, 19, 2, 1, 64});
  const int64_t tokens = shape.sequences * shape.length, keys = shape.key_heads * shape.head_dim;
  Problem problem(
      {tokens * shape.heads * shape.head_dim, tokens * keys, tokens * keys},
      [&](const auto& in) { return SerialAttention(shape, in); }, 48, DType::kBF16);
  const models::SharedRows layout = models::QkvRows(shape, /*joined=*/GENERATE(false, true));
  const View qkv = problem.New(DType::kBF16, layout.count());
  const View gradients = problem.New(DType::kBF16, layout.count());
  const auto copy = [&](const models::Rows& from, const models::Rows& to) {
    for (int64_t row = 0; row < tokens; ++row) {
      Must(problem.stream().Copy({from.row<uint16_t>(row), from.dtype, from.width},
                                 {to.row<uint16_t>(row), to.dtype, to.width}));
    }
  };
  const auto dense = [&](View view) { return models::Rows::Of(view, tokens, view.count / tokens); };
  for (int i = 0; i < 3; ++i) copy(dense(problem.input(i)), layout.Part(qkv, i, tokens));
  const models::AttentionTensors tensors = {shape, layout.AsQkv(qkv, tokens), problem.NewOutput(),
                                            problem.New(DType::kF32, tokens * shape.heads)};
  models::FusedAttention attention(problem.device(), /*deterministic=*/layout.joined());
  Must(attention.Forward(problem.stream(), tensors));
  problem.ExpectOutput(tensors.y);
  Must(attention.Backward(problem.stream(), tensors, problem.NewOutputGradient(),
                          layout.AsQkv(gradients, tokens)));
  for (int i = 0; i < 3; ++i) {
    const View gradient = problem.NewLike(i);
    copy(layout.Part(gradients, i, tokens), dense(gradient));
    problem.ExpectGradient(i, gradient);
  }
}

TEST_CASE("SwiGLU") {
  // Rows end in the first of two vectors, or in the second.
  const int64_t width = GENERATE(67, 95);
  Problem problem({31 * width, 31 * width}, [](const auto& in) {
    Doubles y = in[1];
    for (size_t i = 0; i < y.size(); ++i) y[i] *= in[0][i] / (1 + std::exp(-in[0][i]));
    return y;
  });
  const View y = problem.NewOutput();
  const auto rows = [&](View view) { return models::Rows::Of(view, 31, width); };
  const models::Rows gate = rows(problem.input(0)), up = rows(problem.input(1));
  Must(problem.kernels().SwiGlu(problem.stream(), gate, up, {rows(y)}));
  problem.ExpectOutput(y);
  Must(problem.kernels().SwiGluBackward(problem.stream(), problem.NewOutputGradient(), gate, up,
                                        {gate}, {up}));
  problem.ExpectGradient(0, problem.input(0));
  problem.ExpectGradient(1, problem.input(1));
}

TEST_CASE("Cross-entropy") {
  // On a GPU, the last two are longer than a block keeps in registers.
  const int64_t width = GENERATE(7, 2056, 4103, 40968);
  const std::vector<uint32_t> targets = {0, models::kNoTarget, 6, 2};
  Problem problem(
      {4 * width},
      [&](const auto& in) {
        double loss = 0;
        for (const int64_t row : {0, 2, 3}) {
          const auto logits = in[0].begin() + row * width;
          loss -= std::log(Softmax({logits, logits + width})[targets[row]]) / 3;
        }
        return Doubles{loss};
      },
      width > 3000 ? 12 : 48);
  const View loss = problem.Put({0});
  Must(problem.kernels().CrossEntropy(
      problem.stream(),
      {problem.input(0), problem.PutRaw(targets, DType::kU32), loss.as<float>(), 3}));
  problem.ExpectOutput(loss);
  problem.ExpectGradient(0, problem.input(0));
}

TEST_CASE("Large inputs do not overflow an exponential, and NaN is not swallowed") {
  Bench bench;
  const models::Kernels& kernels = *Must(models::KernelsFor(bench.device()));
  const View y = bench.New(DType::kF32, 3);
  const auto row = [](View view) { return models::Rows::Of(view, 1, 3); };
  Must(kernels.SwiGlu(bench.stream(), row(bench.Put({-1000, 1000, NAN})), row(bench.Put({1, 1, 1})),
                      {row(y)}));
  ExpectEqual(bench.Get(y), {0, 1000, NAN});

  const View target = bench.Put({0}, DType::kU32);
  const View loss = bench.Put({1});
  Must(kernels.CrossEntropy(bench.stream(),
                            {bench.Put({-1000, 1000}), target, loss.as<float>(), 1}));
  ExpectEqual(bench.Get(loss), {2001});
  Must(kernels.CrossEntropy(bench.stream(), {bench.Put({1, NAN, 2}), target, loss.as<float>(), 1}));
  ExpectEqual(bench.Get(loss), {NAN});
}

}  // namespace
}  // namespace shard8::testing
