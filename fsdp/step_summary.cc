#include "fsdp/step_summary.h"

#include <algorithm>
#include <array>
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
  // Of the gradients that are the same in a tensor group. Each of its ranks adds its copy, so that
  // an infinity in any copy skips the step.
  kRepeatedSquares,
  kRunSquares,  // A temporary of `SumSquares`.
  kNonFiniteAmax,
  kFailed,
  kDivisor,
  kHasDivisor,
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
      options_(options),
      groups_(groups),
      store_(store),
      fields_(arena.New(DType::kF32, kUsed + layout.param_count, Purpose::kWorkspace)),
      bins_(arena.New(DType::kU64, options.reproducible ? kSquareBins : 0, Purpose::kWorkspace)),
      device_terms_(arena.New(DType::kF32, 1, Purpose::kWorkspace)) {}

absl::Status StepSummary::Start() {
  std::vector<Run> runs;
  for (const GradientRun& own : store_.GradientRuns()) {
    const UnitLayout& unit = layout_.units[own.unit];
    Run& run = runs.emplace_back(own.gradients, unit.sharding);
    const auto counts_elsewhere = [&](const SharedUnit& shared) {
      return shared.unit.value() == own.unit && shared.holders->rank() != comm::Rank(0);
    };
    if (groups_.IsFirstReplica(unit) &&
        std::ranges::none_of(options_.shared_units, counts_elsewhere)) {
      run.field = own.kind == GradientRun::Kind::kOwn ? kSquaredNorm : kRepeatedSquares;
    }
  }
  runs_ = Joined(runs, [](const Run& run) { return std::pair(run.sharding, run.field); });
  Device& device = groups_.device();
  ABSL_ASSIGN_OR_RETURN(host_fields_, device.AllocateHost(fields_.dtype, fields_.count));
  ABSL_ASSIGN_OR_RETURN(host_bins_, device.AllocateHost(bins_.dtype, bins_.count));
  return absl::OkStatus();
}

void StepSummary::Begin(float divisor) {
  divisor_ = divisor;
  host_terms_.reset();
  has_device_terms_ = false;
}

absl::Status StepSummary::AddToDivisor(float term) {
  if (options_.reproducible && term != std::trunc(term)) {
    return absl::InvalidArgumentError(
        "reproducible mode needs whole numbers as terms of the divisor, whose sum is exact");
  }
  host_terms_ = host_terms_.value_or(0) + term;
  return absl::OkStatus();
}

absl::Status StepSummary::AddToDivisor(Stream& stream, View term) {
  if (term.dtype != DType::kF32 || term.count != 1 || !IsValid(term)) {
    return absl::InvalidArgumentError("a term of the divisor is one fp32 value in device memory");
  }
  ABSL_RETURN_IF_ERROR(terms_.Guard(stream));
  ABSL_RETURN_IF_ERROR(store_.kernels().Accumulate(
      stream, term, std::exchange(has_device_terms_, true), device_terms_));
  return terms_.Mark(stream);
}

// Divides the gradients, and writes this rank's parts of the squared norm to their fields, or else
// queues the exact whole for the host.
absl::Status StepSummary::SumSquares(Stream& stream, const LateDivisors& divisors) {
  const Kernels& kernels = store_.kernels();
  if (bins_.empty()) {
    std::array<bool, kRunSquares> written = {};
    const View later = fields_.Slice(kRunSquares, 1);
    for (const auto& [gradients, sharding, field] : runs_) {
      if (!field.has_value() && divisors[sharding] == 1) continue;
      const View total = field.has_value() ? fields_.Slice(*field, 1) : later;
      const bool adds = field.has_value() && std::exchange(written[*field], true);
      ABSL_RETURN_IF_ERROR(kernels.SumSquares(stream, gradients, divisors[sharding],
                                              (adds ? later : total).as<float>()));
      ABSL_RETURN_IF_ERROR(adds ? kernels.Accumulate(stream, later, /*add=*/true, total)
                                : absl::OkStatus());
    }
    return absl::OkStatus();
  }
  ABSL_RETURN_IF_ERROR(stream.Zero(bins_));
  ABSL_RETURN_IF_ERROR(kernels.BinSquares(stream, store_.all_gradients(), bins_.as<uint64_t>()));
  ABSL_RETURN_IF_ERROR(Sum(stream, *groups_.mesh.shard, bins_, "the exact norm"));
  return stream.Copy(bins_, host_bins_.view());
}

