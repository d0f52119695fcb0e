#include <algorithm>
#include <array>

#include "absl/strings/str_format.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "device/scratch.h"
#include "models/hugging_face/export.h"
#include "tests/support/back_end.h"
#include "tests/support/bench.h"
#include "tests/train/run.h"
#include "tools/train/step/rank_trainer.h"
#include "tools/train/step/run_plan.h"

namespace shard8::testing {
namespace {

constexpr std::string_view kLlama70b = R"({"vocab_size": 128256, "hidden_size": 8192,
    "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64,
    "num_key_value_heads": 8})";

int64_t BytesSent(const comm::Mesh& mesh) {
  int64_t bytes = 0;
  for (const comm::Communicator* group : mesh.groups()) bytes += group->traffic().bytes_sent;
  return bytes;
}

// Does all that a run does with device memory. Returns what the rank holds before the export, with
// the peak at the end.
MemoryStats Exercise(const train::Job& job, train::RankTrainer& trainer, Rank& rank,
                     const TempFolder& out) {
  const auto checkpointer = Must(fsdp::Checkpointer::Create(rank.ranks(), {.folder = out.path()}));
  if (Trains(job.options)) Must(trainer.Step(1));
  Must(trainer.EvaluateBefore(2, 1));
  Must(trainer.NextLogits({1, 2, 3}));
  Must(rank.ranks().BroadcastText(std::string(100'000, 'x'), comm::Rank(0)));
  MemoryStats memory = rank.device().memory_stats();
  if (job.options.export_model) {
    Must(models::ExportModel(trainer.stream(), *trainer.Part().shards, {}, out.path() / "model"));
  }
  memory.peak_bytes = rank.device().memory_stats().peak_bytes;
  return memory;
}

void ExpectBytes(int64_t planned, int64_t measured, Where where = Where::current()) {
  if (planned != measured) {
    Fail(absl::StrFormat("planned %d bytes, but measured %d", planned, measured), where);
  }
}

TEST_CASE("A plan equals every rank's peak and each purpose's share, and matches the bytes sent") {
  const TempFolder folder;
  const int variant = GENERATE(range(0, 10));
  train::Options options = FixtureOptions("even");
  options.model = folder.Write("config.json",
                               R"({"vocab_size": 128, "hidden_size": 64, "intermediate_size": 160,
                         "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2,
                         "tie_word_embeddings": )" +
                                   std::string(variant % 2 == 1 ? "true}" : "false}"));
  options.precision = std::vector<std::string>{"fp32", "bf16", "fp8"}[variant % 3];
  if (variant >= 5) {
    options.precision = "fp8";
    // blockwise, mxfp8, the mix, nvfp4 and phases.
    nlohmann::json config = Fp8Configs()[std::array{3, 4, 8, 5, 7}[variant - 5]];
    config["head"] = "fp8";
    options.fp8_config = Fp8Options("even", folder, config).fp8_config;
  }
  options.seq_len = back_end::IsSlow() ? 12 : 40;
  options.ranks = 2;
  options.global_batch = 3;
  options.reshard_after_forward = variant != 1;
  options.recompute = options.reproducible = variant == 2 || variant == 7;
  options.replicas = variant == 3 ? 2 : 1;
  options.freeze = variant == 4 ? R"(embed|layers\.0|mlp)" : "";
  options.fp8_stats = variant == 2;
  options.export_model = variant == 1;
  if (variant == 0 || variant == 6) options.reduce = "once_per_step";
  if (variant == 5 || variant == 6) options.reduce_dtype = "bf16";
  CAPTURE(variant);
  const train::RunPlan plan = Must(train::PlanRun(options, back_end::IsMpi()));
  const train::Job job = Must(train::Job::Load(options));
  OnRanks(options.ranks, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    const int64_t step = variant == 9 ? 2 : 0;  // The bytes are those of the phase in BF16.
    Must(trainer->UseRecipesOf(step + 1));
    const int64_t earlier_bytes = step == 0 ? 0 : BytesSent(trainer->shards().mesh());
    Must(trainer->Step(step));
    // The plan leaves out the small all-reduces at the end of a step.
    ExpectClose({static_cast<float>(plan.wire_bytes())},
                {static_cast<float>(BytesSent(trainer->shards().mesh()) - earlier_bytes)}, 0.01);
    const MemoryStats memory = Exercise(job, *trainer, rank, folder);
    ExpectBytes(plan.memory_bytes(), memory.peak_bytes);
    for (int purpose = 0; purpose < kPurposeCount; ++purpose) {
      if (options.export_model && purpose == static_cast<int>(Purpose::kWorkspace)) continue;
      ExpectBytes(plan.rank.memory_bytes[purpose], memory.bytes_by_purpose[purpose]);
    }
  });
}

TEST_CASE("A plan equals the peak of each family, of LoRA with its export, and of an evaluation") {
  const std::string name = GENERATE("qwen2", "qwen3", "smollm3");
  CAPTURE(name);
  const TempFolder folder;
  train::Options options = FixtureOptions(name);
  // In FP8 a plan also has the result of the amaxes' all-reduce, which no evaluation makes.
  options.precision = name == "smollm3" ? "bf16" : "fp8";
  options.lora_rank = name == "qwen2" ? 8 : 0;
  options.export_model = name == "qwen2";
  options.eval_only = name == "smollm3";
  const train::RunPlan plan = Must(train::PlanRun(options, back_end::IsMpi()));
  const train::Job job = Must(train::Job::Load(options));
  OnRanks(options.ranks, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    ExpectBytes(plan.memory_bytes(), Exercise(job, *trainer, rank, folder).peak_bytes);
  });
}

