// Every flag of the training binary, declared once. A row gives a field of `Options`, the flag with
// its help, its check, and its entry in run.json. docs/training.md describes the flags.
//
//   SHARD8_FLAG(type, name, default, allowed values, traits, help)
//
// A group is a struct of options and a section of --help. The traits are in options.h.

#ifndef SHARD8_GROUP
#define SHARD8_GROUP(name, title)
#define SHARD8_END_GROUP
#endif
#define SHARD8_FLAG(type, name, ...) SHARD8_FLAG_IN_FIELD(name, type, name, __VA_ARGS__)

SHARD8_GROUP(InputOptions, "Model and data")
SHARD8_FLAG(std::string, model, "tiny", Any(), kPlanned | kPath,
            "tiny, small, wide, a Hugging Face config.json, or a folder with that and safetensors")
SHARD8_FLAG(std::string, data, "", Any(), kPath,
            "A text file, whose bytes are tokens, or a folder or glob of the shards that tokenize "
            "makes from text or conversations. By default, shard8's own docs and sources")
SHARD8_FLAG(std::string, val_data, "", Any(), kPath | kSameTraining,
            "Text or shards to evaluate on, every --eval_every steps and after the last")
SHARD8_FLAG(bool, shuffle, true, Any(), 0,
            "Whether to take the sequences in a new random order in each epoch")
SHARD8_FLAG(uint64_t, seed, 0, Any(), 0,
            "For initial weights, shuffling, stochastic rounding and the sample")
SHARD8_FLAG(std::string, freeze, "", Any(), kPlanned,
            "A regular expression; parameters whose names contain a match are not trained")
SHARD8_END_GROUP

SHARD8_GROUP(BatchOptions, "Steps and batches")
SHARD8_FLAG(int64_t, steps, 300, Range(1, kMaxSteps), 0, "Optimizer steps")
SHARD8_FLAG(int64_t, seq_len, 128, Range(1, kMaxSize), kPlanned, "Tokens per sequence")
SHARD8_FLAG(int64_t, microbatch_size, 8, Range(1, kMaxSize), kPlanned, "Sequences per microbatch")
SHARD8_FLAG(int64_t, global_batch, 16, Range(1, kMaxSize), kPlanned,
            "Sequences per step, over all ranks")
SHARD8_FLAG(std::optional<double>, epochs, std::nullopt, Range(1e-9, 1e9), kSameTraining,
            "In place of --steps: as many as go through the data this often, rounded up")
SHARD8_END_GROUP

SHARD8_GROUP(LoraOptions, "LoRA")
SHARD8_FLAG(int, lora_rank, 0, Range(0, models::kMaxLoraRank), kPlanned,
            "Freeze the model, and train adapters of this rank; 0 trains the model itself")
SHARD8_FLAG(std::optional<double>, lora_alpha, std::nullopt,
            Range(1 / models::kMaxLoraAlpha, models::kMaxLoraAlpha), 0,
            "Adapters are scaled by this over their rank. By default, the rank")
SHARD8_FLAG(std::string, lora_targets, "", Any(), kPlanned,
            "The layers that get an adapter, as in q_proj,v_proj. By default, all linear layers "
            "of the blocks")
SHARD8_FLAG(std::string, adapter, "", Any(), kPlanned | kPath,
            "A PEFT folder with LoRA adapters to start from, in place of those three flags")
SHARD8_END_GROUP

SHARD8_GROUP(EvaluationOptions, "Evaluation")
SHARD8_FLAG(int64_t, eval_every, 100, Range(1, kMaxSteps), kSameTraining,
            "Evaluate on --val_data after every so many steps")
SHARD8_FLAG(std::optional<int64_t>, eval_sequences, std::nullopt, Range(1, kMaxSequences),
            kSameTraining,
            "Evaluate on up to this many sequences from the data's start. By default, 8 times "
            "--global_batch")
SHARD8_FLAG(bool, eval_only, false, Any(), kPlanned,
            "Train nothing, and print the loss and the perplexity on --val_data, or else on --data")
SHARD8_FLAG(std::optional<int64_t>, checkpoint, std::nullopt, Range(0, kMaxSteps), kPlanned,
            "For --eval_only or --export, without training: the step of a checkpoint in --out. "
            "Other flags default to that run's")
SHARD8_FLAG(std::string, prompt, "", Any(), kSameTraining,
            "What the closing sample continues, or after conversations, answers")
SHARD8_END_GROUP

