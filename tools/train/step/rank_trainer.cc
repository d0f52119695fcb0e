#include "tools/train/step/rank_trainer.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "device/cpu/convert.h"

namespace shard8::train {
namespace {

constexpr int64_t kFlags = sizeof(StepFlags) / sizeof(float);

// Tokens, then targets.
int64_t RoundSize(const BatchOptions& options) {
  return 2 * options.microbatch_size * options.seq_len;
}

}  // namespace

fsdp::MuonOptions OptimizerOf(const Options& options) {
  fsdp::MuonOptions muon = {.adamw = {.beta1 = options.adam_beta1,
                                      .beta2 = options.adam_beta2,
                                      .epsilon = options.adam_epsilon,
                                      .clip_norm = options.clip_norm}};
  muon.adamw.groups.assign(models::kGroupCount, {.weight_decay = options.weight_decay});
  muon.adamw.groups[models::kVectorGroup].weight_decay = 0;
  if (options.optimizer == "muon") {
    muon.matrix_groups = {models::kMatrixGroup, models::kAdapterGroup};
  }
  return muon;
}

RankTrainer::Buffers::Buffers(const BatchOptions& batch, int data_ranks, BufferArena& arena)
    : tokens(arena.New(DType::kU32, CeilDiv(MicrobatchesOf(batch), data_ranks) * RoundSize(batch),
                       Purpose::kActivations)),
      losses(
          arena.New(DType::kF32, kEvaluatedSteps * MicrobatchesOf(batch) + 1, Purpose::kWorkspace)),
      flags(arena.New(DType::kF32, kFlags, Purpose::kWorkspace)) {}

absl::StatusOr<std::unique_ptr<RankTrainer>> RankTrainer::Create(const Job& job,
                                                                 comm::Communicator& ranks,
                                                                 Trace* trace,
                                                                 const absl::Status& cudnn_usable) {
  std::unique_ptr<RankTrainer> trainer(new RankTrainer(job, ranks, trace));
  ABSL_RETURN_IF_ERROR(trainer->Allocate(job, cudnn_usable));
  return trainer;
}

absl::Status RankTrainer::Allocate(const Job& job, const absl::Status& cudnn_usable) {
  const Options& options = job.options;
  Device& device = ranks_.device();
  ABSL_ASSIGN_OR_RETURN(stream_, device.CreateStream());
  ABSL_ASSIGN_OR_RETURN(
      groups_,
      comm::MeshGroups::Split(
          ranks_, {options.replicas,
                   job.model.pipeline ? std::optional(options.pipeline_ranks) : std::nullopt}));
  ABSL_RETURN_IF_ERROR(arena_.status());
  ABSL_ASSIGN_OR_RETURN(host_tokens_, device.AllocateHost(DType::kU32, buffers_.tokens.count));
  ABSL_ASSIGN_OR_RETURN(
      host_results_,
      device.AllocateHost(DType::kF32, std::max(buffers_.losses.count, vocab_size_)));
  ABSL_ASSIGN_OR_RETURN(host_flags_, device.AllocateHost(DType::kF32, kFlags));

  fsdp::Options sharding = ShardOptionsOf(options);
  sharding.trace = trace_;
  ABSL_ASSIGN_OR_RETURN(
      model_, models::Llama::Create(job.model, groups_->mesh(), *stream_, sharding, cudnn_usable));
  if (!Trains(options)) return absl::OkStatus();
  if (const fsdp::MuonOptions muon = OptimizerOf(options); muon.matrix_groups.empty()) {
    ABSL_ASSIGN_OR_RETURN(optimizer_, fsdp::AdamW::Create(model_->shards(), muon.adamw));
  } else {
    ABSL_ASSIGN_OR_RETURN(optimizer_, fsdp::Muon::Create(model_->shards(), muon));
  }
  return absl::OkStatus();
}

fsdp::ModelPart RankTrainer::Part() const {
  fsdp::ModelPart part = {&model_->shards()};
  if (optimizer_ != nullptr) part.state = optimizer_->State();
  const absl::Span<const fsdp::ParamShard> params = part.shards->params();
  for (int i = 0; job_.model.lora.has_value() && i < std::ssize(params); ++i) {
    if (!models::IsAdapter(params[i].spec->name)) part.omitted.push_back(i);
  }
  return part;
}

int64_t RankTrainer::SequenceAt(const Rows& rows, int64_t index) const {
  const int64_t position = rows.first + index;
  return rows.shuffled ? rows.data.Shuffled(position, inputs_.seed) : position;
}

absl::StatusOr<int64_t> RankTrainer::CountTargets(const Rows& rows) const {
  if (!rows.data.is_chat()) return rows.count * batch_.seq_len;
  int64_t total = 0;
  for (int64_t i = 0; i < rows.count; ++i) {
    ABSL_ASSIGN_OR_RETURN(const int64_t count, rows.data.CountTargets(SequenceAt(rows, i)));
    total += count;
  }
  return total;
}

absl::StatusOr<models::Batch> RankTrainer::Upload(int64_t round, const Rows& rows,
                                                  double loss_divisor) {
  const int64_t count = rows.count * batch_.seq_len;
  const View host = host_tokens_.view().Slice(round * RoundSize(batch_), 2 * count);
  const View staged = buffers_.tokens.Slice(round * RoundSize(batch_), 2 * count);
  for (int64_t i = 0; i < rows.count; ++i) {
    uint32_t* tokens = host.as<uint32_t>() + i * batch_.seq_len;
    ABSL_RETURN_IF_ERROR(rows.data.ReadSequence(SequenceAt(rows, i), tokens, tokens + count));
  }
  ABSL_RETURN_IF_ERROR(stream_->Copy(host, staged));
  return models::Batch{staged.First(count), staged.Slice(count, count), batch_.seq_len,
                       loss_divisor};
}

absl::Status RankTrainer::ShareLosses(View losses) {
  ABSL_ASSIGN_OR_RETURN(comm::Future sum,
                        ranks_.AllReduceInPlace(*stream_, losses, comm::ReduceOp::kSum, "losses"));
  ABSL_RETURN_IF_ERROR(sum.Wait(*stream_));
  ABSL_RETURN_IF_ERROR(stream_->Copy(losses, host_results_.view().First(losses.count)));
  return absl::OkStatus();
}

absl::StatusOr<StepMetrics> RankTrainer::TryStep(int64_t index,
                                                 absl::FunctionRef<StepFlags()> flags) {
  const View losses = buffers_.losses.First(MicrobatchesOf(batch_));
  ABSL_RETURN_IF_ERROR(stream_->Zero(losses));
  ABSL_ASSIGN_OR_RETURN(fsdp::Step step,
                        model_->shards().BeginStep(
                            {.global_microbatches = static_cast<int>(MicrobatchesOf(batch_))}));
  // The runtime takes the mean over the microbatches. With the mean count as each one's divisor,
  // every token of the step weighs the same. Each rank counts for itself, with no collective.
  const Rows all = {data_, FirstSequence(index), batch_.global_batch, inputs_.shuffle};
  ABSL_ASSIGN_OR_RETURN(const int64_t counted, CountTargets(all));
  const double divisor =
      static_cast<double>(std::max<int64_t>(counted, 1)) / static_cast<double>(losses.count);
  std::vector<models::Batch> batches;
  for (const fsdp::MicrobatchId microbatch : step.local_microbatches()) {
    const Rows own = all.Part(microbatch.value() * batch_.microbatch_size, batch_.microbatch_size);
    ABSL_ASSIGN_OR_RETURN(const models::Batch batch, Upload(std::ssize(batches), own, divisor));
    batches.push_back(batch);
  }
  ABSL_RETURN_IF_ERROR(model_->Train(step, batches, losses));
  ABSL_RETURN_IF_ERROR(ShareLosses(losses));
  *host_flags_.view().as<StepFlags>() = flags();
  ABSL_RETURN_IF_ERROR(stream_->Copy(host_flags_.view(), buffers_.flags));
  ABSL_ASSIGN_OR_RETURN(fsdp::StepResult result, step.Finish(*stream_, buffers_.flags));
  const float* host = host_results_.view().as<float>();
  return StepMetrics{
      .step = index + 1,
      .loss = std::accumulate(host, host + losses.count, 0.0) / static_cast<double>(losses.count),
      .grad_norm = result.grad_norm,
      .skipped = !result.finite,
      .fp8 = std::move(result.fp8),
      .flags = {result.sums[0], result.sums[1]},
      .counted_tokens = data_.is_chat() ? std::optional(counted) : std::nullopt};
}

double RankTrainer::elapsed_s() const {
  return earlier_s_ +
         std::chrono::duration<double>(std::chrono::steady_clock::now() - created_).count();
}

absl::Status RankTrainer::UseRecipesOf(int64_t step) {
  const int phase = job_.model.fp8.PhaseOf(step);
  if (std::exchange(phase_, phase) == phase) return absl::OkStatus();
  return model_->shards().SetRecipePhase(phase, *stream_);
}

absl::StatusOr<StepMetrics> RankTrainer::Step(int64_t index, absl::FunctionRef<StepFlags()> flags) {
  const double start = elapsed_s();
  ABSL_RETURN_IF_ERROR(UseRecipesOf(index + 1));
  if (fp8::Scaler* scaler = model_->shards().fp8_scaler(); scaler != nullptr) {
    scaler->TakeStatistics(TakesFp8Stats(job_.options, index + 1));
  }
  ABSL_ASSIGN_OR_RETURN(StepMetrics metrics, TryStep(index, flags));
  metrics.lr = LearningRate(rates_, index, batch_.steps);
  const Trace::SpanId span = trace_ ? trace_->Begin(*stream_, {"step", "optimizer"}) : 0;
  // Momentum and weight decay would move the weights even with no gradient.
  if (!metrics.counts_nothing()) {
    ABSL_RETURN_IF_ERROR(optimizer_->Step(*stream_, metrics.lr));
  }
  if (trace_ != nullptr) trace_->End(*stream_, span);
  metrics.tokens = FirstSequence(index + 1) * batch_.seq_len;
  metrics.epochs =
      static_cast<double>(FirstSequence(index + 1)) / static_cast<double>(data_.sequences());
  metrics.elapsed_s = elapsed_s();
  metrics.time = absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch());
  metrics.tokens_per_s =
      static_cast<double>(batch_.global_batch * batch_.seq_len) / (metrics.elapsed_s - start);
  return metrics;
}