TEST_CASE("A plan equals the device's and the host's memory under each of the optimizer's flags") {
  const size_t mode = GENERATE(range<size_t>(0, OptimizerModes({}).size()));
  CAPTURE(mode);
  const TempFolder folder;
  train::Options options = FixtureOptions(mode % 2 == 0 ? "frozen" : "odd");
  static_cast<train::OptimizerOptions&>(options) = OptimizerModes(options)[mode];
  options.precision = mode == 4 ? "fp32" : "fp8";
  options.ranks = 3;
  options.seq_len = 8;
  options.export_model = mode == 6;
  options.attention = "tiled";  // cuDNN refuses the odd model, which then needs less than its plan.
  const train::RunPlan plan = Must(train::PlanRun(options, back_end::IsMpi()));
  const train::Job job = Must(train::Job::Load(options));
  CHECK((plan.host_memory_bytes() > 0) == (options.offload != "none"));
  OnRanks(options.ranks, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    const MemoryStats memory = Exercise(job, *trainer, rank, folder);
    ExpectBytes(plan.memory_bytes(), memory.peak_bytes);
    for (const Purpose purpose :
         {Purpose::kMasterWeights, Purpose::kOptimizerState, Purpose::kCastShards}) {
      const auto i = static_cast<int>(purpose);
      ExpectBytes(plan.rank.memory_bytes[i], memory.bytes_by_purpose[i]);
      ExpectBytes(plan.rank.host_memory_bytes[i],
                  rank.device().host_memory_stats().bytes_by_purpose[i]);
    }
  });
}

TEST_CASE("A plan holds whichever kernel needs the most scratch") {
  struct Case {
    int vocab, hidden, intermediate, seq_len;
    const char* recipe;
  };
  // On a CPU: the loss, and attention. On a GPU: padded products, decoded ones, and casts by rows.
  // The loss takes a float for each logit. Attention takes 416 for each key, on one of 3 threads.
  constexpr int64_t kProduct = GemmScratch::FloatsFor(DType::kBF16);
  const std::vector<Case> cases = back_end::DeviceFlag() == "cpu"
                                      ? std::vector<Case>{{kProduct + 1, 16, 16, 4, "delayed"},
                                                          {128, 64, 16, kProduct / 128, "delayed"}}
                                      : std::vector<Case>{{128, 16, 2048, 5, "blockwise"},
                                                          {128, 32, 1024, 5, "mxfp8"},
                                                          {128, 16, 8448, 3, "rowwise"}};
  const auto [vocab, hidden, intermediate, seq_len, recipe] = GENERATE_COPY(from_range(cases));
  back_end::RepeatForEachVariant();
  const TempFolder folder;
  train::Options options = Fp8Options("even", folder, {{"recipe", recipe}});
  options.threads = 3;  // The most that a variant has.
  options.model = folder.Write("config.json", nlohmann::json({{"vocab_size", vocab},
                                                              {"hidden_size", hidden},
                                                              {"intermediate_size", intermediate},
                                                              {"num_hidden_layers", 1},
                                                              {"num_attention_heads", 1}})
                                                  .dump());
  options.seq_len = seq_len;
  options.ranks = options.microbatch_size = options.global_batch = 1;
  CAPTURE(vocab, seq_len, recipe);
  const train::Job job = Must(train::Job::Load(options));
  OnRanks(1, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    ExpectBytes(Must(train::PlanRun(options)).memory_bytes(),
                Exercise(job, *trainer, rank, folder).peak_bytes);
  });
}

