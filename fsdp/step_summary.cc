#include "fsdp/step_summary.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "absl/status/status_macros.h"
#include "fsdp/agreement.h"

namespace shard8::fsdp {
namespace {

// The floats that travel. The use flags are followed by the caller's sums.
enum Field : uint8_t {
  kSquaredNorm,
  kNonFiniteAmax,
  kFailed,
  kContributions,
  kHashes,
  kUsed = kHashes + kHashTerms
};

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

absl::StatusOr<StepSummary> StepSummary::Create(Device& device, int params, bool exact_norm) {
  const int count = kUsed + params + kMaxSums;
  StepSummary summary;
  ABSL_ASSIGN_OR_RETURN(summary.on_device_,
                        device.Allocate(DType::kF32, count, Purpose::kWorkspace));
  ABSL_ASSIGN_OR_RETURN(summary.on_host_, device.AllocateHost(DType::kF32, count));
  const int bins = exact_norm ? kSquareBins : 0;
  ABSL_ASSIGN_OR_RETURN(summary.bins_, device.Allocate(DType::kU64, bins, Purpose::kWorkspace));
  ABSL_ASSIGN_OR_RETURN(summary.host_bins_, device.AllocateHost(DType::kU64, bins));
  return summary;
}

// Writes this rank's part of the squared norm to `sum`, or else queues the exact whole for the
// host.
absl::Status StepSummary::SumSquares(Stream& stream, const comm::Mesh& mesh,
                                     const ShardStore& store, float* sum) {
  const View bins = bins_.view();
  if (bins.empty()) {
    const bool counts = mesh.replicate == nullptr || mesh.replicate->rank() == comm::Rank(0);
    return counts ? store.kernels().SumSquares(stream, store.all_gradients(), sum)
                  : absl::OkStatus();
  }
  ABSL_RETURN_IF_ERROR(stream.Zero(bins));
  ABSL_RETURN_IF_ERROR(
      store.kernels().BinSquares(stream, store.all_gradients(), bins.as<uint64_t>()));
  ABSL_ASSIGN_OR_RETURN(
      comm::Future whole,
      mesh.shard->AllReduceInPlace(stream, bins, comm::ReduceOp::kSum, "the exact norm"));
  ABSL_RETURN_IF_ERROR(whole.Wait(stream));
  return stream.Copy(bins, host_bins_.view());
}

absl::StatusOr<GlobalFindings> StepSummary::Share(Stream& stream, const comm::Mesh& mesh,
                                                  ShardStore& store, const LocalFindings& local,
                                                  View sums) {
  comm::Communicator& ranks = *mesh.all;
  const int64_t first_sum = kUsed + std::ssize(local.used);
  const View fields = on_device_.view().First(first_sum + sums.count);
  float* host = on_host_.view().as<float>();
  host[kSquaredNorm] = host[kNonFiniteAmax] = 0;
  host[kFailed] = local.failed ? 1 : 0;
  host[kContributions] = static_cast<float>(local.contributions);
  std::ranges::copy(local.used, host + kUsed);
  ABSL_RETURN_IF_ERROR(stream.Copy(on_host_.view().First(kHashes), fields.First(kHashes)));
  ABSL_RETURN_IF_ERROR(stream.Copy(sums, fields.Slice(first_sum, sums.count)));
  ABSL_RETURN_IF_ERROR(SumSquares(stream, mesh, store, fields.as<float>() + kSquaredNorm));
  fp8::Scaler* scaler = store.scaler();
  if (scaler != nullptr) {
    ABSL_RETURN_IF_ERROR(store.fp8_weights()->Record(stream));
    ABSL_RETURN_IF_ERROR(scaler->Update(stream, ranks));
    ABSL_RETURN_IF_ERROR(stream.Copy(scaler->non_finite(), fields.Slice(kNonFiniteAmax, 1)));
  }
  // Only now do the hashes cover all the step's collectives.
  const absl::Span<float> hashes(host + kHashes, kHashTerms);
  WriteHashTerms(mesh, hashes);
  ABSL_RETURN_IF_ERROR(stream.Copy(on_host_.view().Slice(kHashes, first_sum - kHashes),
                                   fields.Slice(kHashes, first_sum - kHashes)));
  ABSL_ASSIGN_OR_RETURN(
      comm::Future shared,
      ranks.AllReduceInPlace(stream, fields, comm::ReduceOp::kSum, "the end of a step"));
  ABSL_RETURN_IF_ERROR(shared.Wait(stream));
  ABSL_RETURN_IF_ERROR(stream.Copy(fields, on_host_.view().First(fields.count)));
  ABSL_RETURN_IF_ERROR(ranks.Await(stream));
  if (std::ranges::count(hashes, 0.0F) != kHashTerms) return ExplainMismatch(mesh);

  GlobalFindings global = {.failed_ranks = static_cast<int>(host[kFailed])};
  StepResult& result = global.result;
  result.grad_norm = static_cast<float>(std::sqrt(host[kSquaredNorm] + TotalOf(host_bins_.view())));
  result.finite = std::isfinite(result.grad_norm) && host[kNonFiniteAmax] == 0;
  result.contributions = static_cast<int>(host[kContributions]);
  result.used.assign(host + kUsed, host + first_sum);
  result.sums.assign(host + first_sum, host + fields.count);
  if (scaler != nullptr) {
    ABSL_ASSIGN_OR_RETURN(result.fp8, scaler->FinishUpdate());
  }
  return global;
}

}  // namespace shard8::fsdp
