#include "fsdp/step_summary.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include "absl/status/status_macros.h"
#include "fsdp/agreement.h"

namespace shard8::fsdp {
namespace {

// The floats that travel. Those of all ranks come first, with room for the caller's sums, and then
// those of a stage.
enum Field : uint16_t {
  kSquaredNorm,
  kRunSquares,  // A temporary of `SumSquares`.
  kNonFiniteAmax,
  kFailed,
  kHashes,
  kSums = kHashes + kHashTerms,
  kContributions = kSums + StepSummary::kMaxSums,
  kUsed,
};

absl::Status Sum(Stream& stream, comm::Communicator& ranks, View values, std::string_view label) {
  ABSL_ASSIGN_OR_RETURN(comm::Future sum,
                        ranks.AllReduceInPlace(stream, values, comm::ReduceOp::kSum, label));
  return sum.Wait(stream);
}

double TotalOf(View bins) {
  double total = 0;
  for (int bin = 0; bin < bins.count; ++bin) {
    const auto significands = static_cast<double>(bins.as<uint64_t>()[bin]);
    if (bin == kSquareBins - 1 && significands > 0) return INFINITY;
    total += std::ldexp(significands, std::max(bin, 1) - 150);
  }
  return total;
}

}  // namespace

StepSummary::StepSummary(const Layout& layout, const Options& options, const Groups& groups,
                         ShardStore& store, BufferArena& arena)
    : layout_(layout),
      groups_(groups),
      store_(store),
      fields_(arena.New(DType::kF32, kUsed + layout.param_count, Purpose::kWorkspace)),
      bins_(arena.New(DType::kU64, options.reproducible ? kSquareBins : 0, Purpose::kWorkspace)) {}

absl::Status StepSummary::Start() {
  View rest = store_.all_gradients();
  for (int unit = 0; unit < std::ssize(layout_.units); ++unit) {
    const int64_t count = layout_.units[unit].gradient_count / groups_.gather->size();
    if (count == 0) continue;
    const bool counted = groups_.CountsInNorm(unit);
    if (runs_.empty() || runs_.back().counted != counted) runs_.push_back({rest.First(0), counted});
    runs_.back().gradients.count += count;
    rest = rest.Slice(count, rest.count - count);
  }
  Device& device = groups_.gather->device();
  ABSL_ASSIGN_OR_RETURN(host_fields_, device.AllocateHost(fields_.dtype, fields_.count));
  ABSL_ASSIGN_OR_RETURN(host_bins_, device.AllocateHost(bins_.dtype, bins_.count));
  return absl::OkStatus();
}

// Divides the gradients, and writes this rank's part of the squared norm to its field, or else
// queues the exact whole for the host.
absl::Status StepSummary::SumSquares(Stream& stream, float divisor) {
  const Kernels& kernels = store_.kernels();
  if (bins_.empty()) {
    const View total = fields_.Slice(kSquaredNorm, 1), later = fields_.Slice(kRunSquares, 1);
    bool first = true;
    for (const auto& [gradients, counted] : runs_) {
      if (!counted && divisor == 1) continue;
      const bool is_total = counted && std::exchange(first, false);
      ABSL_RETURN_IF_ERROR(
          kernels.SumSquares(stream, gradients, divisor, (is_total ? total : later).as<float>()));
      if (!counted || is_total) continue;
      ABSL_RETURN_IF_ERROR(kernels.Accumulate(stream, later, /*add=*/true, total));
    }
    return absl::OkStatus();
  }
  ABSL_RETURN_IF_ERROR(stream.Zero(bins_));
  ABSL_RETURN_IF_ERROR(kernels.BinSquares(stream, store_.all_gradients(), bins_.as<uint64_t>()));
  ABSL_RETURN_IF_ERROR(Sum(stream, *groups_.gather, bins_, "the exact norm"));
  return stream.Copy(bins_, host_bins_.view());
}

absl::StatusOr<GlobalFindings> StepSummary::Share(Stream& stream, const LocalFindings& local,
                                                  View sums, float divisor) {
  float* host = host_fields_.view().as<float>();
  std::fill_n(host, kUsed, 0);
  host[kFailed] = local.failed ? 1 : 0;
  host[kContributions] = static_cast<float>(local.contributions);
  std::ranges::copy(local.used, host + kUsed);
  const auto upload = [&](int64_t first, int64_t end) {
    return stream.Copy(host_fields_.view().Slice(first, end - first),
                       fields_.Slice(first, end - first));
  };
  ABSL_RETURN_IF_ERROR(upload(0, kHashes));
  ABSL_RETURN_IF_ERROR(upload(kSums, fields_.count));
  ABSL_RETURN_IF_ERROR(stream.Copy(sums, fields_.Slice(kSums, sums.count)));
  ABSL_RETURN_IF_ERROR(SumSquares(stream, divisor));
  fp8::Scaler* scaler = store_.scaler();
  if (scaler != nullptr) {
    ABSL_RETURN_IF_ERROR(store_.fp8_weights()->Record(stream));
    ABSL_RETURN_IF_ERROR(scaler->Update(stream, *groups_.amax));
    ABSL_RETURN_IF_ERROR(stream.Copy(scaler->non_finite(), fields_.Slice(kNonFiniteAmax, 1)));
  }
  if (groups_.staged) {
    ABSL_RETURN_IF_ERROR(Sum(stream, *groups_.amax,
                             fields_.Slice(kContributions, fields_.count - kContributions),
                             "the end of a stage's step"));
  }
  // Only now do the hashes cover all the step's collectives.
  const absl::Span<float> hashes(host + kHashes, kHashTerms);
  WriteHashTerms(groups_, divisor, hashes);
  ABSL_RETURN_IF_ERROR(upload(kHashes, kSums));
  ABSL_RETURN_IF_ERROR(Sum(stream, *groups_.norm,
                           groups_.staged ? fields_.First(kContributions) : fields_,
                           "the end of a step"));
  ABSL_RETURN_IF_ERROR(stream.Copy(fields_, host_fields_.view()));
  ABSL_RETURN_IF_ERROR(groups_.norm->Await(stream));
  if (std::ranges::count(hashes, 0.0F) != kHashTerms) return ExplainMismatch(groups_);

  GlobalFindings global = {.failed_ranks = static_cast<int>(host[kFailed])};
  StepResult& result = global.result;
  result.grad_norm = static_cast<float>(std::sqrt(host[kSquaredNorm] + TotalOf(host_bins_.view())));
  result.finite = std::isfinite(result.grad_norm) && host[kNonFiniteAmax] == 0;
  result.contributions = static_cast<int>(host[kContributions]);
  result.used.assign(host + kUsed, host + fields_.count);
  result.sums.assign(host + kSums, host + kSums + sums.count);
  if (scaler != nullptr) {
    ABSL_ASSIGN_OR_RETURN(result.fp8, scaler->FinishUpdate());
    store_.NoteScales(result.fp8);
  }
  return global;
}

}  // namespace shard8::fsdp