SHARD8_GROUP(OptimizerOptions, "Optimizer")
SHARD8_FLAG(double, lr, 1e-3, Range(0.0, kMaxRate), 0, "The peak learning rate")
SHARD8_FLAG(std::string, lr_schedule, "constant",
            OneOf({"constant", "cosine", "linear", "wsd"}), 0,
            "constant; cosine or linear down to --min_lr; or wsd, which is linear in the last "
            "--decay_steps")
SHARD8_FLAG(int64_t, warmup_steps, 0, Range(0, kMaxSteps), 0,
            "Steps over which the learning rate rises to its peak")
SHARD8_FLAG(double, weight_decay, 0.1, Range(0.0, kMaxRate), 0,
            "Applies to matrices, not to vectors")
SHARD8_FLAG(double, clip_norm, 1, Range(0.0, kMaxRate), 0,
            "The largest gradient norm; 0 turns clipping off")
SHARD8_FLAG(std::string, optimizer, "adamw", OneOf({"adamw", "muon"}), kPlanned,
            "adamw, or muon for the blocks' matrices and AdamW for the rest")
SHARD8_FLAG(double, adam_beta1, 0.9, Fraction(), 0, "The decay of AdamW's first moment")
SHARD8_FLAG(double, adam_beta2, 0.95, Fraction(), 0, "The decay of AdamW's second moment")
SHARD8_FLAG(double, adam_epsilon, 1e-8, Range(1 / kMaxRate, kMaxRate), 0,
            "What AdamW adds to the root of the second moment")
SHARD8_FLAG(std::string, optimizer_state, "fp32", OneOf({"fp32", "bf16", "8bit"}), kPlanned,
            "What the optimizer's moments are kept as: fp32, bf16 or 8bit")
SHARD8_FLAG(std::string, master_dtype, "fp32", OneOf({"fp32", "bf16"}), kPlanned,
            "What master weights are kept as: fp32, or bf16 with stochastic rounding")
SHARD8_FLAG(std::string, offload, "none", OneOf({"none", "optimizer"}), kPlanned | kSameTraining,
            "none, or optimizer to keep master weights and moments in host memory")
SHARD8_FLAG(double, min_lr, 0, Range(0.0, options.lr), 0, "What the learning rate falls towards")
SHARD8_FLAG(std::optional<int64_t>, decay_steps, std::nullopt, Range(1, kMaxSteps), 0,
            "For wsd: the last steps, in which the learning rate falls. By default, a fifth of all")
SHARD8_END_GROUP

// The recipe, the history and the margin win over `fp8_config`, but not over its rules.
SHARD8_GROUP(PrecisionOptions, "Precision")
SHARD8_FLAG(std::string, precision, "fp8", OneOf({"fp32", "bf16", "fp8"}), kPlanned,
            "fp32, bf16 or fp8")
SHARD8_FLAG(std::optional<std::string>, fp8_recipe, std::nullopt, OneOf(fp8::kScalingNames),
            kPlanned, "delayed (the default), current, rowwise, blockwise or mxfp8; or in FP4, nvfp4 or mxfp4")
SHARD8_FLAG(std::optional<int>, fp8_history, std::nullopt, Range(1, fp8::kMaxHistory), kPlanned,
            "How many amaxes a delayed scale looks back on. By default, 1024")
SHARD8_FLAG(std::optional<int>, fp8_margin, std::nullopt, Range(-fp8::kMaxMargin, fp8::kMaxMargin),
            0, "Powers of two of headroom above the amax. By default, 0")
SHARD8_FLAG(std::string, fp8_config, "", Any(), kPlanned | kPath | kSameTraining,
            "A JSON file with every recipe option, by tensor role, layer and step; see fp8.md")
SHARD8_FLAG(bool, fp8_stats, false, Any(), kPlanned | kSameTraining, "Also write fp8.jsonl")
SHARD8_FLAG(int64_t, fp8_stats_every, 1, Range(1, kMaxSteps), kSameTraining,
            "Take those statistics only in every so many steps, and in the last")
SHARD8_END_GROUP

SHARD8_GROUP(RankOptions, "Ranks and parallelism")
SHARD8_FLAG(std::string, device, "cpu", OneOf({"cpu", "cuda"}), kPlanned, "cpu or cuda")
SHARD8_FLAG(int, ranks, 2, Range(1, kMaxRanks), kPlanned,
            "Ranks in this process; a launcher's ranks replace them")
