#include "fsdp/optim/orthogonalizer.h"

#include <functional>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "fsdp/kernels.h"
#include "fsdp/optim/kernels.h"

namespace shard8::fsdp {
namespace {

// PyTorch's iteration: S = X X', T = b S + c S S, and X = a X + T X.
constexpr int kIterations = 5;
constexpr float kA = 3.4445F, kB = -4.775F, kC = 2.0315F;
constexpr float kSmallestNorm = 1e-7F;

// The dimension that S sums over: the one that is cut, so that the parts' S add up to the whole's,
// or else the longer one, so that S is small.
int SummedDim(const ParamPlace& matrix) {
  if (matrix.param.parts > 1) return matrix.spec.tensor_dim.value_or(0);
  return matrix.spec.shape[0] > matrix.spec.shape[1] ? 0 : 1;
}

int64_t SideOf(const ParamPlace& matrix) { return matrix.spec.shape[1 - SummedDim(matrix)]; }

// The multiply-adds of an iteration.
double CostOf(const ParamPlace& matrix) {
  const auto side = static_cast<double>(SideOf(matrix));
  return side * (2 * static_cast<double>(matrix.param.count) + side * side);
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

void Orthogonalizer::AddRounds(Sharding sharding, absl::Span<const int> matrix_groups) {
  std::vector<int> matrices;
  int64_t bytes = 0;
  for (int param = 0; param < layout_.param_count && !matrix_groups.empty(); ++param) {
    const ParamPlace place = layout_.PlaceOf(param);
    const UnitLayout& unit = layout_.units[place.unit];
    if (!unit.held || unit.sharding != sharding || !TakesMuon(place.spec, matrix_groups)) continue;
    matrices.push_back(param);
    bytes += place.param.count * SizeOf(DType::kBF16);
  }
  if (matrices.empty()) return;
  std::ranges::stable_sort(matrices, std::greater(),
                           [&](int param) { return CostOf(layout_.PlaceOf(param)); });
  const int ranks = layout_.mesh.holders(sharding);
  for (int i = 0; i < std::ssize(matrices); ++i) {
    const int turn = i % ranks;
    if (turn == 0) rounds_.push_back({sharding});
    // Every other round starts from the last rank, which evens out the ranks' totals.
    rounds_.back().tasks.push_back({matrices[i], i / ranks % 2 == 0 ? turn : ranks - 1 - turn});
  }
  // A matrix goes to its owner and back, but for the owner's own shard, and then to other replicas.
  const int shards = layout_.mesh.shards[sharding];
  sent_bytes_ += 2 * (bytes - bytes / shards) / ranks + bytes / ranks * (ranks / shards - 1);
}

Orthogonalizer::Orthogonalizer(const Layout& layout, absl::Span<const int> matrix_groups,
                               BufferArena& arena)
    : layout_(layout) {
  for (const Sharding sharding : kShardings) AddRounds(sharding, matrix_groups);
  int64_t slices = 0, whole = 0, side = 0;
  for (const Round& round : rounds_) {
    std::vector<int> params;
    params.reserve(round.tasks.size());
    for (const Task& task : round.tasks) {
      const ParamPlace place = layout.PlaceOf(task.param);
      params.push_back(task.param);
      whole = std::max(whole, place.param.count);
      side = std::max(side, SideOf(place));
    }
    slices = std::max(slices, layout.RoomForSlices(params));
  }
  const auto take = [&](DType dtype, int64_t count) {
    return arena.New(dtype, count, Purpose::kWorkspace);
  };
  slices_ = take(DType::kBF16, slices);
  whole_ = take(DType::kBF16, whole);
  gram_ = take(DType::kBF16, side * side);
  factor_ = take(DType::kBF16, side * side);
  sums_ = take(DType::kF32, std::max(whole, side * side));
  squares_ = take(DType::kF32, rounds_.empty() ? 0 : 1);
}

// Where S sums over the rows, all products are transposed.
absl::Status Orthogonalizer::RunNewtonSchulz(Stream& stream, const WholeTransfer& matrix,
                                             comm::Communicator* tensor) const {
  const std::vector<int64_t> shape = matrix.place.PartShape();
  const Matrix x = {matrix.whole, shape[0], shape[1]};
  const auto add_parts = [&](View values) -> absl::Status {
    if (matrix.place.param.parts == 1) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(
        comm::Future sum,
        tensor->AllReduceInPlace(stream, values, comm::ReduceOp::kSum, matrix.place.spec.name));
    return sum.Wait(stream);
  };
  ABSL_ASSIGN_OR_RETURN(const Kernels* basic, KernelsFor(stream.device()));
  ABSL_ASSIGN_OR_RETURN(const OptimizerKernels* kernels, OptimizerKernelsFor(stream.device()));
  const View wide = sums_.First(x.view.count);
  ABSL_RETURN_IF_ERROR(basic->Convert(stream, x.view, wide));
  ABSL_RETURN_IF_ERROR(basic->SumSquares(stream, wide, 1, squares_.as<float>()));
  ABSL_RETURN_IF_ERROR(add_parts(squares_));
  ABSL_RETURN_IF_ERROR(kernels->Normalize(stream, x.view, squares_.as<float>(), kSmallestNorm));

  const bool tall = SummedDim(matrix.place) == 0;
  const int64_t side = SideOf(matrix.place);
  const Matrix s = {gram_.First(side * side), side, side};
  const Matrix t = {factor_.First(side * side), side, side};
  const auto multiply = [&](const Matrix& a, const Matrix& b) {
    return stream.Matmul({.a = a, .b = b, .out = sums_});
  };
  for (int i = 0; i < kIterations; ++i) {
    ABSL_RETURN_IF_ERROR(tall ? multiply(x.T(), x) : multiply(x, x.T()));
    ABSL_RETURN_IF_ERROR(add_parts(sums_.First(side * side)));
    ABSL_RETURN_IF_ERROR(basic->Convert(stream, sums_.First(side * side), s.view));
    ABSL_RETURN_IF_ERROR(multiply(s, s));
    ABSL_RETURN_IF_ERROR(kernels->Combine(stream, kB, s.view, kC, sums_.as<float>(), t.view));
    ABSL_RETURN_IF_ERROR(tall ? multiply(x, t.T()) : multiply(t, x));
    ABSL_RETURN_IF_ERROR(kernels->Combine(stream, kA, x.view, 1, sums_.as<float>(), x.view));
  }
  return absl::OkStatus();
}

absl::Status Orthogonalizer::Run(Stream& stream, const Groups& groups,
                                 const std::vector<bool>& used, SliceFunction write,
                                 SliceFunction read) const {
  for (const Round& all : rounds_) {
    const comm::Mesh& mesh = groups.shardings[all.sharding];
    std::vector<Task> round = all.tasks;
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
      ABSL_RETURN_IF_ERROR(RunNewtonSchulz(stream, transfer, mesh.tensor));
    }
    ABSL_RETURN_IF_ERROR(ScatterFromRoots(stream, mesh, transfers));
    for (size_t i = 0; i < round.size(); ++i) {
      ABSL_RETURN_IF_ERROR(read(round[i].param, transfers[i].own));
    }
  }
  return absl::OkStatus();
}

}  // namespace shard8::fsdp