absl::StatusOr<std::string> RankTrainer::ShareFp8Lines(const StepMetrics& metrics) const {
  const comm::Mesh& mesh = groups_->mesh();
  if (mesh.data_rank() != 0) return "";
  const fp8::Scaler* scaler = model_->shards().fp8_scaler();
  std::string own = scaler == nullptr ? "" : Fp8Lines(metrics, scaler->products());
  if (mesh.pipeline == nullptr) return own;
  std::string lines;
  for (int rank = 0; rank < mesh.pipeline->size(); ++rank) {
    ABSL_ASSIGN_OR_RETURN(const std::string part,
                          mesh.pipeline->BroadcastText(own, comm::Rank(rank), "FP8 statistics"));
    lines += part;
  }
  return lines;
}

absl::StatusOr<Evaluation> RankTrainer::Validate(const Dataset& data) {
  return Evaluate({data, 0, std::min(data.sequences(), EvalSequencesOf(job_.options))});
}

absl::StatusOr<Evaluation> RankTrainer::EvaluateBefore(int64_t index, int64_t sequences) {
  const int64_t end = FirstSequence(index);
  sequences = std::min({sequences, end, kEvaluatedSteps * batch_.global_batch});
  return Evaluate({data_, end - sequences, sequences, inputs_.shuffle});
}