SHARD8_FLAG(std::optional<int>, threads, std::nullopt, Range(1, cpu::kMaxThreads), kPlanned,
            "Threads per rank. By default, the cores divided by the ranks")
SHARD8_FLAG(int, replicas, 1, Range(1, options.ranks), kPlanned,
            "Copies of the model, each sharded over ranks / pipeline_ranks / replicas")
SHARD8_FLAG(int, pipeline_ranks, 1, Range(1, options.ranks), kPlanned,
            "Ranks along the pipeline; --ranks is the total")
SHARD8_FLAG(std::string, schedule, "", Any(), kPlanned | kPath,
            "gpipe, 1f1b (the default of a pipeline), interleaved, zero_bubble, zero_bubble_v, "
            "dualpipe_v, or a CSV file")
SHARD8_FLAG(bool, reshard_after_forward, true, Any(), kPlanned,
            "When false, all weights stay gathered from the forward to the backward pass")
SHARD8_FLAG(bool, recompute, false, Any(), kPlanned,
            "Run each block's forward again in its backward, to keep fewer activations")
SHARD8_FLAG(std::string, reduce_dtype, "fp32", OneOf({"fp32", "bf16"}), kPlanned,
            "What gradients travel as within a shard group: fp32, or bf16 for half the bytes")
SHARD8_FLAG(std::optional<std::string>, reduce, std::nullopt,
            OneOf({"every_microbatch", "once_per_step"}), kPlanned,
            "every_microbatch (the default without a pipeline), or once_per_step (the default of a "
            "pipeline), for which each rank keeps a whole gradient")
SHARD8_FLAG(bool, reproducible, false, Any(), kPlanned, "The same bits at any rank count")
SHARD8_END_GROUP

SHARD8_GROUP(KernelOptions, "GPU kernels")
SHARD8_FLAG(std::string, attention, "auto", OneOf({"auto", "cudnn", "tiled"}), kPlanned,
            "cudnn, tiled, or auto: cuDNN in bf16 and fp8 on a GPU, if it agrees with the tiles")
SHARD8_FLAG(bool, tune_products, false, Any(), 0,
            "In the first step, time cuBLASLt's best few kernels for each product, and keep the fastest")
SHARD8_END_GROUP

SHARD8_GROUP(OutputOptions, "Output and checkpoints")
SHARD8_FLAG(std::string, out, "", Any(), kPath,
            "The run's folder. By default, a new one under runs/")
SHARD8_FLAG(int64_t, checkpoint_every, 0, Range(0, kMaxSteps), kPlanned | kSameTraining,
            "Save a checkpoint after every so many steps and after the last; with 0, only when "
            "interrupted")
SHARD8_FLAG(bool, resume, false, Any(), 0,
            "Continue from the newest complete checkpoint in --out, at any rank count")
SHARD8_FLAG_IN_FIELD(export_model, bool, export, false, Any(), kPlanned | kSameTraining,
                     "Write the trained model to model/ in --out, as a Hugging Face folder, and "
                     "any LoRA adapters to adapter/")
SHARD8_FLAG(std::string, export_dtype, "fp32", OneOf({"fp32", "bf16", "fp8"}),
            kPlanned | kSameTraining,
            "What --export writes: fp32, bf16, or fp8 with a scale for each 128 x 128 block")
SHARD8_FLAG(int, keep_checkpoints, 2, Range(0, kMaxSteps), kSameTraining,
            "How many of the newest checkpoints stay; 0 keeps all")
SHARD8_END_GROUP

SHARD8_GROUP(FaultOptions, "Finding faults")
SHARD8_FLAG(absl::Duration, timeout, comm::Options().timeout,
            Range(absl::Milliseconds(1), absl::Hours(24 * 365)), kSameTraining,
            "How long a collective may wait for other ranks, as in 30s")
SHARD8_FLAG(bool, check_collectives, false, Any(), kSameTraining,
            "Compare each collective among the ranks before it runs, which is slow")
SHARD8_FLAG(bool, trace, false, Any(), kSameTraining, "Also write trace.json, for Perfetto")
SHARD8_FLAG(bool, allow_high_loss, false, Any(), kSameTraining,
            "Save, export and succeed however far the loss has risen, as long as it is finite")
SHARD8_END_GROUP

#undef SHARD8_GROUP
#undef SHARD8_END_GROUP
#undef SHARD8_FLAG
#undef SHARD8_FLAG_IN_FIELD
