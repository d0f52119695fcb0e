#include "fsdp/optim/orthogonalizer.h"

#include <functional>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "fsdp/kernels.h"
#include "fsdp/optim/kernels.h"
#include "fsdp/whole_transfer.h"

namespace shard8::fsdp {
namespace {

// PyTorch's iteration: S = X X', T = b S + c S S, and X = a X + T X.
constexpr int kIterations = 5;
constexpr float kA = 3.4445F, kB = -4.775F, kC = 2.0315F;
constexpr float kSmallestNorm = 1e-7F;

int64_t ShorterSide(const ParamSpec& matrix) { return std::ranges::min(matrix.shape); }

// The multiply-adds of an iteration.
double CostOf(const ParamSpec& matrix) {
  const auto shorter = static_cast<double>(ShorterSide(matrix));
  return shorter * shorter * (2 * static_cast<double>(std::ranges::max(matrix.shape)) + shorter);
}

}  // namespace

absl::Status CheckMatrices(const Layout& layout, absl::Span<const int> matrix_groups) {
  for (const UnitLayout& unit : layout.units) {
    for (const ParamSpec& param : unit.spec.params) {
      if (!TakesMuon(param, matrix_groups) || param.shape.size() == 2) continue;
      return absl::InvalidArgumentError(absl::StrFormat(
          "Muon takes group %d, whose parameter \"%s\" is not a matrix; put it in another group",
          param.group, param.name));
    }
  }
  return absl::OkStatus();
}

Orthogonalizer::Orthogonalizer(const Layout& layout, absl::Span<const int> matrix_groups,
                               int data_ranks, BufferArena& arena)
    : layout_(layout) {
  std::vector<int> matrices;
  for (int param = 0; param < layout.param_count && !matrix_groups.empty(); ++param) {
    if (TakesMuon(layout.PlaceOf(param).spec, matrix_groups)) matrices.push_back(param);
  }
  std::ranges::stable_sort(matrices, std::greater(),
                           [&](int param) { return CostOf(layout.PlaceOf(param).spec); });
  int64_t whole = 0, side = 0;
  for (int i = 0; i < std::ssize(matrices); ++i) {
    const int turn = i % data_ranks;
    if (turn == 0) rounds_.emplace_back();
    // Every other round starts from the last rank, which evens out the ranks' totals.
    const int owner = rounds_.size() % 2 == 1 ? turn : data_ranks - 1 - turn;
    rounds_.back().push_back({matrices[i], owner});
    const ParamPlace place = layout.PlaceOf(matrices[i]);
    whole = std::max(whole, place.param.count);
    side = std::max(side, ShorterSide(place.spec));
    element_count_ += place.param.count;
  }
  int64_t slices = 0;
  for (const std::vector<Task>& round : rounds_) {
    std::vector<int> params;
    params.reserve(round.size());
    for (const Task& task : round) params.push_back(task.param);
    slices = std::max(slices, layout.RoomForSlices(params));
  }
  const auto take = [&](DType dtype, int64_t count) {
    return arena.New(dtype, count, Purpose::kWorkspace);
  };
  slices_ = take(DType::kBF16, slices);
  whole_ = take(DType::kBF16, whole);
  gram_ = take(DType::kBF16, side * side);
  factor_ = take(DType::kBF16, side * side);
  sums_ = take(DType::kF32, whole);
  squares_ = take(DType::kF32, matrices.empty() ? 0 : 1);
}

// A tall matrix takes the transposes of all products, so that S has the shorter side.
absl::Status Orthogonalizer::RunNewtonSchulz(Stream& stream, const Matrix& x) const {
  ABSL_ASSIGN_OR_RETURN(const Kernels* basic, KernelsFor(stream.device()));
  ABSL_ASSIGN_OR_RETURN(const OptimizerKernels* kernels, OptimizerKernelsFor(stream.device()));
  const View wide = sums_.First(x.view.count);
  ABSL_RETURN_IF_ERROR(basic->Convert(stream, x.view, wide));
  ABSL_RETURN_IF_ERROR(basic->SumSquares(stream, wide, 1, squares_.as<float>()));
  ABSL_RETURN_IF_ERROR(kernels->Normalize(stream, x.view, squares_.as<float>(), kSmallestNorm));

  const bool tall = x.rows > x.cols;
  const int64_t side = std::min(x.rows, x.cols);
  const Matrix s = {gram_.First(side * side), side, side};
  const Matrix t = {factor_.First(side * side), side, side};
  const auto multiply = [&](const Matrix& a, const Matrix& b) {
    return stream.Matmul({.a = a, .b = b, .out = sums_});
  };
  for (int i = 0; i < kIterations; ++i) {
    ABSL_RETURN_IF_ERROR(tall ? multiply(x.T(), x) : multiply(x, x.T()));
    ABSL_RETURN_IF_ERROR(basic->Convert(stream, sums_.First(side * side), s.view));
    ABSL_RETURN_IF_ERROR(multiply(s, s));
    ABSL_RETURN_IF_ERROR(kernels->Combine(stream, kB, s.view, kC, sums_.as<float>(), t.view));
    ABSL_RETURN_IF_ERROR(tall ? multiply(x, t.T()) : multiply(t, x));
    ABSL_RETURN_IF_ERROR(kernels->Combine(stream, kA, x.view, 1, sums_.as<float>(), x.view));
  }
  return absl::OkStatus();
}

absl::Status Orthogonalizer::Run(Stream& stream, const comm::Mesh& mesh,
                                 const std::vector<bool>& used, SliceFunction write,
                                 SliceFunction read) const {
  for (std::vector<Task> round : rounds_) {
    std::erase_if(round, [&](const Task& task) { return !used[task.param]; });
    std::vector<WholeTransfer> transfers;
    int64_t offset = 0;
    for (const auto& [param, owner] : round) {
      const ParamPlace place = layout_.PlaceOf(param);
      const int64_t own = SliceOf(place.flat, place.param, mesh.shard->rank().value()).count;
      transfers.push_back({place,
                           {0, place.param.count},
                           owner,
                           whole_.First(place.param.count),
                           slices_.Slice(offset, own)});
      offset += RoundUp(own, place.flat.alignment);
      ABSL_RETURN_IF_ERROR(write(param, transfers.back().own));
    }
    ABSL_RETURN_IF_ERROR(GatherToRoots(stream, mesh, transfers));
    for (const WholeTransfer& transfer : transfers) {
      if (transfer.root != mesh.data_rank()) continue;
      const std::vector<int64_t>& shape = transfer.place.spec.shape;
      ABSL_RETURN_IF_ERROR(RunNewtonSchulz(stream, {transfer.whole, shape[0], shape[1]}));
    }
    ABSL_RETURN_IF_ERROR(ScatterFromRoots(stream, mesh, transfers));
    for (size_t i = 0; i < round.size(); ++i) {
      ABSL_RETURN_IF_ERROR(read(round[i].param, transfers[i].own));
    }
  }
  return absl::OkStatus();
}

}  // namespace shard8::fsdp
