#include "tools/gpu_check/benchmarks.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_format.h"
#include "comm/threads/threads.h"
#include "device/cuda/cuda_device.h"
#include "device/split_mix.h"
#include "models/hugging_face/config.h"
#include "tests/support/expect.h"
#include "tools/train/options/machine.h"
#include "tools/train/step/rank_trainer.h"
#include "tools/train/step/run_plan.h"

namespace shard8::gpu_check {
namespace {

using testing::Must;

constexpr int kMicrobatches = 4;

// Drawing a billion normal values would take a core longer than the benchmark takes the GPU.
std::vector<fsdp::UnitSpec> WithRepeatingWeights(std::vector<fsdp::UnitSpec> units) {
  constexpr int64_t kPeriod = 100003;  // A prime, so that rows differ.
  for (fsdp::UnitSpec& unit : units) {
    for (fsdp::ParamSpec& param : unit.params) {
      param.init = [draw = param.init](int64_t offset, absl::Span<float> values) {
        absl::Status status = draw(offset, values.subspan(0, kPeriod));
        for (int64_t i = kPeriod; i < std::ssize(values); ++i) values[i] = values[i - kPeriod];
        return status;
      };
    }
  }
  return units;
}

train::Job LlamaJob(const Sizes& sizes, const std::string& precision) {
  train::Options options;
  options.device = "cuda";
  options.ranks = 1;
  options.seq_len = sizes.seq_len;
  options.microbatch_size = sizes.microbatch_size;
  options.global_batch = kMicrobatches * sizes.microbatch_size;
  options.lr = 1e-4;
  options.precision = precision;
  std::string text(1 << 20, ' ');
  for (size_t i = 0; i < text.size(); ++i) text[i] = static_cast<char>(SplitMix(0, i) % 128);
  return {options,
          {{sizes.llama,
            WithRepeatingWeights(models::LlamaUnits(sizes.llama, PrecisionOf(options), 0)),
            {sizes.microbatch_size, sizes.seq_len}}},
          Must(train::Dataset::Create("text", text, sizes.seq_len, sizes.llama.vocab_size))};
}

struct Speed {
  double tokens_per_s;
  std::string attention;
};

Speed SpeedOf(const train::Job& job) {
  const auto device = Must(cuda::CreateDevice());
  const auto ranks = Must(comm::threads::CreateCommunicators({device.get()}));
  const auto trainer = Must(train::RankTrainer::Create(job, *ranks[0]));
  std::array<double, 7> rates = {};
  for (int step = 0; step < std::ssize(rates); ++step) {
    const train::StepMetrics metrics = Must(trainer->Step(step));
    testing::Expect(!metrics.skipped);
    rates[step] = metrics.tokens_per_s;
  }
  std::sort(rates.begin() + 2, rates.end());  // The first two warm up.
  const models::Llama& model = trainer->model();
  return {rates[4], model.uses_cudnn() ? "cudnn" : "tiled. " + model.attention_note()};
}

}  // namespace

Sizes FitToMemory(Sizes sizes, int64_t free_bytes) {
  // The plan leaves out what CUDA takes for itself.
  const int64_t usable = free_bytes / 8 * 7;
  while (true) {
    absl::Status fits;
    for (const char* precision : {"bf16", "fp8"}) {
      fits.Update(train::CheckMemory(LlamaJob(sizes, precision), usable));
    }
    if (fits.ok()) return sizes;
    int64_t& halved =
        sizes.microbatch_size > 1 ? sizes.microbatch_size : sizes.llama.num_hidden_layers;
    if (halved == 1) Must(fits);
    halved /= 2;
  }
}

void RunBenchmarks(const Sizes& wanted, Report report) {
  MeasureLinearLayer(wanted, report);
  const Sizes sizes = FitToMemory(wanted, Must(cuda::FreeMemoryBytes(0)));
  MeasureFusedKernels(sizes, report);
  MeasureAttention(sizes, report);
  const int64_t parameters = sizes.llama.parameter_count();
  report(absl::StrFormat("Llama of %.2fB parameters, %d microbatches of %d x %d tokens",
                         1e-9 * static_cast<double>(parameters), kMicrobatches,
                         sizes.microbatch_size, sizes.seq_len),
         {{"llama",
           {{"config", nlohmann::json::parse(models::ConfigText(sizes.llama))},
            {"parameters", parameters},
            {"microbatches", kMicrobatches},
            {"microbatch_size", sizes.microbatch_size},
            {"seq_len", sizes.seq_len}}}});
  const auto [bf16, attention] = SpeedOf(LlamaJob(sizes, "bf16"));
  report(absl::StrFormat("  Attention: %s\n  BF16: %.0f tokens/s", attention, bf16),
         {{"llama_attention", attention}, {"llama_bf16_tokens_per_s", bf16}});
  train::Job job = LlamaJob(sizes, "fp8");
  const double fp8 = SpeedOf(job).tokens_per_s;
  report(absl::StrFormat("  FP8: %.0f tokens/s, %.2f times BF16's (H100 target for 1.54B, 16 x "
                         "1024: 84000)",
                         fp8, fp8 / bf16),
         {{"llama_fp8_tokens_per_s", fp8}, {"llama_fp8_over_bf16", fp8 / bf16}});
  fsdp::ParamSpec& head = models::HeadWeightOf(job.model.units);
  head.dtype = DType::kE4M3;
  head.recipe.keep_bf16 = sizes.llama.tie_word_embeddings;
  const double with_head = SpeedOf(job).tokens_per_s;
  report(absl::StrFormat("  FP8 with an FP8 head: %.0f tokens/s", with_head),
         {{"llama_fp8_head_tokens_per_s", with_head}});
}

bool MeasureLargeLlama(const Sizes& sizes, Report report) {
  Sizes large = sizes;
  large.llama = sizes.large;
  large.microbatch_size = CeilDiv(sizes.microbatch_size, 2);
  report(absl::StrFormat(
             "Llama of %.2fB parameters in FP8, %d microbatches of %d x %d tokens, recomputed",
             1e-9 * static_cast<double>(large.llama.parameter_count()), kMicrobatches,
             large.microbatch_size, large.seq_len),
         {{"7b_parameters", large.llama.parameter_count()},
          {"7b_tokens_per_step", kMicrobatches * large.microbatch_size * large.seq_len}});
  bool measured = false;
  for (const std::string way : {"narrow", "offload"}) {
    train::Job job = LlamaJob(large, "fp8");
    job.options.recompute = job.model.options.recompute = true;
    if (way == "narrow") {
      job.options.master_dtype = "bf16";
      job.options.optimizer_state = "8bit";
    } else {
      job.options.offload = "optimizer";
    }
    absl::Status fits = train::CheckMemory(job, Must(cuda::FreeMemoryBytes(0)));
    fits.Update(train::CheckHostMemory(job, train::UsableMemoryBytes()));
    if (!fits.ok()) {
      const std::string_view reason = fits.message().substr(0, fits.message().find('\n'));
      report(absl::StrFormat("  %s: %s", way, reason), {{"7b_" + way + "_skipped", reason}});
      continue;
    }
    const double rate = SpeedOf(job).tokens_per_s;
    report(absl::StrFormat("  %s: %.0f tokens/s (llmq publishes 19200 for an H100)", way, rate),
           {{"7b_" + way + "_tokens_per_s", rate}});
    measured = true;
  }
  return measured;
}

}  // namespace shard8::gpu_check