absl::StatusOr<Evaluation> RankTrainer::Evaluate(const Rows& rows) {
  Evaluation all = {.sequences = rows.count};
  ABSL_ASSIGN_OR_RETURN(all.tokens, CountTargets(rows));
  const int64_t most = kEvaluatedSteps * batch_.global_batch;
  for (int64_t done = 0; done < rows.count; done += most) {
    ABSL_ASSIGN_OR_RETURN(const double sum,
                          SumOfLosses(rows.Part(done, std::min(most, rows.count - done))));
    all.loss += sum;
  }
  all.loss /= static_cast<double>(std::max<int64_t>(all.tokens, 1));
  return all;
}

absl::StatusOr<double> RankTrainer::SumOfLosses(const Rows& rows) {
  const int64_t size = batch_.microbatch_size;
  const int64_t batches = CeilDiv(rows.count, size);
  // A loss for each batch, and one more for ranks that only join the last round's gathers.
  const View losses = buffers_.losses.First(batches + 1);
  ABSL_RETURN_IF_ERROR(stream_->Zero(losses));
  for (int64_t first = 0; first < batches; first += groups_->mesh().data_size()) {
    const int64_t index = std::min(batches, first + groups_->mesh().data_rank());
    const Rows own =
        rows.Part(index * size, std::clamp<int64_t>(rows.count - index * size, 1, size));
    ABSL_ASSIGN_OR_RETURN(const models::Batch batch, Upload(0, own, /*loss_divisor=*/1));
    ABSL_RETURN_IF_ERROR(model_->Evaluate(batch, losses.Slice(index, 1)));
    ABSL_RETURN_IF_ERROR(ranks_.Await(*stream_));
  }
  ABSL_RETURN_IF_ERROR(ShareLosses(losses));
  ABSL_RETURN_IF_ERROR(ranks_.Await(*stream_));
  const float* host = host_results_.view().as<float>();
  return std::accumulate(host, host + batches, 0.0);
}

absl::StatusOr<std::vector<float>> RankTrainer::NextLogits(absl::Span<const uint32_t> tokens) {
  const int64_t length = std::ssize(tokens);
  std::ranges::copy(tokens, host_tokens_.view().as<uint32_t>());
  const View staged = buffers_.tokens.First(length);
  ABSL_RETURN_IF_ERROR(stream_->Copy(host_tokens_.view().First(length), staged));
  ABSL_ASSIGN_OR_RETURN(const View last, model_->LastLogits({.tokens = staged, .length = length}));
  const View host = host_results_.view().Reinterpret(last.dtype).First(vocab_size_);
  ABSL_RETURN_IF_ERROR(stream_->Copy(last, host));
  ABSL_RETURN_IF_ERROR(ranks_.Await(*stream_));
  std::vector<float> logits(vocab_size_);
  cpu::Widen(host, logits.data());
  return logits;
}

}  // namespace shard8::train
