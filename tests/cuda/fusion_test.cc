// Kernels that cast their own results, against the same kernels followed by `Scaler::Cast`.

#include <cmath>
#include <cstdint>
#include <functional>
#include <tuple>
#include <utility>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "examples/fused_cast.h"
#include "models/kernels.h"
#include "models/shared_rows.h"
#include "tests/fp8/lab.h"
#include "tests/fp8/probes.h"

namespace shard8::testing {
namespace {

using models::Output;
using models::Rows;
using Outputs = std::vector<Output>;

// Rows and columns: less than a run, odd, aligned with a part of a tile left, and whole tiles.
std::tuple<int64_t, int64_t> GenerateMatrix() {
  return GENERATE(table<int64_t, int64_t>({{1, 3}, {37, 531}, {131, 67}, {144, 144}, {128, 512}}));
}

// The slots of three results, with scales that saturate some elements and flush others.
class Slots {
 public:
  Slots(Rank& rank, bool gradients)
      : rank_(rank), role_(gradients ? fp8::Role::kGradOutput : fp8::Role::kInput) {
    const fp8::Recipe recipe = {.stochastic_rounding = gradients};
    scaler_ = Must(fp8::Scaler::Create(rank.stream(), {{"a", recipe}, {"b", recipe}, {"c", recipe}},
                                       {.statistics = true}));
    for (int i = 0; i < 3; ++i) {
      const fp8::Tensor tensor = NewTensor(1, 1);
      Must(scaler_->Cast(rank.stream(), slot(i), rank.Put({i == 1 ? 900.0F : 0.3F}), tensor, 0));
      Must(scaler_->Record(rank.stream(), slot(i), tensor));
    }
    Update();
  }

  fp8::Scaler& scaler() const { return *scaler_; }
  fp8::Slot slot(int index) const { return {fp8::ProductId(index), role_}; }

  fp8::Tensor NewTensor(int64_t rows, int64_t cols) const {
    const View memory = rank_.New(DType::kU8, fp8::Tensor::BytesFor(rows, cols, {}));
    return fp8::Tensor::Place(memory.data, fp8::Recipe().format(role_), rows, cols, {});
  }

  // All that a product or a later step can see of these casts.
  auto Outcome(const std::vector<fp8::Tensor>& tensors) {
    std::vector<std::vector<uint8_t>> bytes;
    std::vector<std::vector<double>> figures;
    for (const fp8::Tensor& tensor : tensors) {
      for (const View view : {tensor.bytes, tensor.transposed}) {
        bytes.push_back(rank_.GetRaw<uint8_t>(view));
      }
      figures.push_back({StateOf(rank_, tensor).scale, StateOf(rank_, tensor).inverse_scale});
    }
    for (const fp8::SlotReport& report : Update()) {
      if (!report.ran) continue;
      figures.push_back({report.amax, report.scale_min, report.scale_max, report.saturated,
                         report.underflowed, report.next_scale,
                         std::round(100 * report.snr_db.value_or(-1))});
    }
    Expect(figures.size() >= 2 * tensors.size());
    return std::pair(bytes, figures);
  }

 private:
  std::vector<fp8::SlotReport> Update() {
    Must(scaler_->Update(rank_.stream(), rank_.ranks()));
    Must(rank_.ranks().Await(rank_.stream()));
    return Must(scaler_->FinishUpdate());
  }