TEST_CASE("The plan of a pipeline equals the peak of its largest rank") {
  const auto [schedule, recompute] = GENERATE(
      std::pair("gpipe", true), std::pair("interleaved", false), std::pair("zero_bubble", false));
  const TempFolder folder;
  train::Options options = Fp8Options("tied", folder, nlohmann::json::object());
  options.schedule = schedule;
  options.recompute = options.export_model = recompute;
  options.ranks = 4;
  options.pipeline_ranks = 2;
  options.seq_len = 8;
  options.global_batch = 6;
  const train::Job job = Must(train::Job::Load(options));
  OnRanks(options.ranks, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    const View peak =
        rank.PutRaw<int64_t>({Exercise(job, *trainer, rank, folder).peak_bytes}, DType::kU64);
    Must(rank.Complete(rank.ranks().AllReduceInPlace(rank.stream(), peak, comm::ReduceOp::kMax)));
    ExpectBytes(Must(train::PlanRun(options, back_end::IsMpi())).memory_bytes(),
                rank.GetRaw<int64_t>(peak)[0]);
  });
}

TEST_CASE("A pipeline that reduces every microbatch allocates and sends what its plan says") {
  const TempFolder folder;
  const std::string vee = folder.Write("vee.csv", kVee);
  const int variant = GENERATE(range(0, 6));
  if (kSanitized && variant != 1 && variant != 4) return;  // Frozen layers, and the V.
  CAPTURE(variant);
  train::Options options = Fp8Options("even", folder, nlohmann::json::object());
  nlohmann::json config = nlohmann::json::parse(ReadFile(options.model + "/config.json"));
  config["num_hidden_layers"] = 6;
  config["tie_word_embeddings"] = variant % 2 == 0;
  options.model = folder.Write("config.json", config.dump());
  options.schedule =
      std::vector<std::string>{"1f1b", "gpipe", "interleaved", "zero_bubble", vee, "1f1b"}[variant];
  options.freeze = variant == 1 ? R"(embed|layers\.0)" : "";
  options.recompute = variant == 0;
  options.reshard_after_forward = variant != 5;
  options.reduce = "every_microbatch";
  options.ranks = 4;
  options.pipeline_ranks = 2;
  options.seq_len = 8;
  options.microbatch_size = 1;
  options.global_batch = 4;
  const train::RunPlan plan = Must(train::PlanRun(options, back_end::IsMpi()));
  const train::Job job = Must(train::Job::Load(options));
  OnRanks(options.ranks, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    Must(trainer->Step(0));
    int64_t gathered = 0, reduced = 0, sent = 0;
    for (const comm::Operation& operation : rank.ranks().RecentOperations()) {
      const int64_t bytes = operation.count * SizeOf(operation.dtype.value_or(DType::kU8));
      if (operation.name == "all-gather") gathered += bytes;
      if (operation.name.starts_with("reduce-scatter")) reduced += bytes / 2;
      if (operation.name.starts_with("send")) sent += bytes;
    }
    const int64_t own = Exercise(job, *trainer, rank, folder).peak_bytes;
    const View peak = rank.PutRaw<int64_t>({own}, DType::kU64);
    Must(rank.Complete(rank.ranks().AllReduceInPlace(rank.stream(), peak, comm::ReduceOp::kMax)));
    ExpectBytes(plan.memory_bytes(), rank.GetRaw<int64_t>(peak)[0]);
    if (own != plan.memory_bytes()) return;  // The plan is that of the largest rank.
    ExpectBytes(plan.rank.gather_bytes, gathered);
    ExpectBytes(plan.rank.reduce_bytes, reduced);
    ExpectBytes(plan.stage_bytes, sent);
  });
}

