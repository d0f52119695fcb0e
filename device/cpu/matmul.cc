#include "device/cpu/matmul.h"

#include <algorithm>

#include "absl/container/fixed_array.h"
#include "absl/status/status_macros.h"
#include "device/cpu/gemm.h"
#include "device/cpu/workers.h"

namespace shard8::cpu {
namespace {

// Multiply-adds below which waking another thread costs more than it saves.
constexpr int64_t kWorkPerThread = 1 << 18;

// A cut of the result into one part for each thread.
class Grid {
 public:
  // Each thread packs all that its part reads, so this takes the parts nearest to squares.
  Grid(const MatmulArgs& args, int64_t row_grain, int threads)
      : m_(args.m()), n_(args.n()), rows_(m_), cols_(n_) {
    threads = static_cast<int>(
        std::min<int64_t>(threads, CeilDiv(m_ * n_, CeilDiv(kWorkPerThread, args.k()))));
    const auto cost = [](int64_t rows, int64_t cols) { return (rows + 16) * (cols + 16); };
    for (int down = 1; down <= threads; ++down) {
      const int64_t rows = std::min(m_, RoundUp(CeilDiv(m_, down), row_grain));
      const int64_t cols = std::min(n_, RoundUp(CeilDiv(n_, threads / down), kGemmColGrain));
      if (cost(rows, cols) >= cost(rows_, cols_)) continue;
      rows_ = rows;
      cols_ = cols;
    }
  }

  int parts() const { return static_cast<int>(CeilDiv(m_, rows_) * CeilDiv(n_, cols_)); }

  Block Part(int index) const {
    const int64_t row = index / CeilDiv(n_, cols_) * rows_;
    const int64_t col = index % CeilDiv(n_, cols_) * cols_;
    return {row, std::min(rows_, m_ - row), col, std::min(cols_, n_ - col)};
  }

 private:
  int64_t m_, n_;
  int64_t rows_, cols_;  // Of a part.
};

Gemm GemmOf(const MatmulArgs& args, int64_t index) {
  const auto item = [index](View batch, int64_t count) {
    return batch.empty() ? batch : batch.Slice(index * count, count);
  };
  Gemm gemm = {.a = {args.a},
               .b = {args.b},
               .addend = item(args.addend, args.m() * args.n()),
               .out = item(args.out, args.m() * args.n())};
  for (Matrix* matrix : {&gemm.a.matrix, &gemm.b.matrix}) {
    matrix->view = item(matrix->view, matrix->rows * matrix->cols);
  }
  const DType dtype = args.a.view.dtype;
  if (dtype == DType::kBF16 || (!IsWideFloat(dtype) && !args.emulate)) gemm.unit = ChosenBf16Unit();
  if (args.a_scale.data == nullptr) return gemm;
  // One scale for each operand multiplies the sums, as on a GPU.
  if (args.a_scale.mode == ScaleMode::kTensor && !args.emulate) {
    gemm.alpha = *static_cast<const float*>(args.a_scale.data) *
                 *static_cast<const float*>(args.b_scale.data);
  } else {
    gemm.a = {args.a, args.a_scale, args.emulate};
    gemm.b = {args.b, args.b_scale, args.emulate};
  }
  if (args.a_scale.mode == ScaleMode::kVector16) {
    gemm.alpha = Nvfp4Factor(*gemm.a.layout().AmaxIn(args.a_scale.data),
                             *gemm.b.layout().AmaxIn(args.b_scale.data));
  }
  return gemm;
}

}  // namespace

absl::Status RunMatmul(Stream& stream, const MatmulArgs& args) {
  Workers& workers = Workers::Of(stream);
  const Grid grid(args, GemmRowGrain(GemmOf(args, 0)), workers.size());
  const int64_t floats = GemmScratch::FloatsFor(args.out.dtype);
  ABSL_ASSIGN_OR_RETURN(const View scratch, stream.Scratch(DType::kF32, grid.parts() * floats));
  absl::FixedArray<absl::Status> results(grid.parts());
  for (int64_t index = 0; index < args.batch; ++index) {
    const Gemm gemm = GemmOf(args, index);
    workers.Run(grid.parts(), [&](int part) {
      results[part] = RunGemm(gemm, grid.Part(part), scratch.as<float>() + part * floats);
    });
    for (const absl::Status& result : results) ABSL_RETURN_IF_ERROR(result);
  }
  return absl::OkStatus();
}

}  // namespace shard8::cpu