  Rank& rank_;
  const fp8::Role role_;
  std::unique_ptr<fp8::Scaler> scaler_;
};

// `run` writes a result of each width, and is called once with casts and once without.
void ExpectFusedLikeUnfused(
    int64_t rows, const std::vector<int64_t>& widths, bool gradients,
    const std::function<void(Rank&, const models::Kernels&, const Outputs&)>& run) {
  OnRanks(1, [&](Rank& rank) {
    const auto outcome = [&](bool fused) {
      Slots slots(rank, gradients);
      fp8::Scaler& scaler = slots.scaler();
      std::vector<fp8::Tensor> tensors;
      Outputs outputs;
      for (int i = 0; i < std::ssize(widths); ++i) {
        tensors.push_back(slots.NewTensor(rows, widths[i]));
        const View wide = rank.Put(Random(rows * widths[i], 50 + i), DType::kBF16);
        outputs.push_back({Rows::Of(wide, rows, widths[i])});
        if (!fused) continue;
        outputs[i].cast = Must(
            scaler.PrepareCast(rank.stream(), slots.slot(i), tensors[i], {5, {slots.slot(i)}}));
      }
      run(rank, *Must(models::KernelsFor(rank.device())), outputs);
      for (int i = 0; i < std::ssize(widths) && !fused; ++i) {
        Must(scaler.Cast(rank.stream(), slots.slot(i), outputs[i].wide.view(), tensors[i], 5));
        Must(scaler.Record(rank.stream(), slots.slot(i), tensors[i]));
      }
      return slots.Outcome(tensors);
    };
    Expect(outcome(true) == outcome(false));
  });
}

Rows RandomRows(Rank& rank, int64_t rows, int64_t cols, int seed) {
  return Rows::Of(rank.Put(Random(rows * cols, seed), DType::kBF16), rows, cols);
}

// Where the model needs only the cast.
Output WithoutWide(Output output) {
  if (!output.cast.empty()) output.wide.data = nullptr;
  return output;
}

TEST_CASE("The norm and its backward cast as a separate cast would") {
  const auto [rows, cols] = GenerateMatrix();
  const bool backward = GENERATE(false, true);
  CAPTURE(rows, cols, backward);
  ExpectFusedLikeUnfused(rows, {cols}, backward, [&](Rank& rank, auto& kernels, auto& out) {
    const View x = RandomRows(rank, rows, cols, 1).view();
    const View weight = RandomRows(rank, 1, cols, 2).view();
    Must(backward ? kernels.RmsNormBackward(rank.stream(),
                                            {.x = x,
                                             .weight = weight,
                                             .epsilon = 1e-5F,
                                             .dy = RandomRows(rank, rows, cols, 3).view(),
                                             .dx = out[0].wide.view(),
                                             .add_to_dx = true,
                                             .weight_gradient = rank.New(DType::kF32, cols),
                                             .dx_cast = out[0].cast})
                  : kernels.RmsNorm(rank.stream(), x, weight, 1e-5F, WithoutWide(out[0])));
  });
}

TEST_CASE("SwiGLU and its backward cast as a separate cast would") {
  const auto [rows, cols] = GenerateMatrix();
  const bool backward = GENERATE(false, true);
  CAPTURE(rows, cols, backward);
  const std::vector<int64_t> widths(backward ? 2 : 1, cols);
  ExpectFusedLikeUnfused(rows, widths, backward, [&](Rank& rank, auto& kernels, auto& out) {
    const models::SharedRows joined({cols, cols}, rows, /*joined=*/true);
    const View both = RandomRows(rank, rows, 2 * cols, 1).view();
    const Rows gate = joined.Part(both, 0, rows), up = joined.Part(both, 1, rows);
    Must(backward ? kernels.SwiGluBackward(rank.stream(), RandomRows(rank, rows, cols, 2).view(),
                                           gate, up, WithoutWide(out[0]), out[1])
                  : kernels.SwiGlu(rank.stream(), gate, up, WithoutWide(out[0])));
  });
}

TEST_CASE("The backward of RoPE casts three gradients as separate casts would") {
  using Shape = models::AttentionShape;
  const Shape shape =
      GENERATE(Shape{1, 1, 1, 1, 2}, Shape{3, 47, 9, 3, 22}, Shape{2, 72, 6, 2, 48});
  const int64_t rows = shape.sequences * shape.length, keys = shape.key_heads * shape.head_dim;
  CAPTURE(rows);
  const std::vector<int64_t> widths = {shape.heads * shape.head_dim, keys, keys};
  ExpectFusedLikeUnfused(rows, widths, true, [&](Rank& rank, auto& kernels, auto& out) {
    const View table = rank.Put(Random(shape.length * shape.head_dim, 1));
    std::vector<fp8::CastTarget> casts;
    for (const Output& output : out) {
      if (!output.cast.empty()) casts.push_back(output.cast);
    }
    Must(kernels.Rope(rank.stream(), shape, table.as<float>(), /*inverse=*/true,
                      {out[0].wide, out[1].wide, out[2].wide}, casts));
  });
}

TEST_CASE("The example's kernel writes the bytes of a cast, before its scale is known and after") {
  const auto [rows, cols] = GenerateMatrix();
  CAPTURE(rows, cols);
  OnRanks(1, [&](Rank& rank) {
    Lab example(rank, {}), plain(rank, {});
    const fp8::Slot slot = {fp8::ProductId(0), fp8::Role::kInput};
    for (const int step : {0, 1}) {
      Floats values = Round(DType::kBF16, Random(rows * cols, step));
      values[0] = 2;
      const View x = rank.Put(values, DType::kBF16), spare = rank.New(DType::kBF16, rows * cols);
      for (float& value : values) value = value > 0 ? value * value : 0;
      const fp8::Tensor expected =
          plain.CastMatrix(rank.Put(values, DType::kBF16), rows, slot.role);
      const auto y = Must(fp8::TensorBuffer::Create(rank.device(), DType::kE4M3, rows, cols));
      Must(SquaredReluToFp8(rank.stream(), example.scaler(), slot, x, spare, y.tensor()));
      Expect(std::isnan(rank.Get(spare)[0]) == (step == 1));
      Expect(rank.GetRaw<uint8_t>(y.tensor().bytes) == rank.GetRaw<uint8_t>(expected.bytes));
      Expect(rank.GetRaw<uint8_t>(y.tensor().transposed) ==
             rank.GetRaw<uint8_t>(expected.transposed));
      Must(example.scaler().Record(rank.stream(), slot, y.tensor()));
      Must(plain.scaler().Record(rank.stream(), slot, expected));
      const fp8::SlotReport report = example.Update(rank), wanted = plain.Update(rank);
      ExpectEqual({report.amax, report.scale_max, report.next_scale},
                  {wanted.amax, wanted.scale_max, wanted.next_scale});
    }
  });
}

}  // namespace
}  // namespace shard8::testing