TEST_CASE("Llama 3 70B on 8 x 8 GPUs needs at most 64 GiB if the pipeline reduces every microbatch",
          "[unsanitized]") {
  const TempFolder folder;
  train::Options options;
  options.model = folder.Write("config.json", kLlama70b);
  options.device = "cuda";
  options.ranks = 64;
  options.pipeline_ranks = 8;
  options.seq_len = 8192;
  options.microbatch_size = 1;
  options.global_batch = 128;
  options.recompute = true;
  const train::RunPlan by_default = Must(train::PlanRun(options));
  options.reduce = "once_per_step";
  CHECK(train::AsJson(Must(train::PlanRun(options))) == train::AsJson(by_default));
  options.reduce = "every_microbatch";
  const train::RunPlan plan = Must(train::PlanRun(options));
  CHECK(by_default.memory_bytes() > int64_t{80} << 30);
  CHECK(plan.memory_bytes() <= int64_t{64} << 30);
  constexpr auto kGathered = static_cast<int>(Purpose::kGatheredWeights);
  CHECK(plan.rank.memory_bytes[kGathered] < by_default.rank.memory_bytes[kGathered] / 3);
}

TEST_CASE("A job is refused with its plan's figures just when it would not fit") {
  train::Options options = FixtureOptions("even");
  options.ranks = 1;
  const train::Job job = Must(train::Job::Load(options));
  const TempFolder folder;
  OnRanks(1, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    const int64_t peak = Exercise(job, *trainer, rank, folder).peak_bytes;
    Must(train::CheckMemory(job, peak));
    ExpectError(train::CheckMemory(job, peak - 1), {"out of memory"});
    train::Job saving = job;
    saving.options.checkpoint_every = 1;
    Expect(train::CheckMemory(saving, peak).ok() == (options.device != "cpu"));
  });

  // Master weights take four bytes each.
  options.ranks = 2;
  options.model = folder.Write("config.json", kLlama70b);
  ExpectError(train::CheckMemory(Must(train::Job::Load(options)), int64_t{80} << 30),
              {"70553706496 parameters", "has 80.00 GiB", "master weights         131.42 GiB",
               "--device_memory="});
}

TEST_CASE("A 1.5B model in FP8, with 16 sequences of 1,024, needs at most 54 GiB of one GPU") {
  const TempFolder folder;
  train::Options options;
  options.model = folder.Write("config.json", R"({"vocab_size": 151936, "hidden_size": 1536,
      "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12,
      "num_key_value_heads": 2, "tie_word_embeddings": true})");
  options.device = "cuda";
  options.ranks = 1;
  options.seq_len = 1024;
  options.global_batch = options.microbatch_size = 16;
  const int64_t bytes = Must(train::PlanRun(options)).memory_bytes();
  CHECK(bytes <= int64_t{54} << 30);
  // For a long sequence, cuDNN's deterministic workspace is larger than that of the tiles.
  options.seq_len = 16384;
  options.global_batch = options.microbatch_size = 1;
  options.reproducible = true;
  const int64_t with_cudnn = Must(train::PlanRun(options)).memory_bytes();
  options.attention = "tiled";
  CHECK(with_cudnn > Must(train::PlanRun(options)).memory_bytes() + (int64_t{4} << 30));
}

TEST_CASE("A plan answers for a 405B-parameter Llama on 16,384 ranks") {
  const TempFolder folder;
  train::Options options;
  options.model = folder.Write("config.json", R"({"vocab_size": 128256, "hidden_size": 16384,
      "intermediate_size": 53248, "num_hidden_layers": 126, "num_attention_heads": 128,
      "num_key_value_heads": 8})");
  options.device = "cuda";
  options.global_batch = options.ranks = 16384;
  options.seq_len = 8192;
  options.microbatch_size = 1;
  const train::RunPlan plan = Must(train::PlanRun(options));
  CHECK(plan.parameters == 405'853'388'800);
  const auto json = train::AsJson(plan);
  ExpectClose({json["memory_bytes"]["master_weights"]}, {405.85e9F * 4 / 16384}, 0.005);
  ExpectClose({json["wire_bytes"]["reductions"]}, {405.85e9F * 4}, 0.005);
  CHECK(train::AsTable(plan).find("optimizer state") != std::string::npos);
  options.replicas = 3;
  ExpectError(train::PlanRun(options).status(), {"multiple of --replicas"});
}

}  // namespace
}  // namespace shard8::testing