absl::Status StepSummary::Upload(Stream& stream, int64_t first, int64_t end) {
  return stream.Copy(host_fields_.view().Slice(first, end - first),
                     fields_.Slice(first, end - first));
}

absl::Status StepSummary::WriteLocalFields(Stream& stream, const LocalFindings& local, View sums) {
  // The ranks of a tensor group share their microbatches, so the first speaks for them.
  const bool speaks = layout_.mesh.tensor_rank == 0;
  float* host = host_fields_.view().as<float>();
  std::fill_n(host, kUsed, 0);
  host[kFailed] = local.failed ? 1 : 0;
  host[kHasDivisor] = host_terms_.has_value() || has_device_terms_ ? 1 : 0;
  if (speaks) {
    host[kDivisor] = static_cast<float>(host_terms_.value_or(0));
    host[kContributions] = static_cast<float>(local.contributions);
  }
  std::ranges::copy(local.used, host + kUsed);
  ABSL_RETURN_IF_ERROR(Upload(stream, 0, kHashes));
  ABSL_RETURN_IF_ERROR(Upload(stream, kSums, fields_.count));
  ABSL_RETURN_IF_ERROR(stream.Copy(sums, fields_.Slice(kSums, sums.count)));
  if (!has_device_terms_) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(terms_.Guard(stream));
  return speaks ? store_.kernels().Accumulate(stream, device_terms_, /*add=*/true,
                                              fields_.Slice(kDivisor, 1))
                : absl::OkStatus();
}

absl::StatusOr<GlobalFindings> StepSummary::Share(Stream& stream, const LocalFindings& local,
                                                  View sums, const LateDivisors& divisors) {
  const comm::Mesh& mesh = groups_.mesh;
  float* host = host_fields_.view().as<float>();
  ABSL_RETURN_IF_ERROR(WriteLocalFields(stream, local, sums));
  ABSL_RETURN_IF_ERROR(SumSquares(stream, divisors));
  fp8::Scaler* scaler = store_.scaler();
  if (scaler != nullptr) {
    ABSL_RETURN_IF_ERROR(store_.fp8_weights()->Record(stream));
    ABSL_RETURN_IF_ERROR(scaler->Update(stream, *mesh.stage));
    ABSL_RETURN_IF_ERROR(stream.Copy(scaler->non_finite(), fields_.Slice(kNonFiniteAmax, 1)));
  }
  if (groups_.staged) {
    ABSL_RETURN_IF_ERROR(Sum(stream, *mesh.stage,
                             fields_.Slice(kContributions, fields_.count - kContributions),
                             "the end of a stage's step"));
  }
  // Only now do the hashes cover all the step's collectives.
  const absl::Span<float> hashes(host + kHashes, kHashTerms);
  WriteHashTerms(groups_, {divisors[kDense], divisor_, static_cast<float>(host_terms_.value_or(0))},
                 hashes);
  ABSL_RETURN_IF_ERROR(Upload(stream, kHashes, kSums));
  ABSL_RETURN_IF_ERROR(Sum(stream, *mesh.world,
                           groups_.staged ? fields_.First(kContributions) : fields_,
                           "the end of a step"));
  ABSL_RETURN_IF_ERROR(stream.Copy(fields_, host_fields_.view()));
  ABSL_RETURN_IF_ERROR(mesh.world->Await(stream));
  if (std::ranges::count(hashes, 0.0F) != kHashTerms) return ExplainMismatch(groups_);

  GlobalFindings global = {.failed_ranks = static_cast<int>(host[kFailed])};
  StepResult& result = global.result;
  if (host[kHasDivisor] > 0) global.divisor = host[kDivisor];
  const double repeated = double{host[kRepeatedSquares]} / mesh.tensor_size();
  result.grad_norm =
      static_cast<float>(std::sqrt(host[kSquaredNorm] + repeated + TotalOf(host_bins_.view())));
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
