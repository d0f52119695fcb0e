load("//config:defs.bzl", "if_cuda")
load("//config:rules.bzl", "shard8_binary", "shard8_library")

shard8_binary(
    name = "train",
    srcs = ["main.cc"],
    data = [":train_mpi"],
    visibility = ["//visibility:public"],
    deps = [":command_line"],
)

# What `train` becomes under mpirun, so that other runs never load MPI.
shard8_binary(
    name = "train_mpi",
    srcs = ["main.cc"],
    visibility = ["//tools/dist:__pkg__"],
    deps = [
        ":command_line",
        ":mpi",
    ],
)

exports_files(
    ["main.cc"],
    visibility = [
        "//tests/gpu_check:__pkg__",
        "//tools/gpu_check:__pkg__",
    ],
)

# Lets the trainer run under mpirun.
shard8_library(
    name = "mpi",
    srcs = ["mpi_ranks.cc"],
    implementation_deps = [
        ":parts",
        "//comm/mpi",
    ],
    linkopts = ["-ldl"],
    linkstatic = True,  # Only weak references reach it, so as a shared library it would be dropped.
    visibility = ["//visibility:public"],
    alwayslink = True,
)

shard8_library(
    name = "command_line",
    srcs = [
        "command_line.cc",
        "mpi_program.cc",
        "mpi_program.h",
        "stop_signals.cc",
        "stop_signals.h",
    ],
    hdrs = ["command_line.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":built_in_text",
        ":flags",
        ":parts",
        ":trainer",
        "//fp8",
        "//third_party:absl",
    ],
)

# Apart from the sources, so that switching CUDA on does not recompile them.
shard8_library(
    name = "trainer",
    implementation_deps = if_cuda([
        ":cuda_ranks",
        "//comm/nccl",
    ]),
    visibility = ["//tests:__subpackages__"],
    deps = [":loop"],
)

shard8_library(
    name = "loop",
    srcs = [
        "checkpoints.cc",
        "checkpoints.h",
        "console.cc",
        "failure_watch.cc",
        "failure_watch.h",
        "health.h",
        "rank_run.cc",
        "rank_run.h",
        "sample.cc",
        "sample.h",
        "trace_file.cc",
        "trace_file.h",
        "trainer.cc",
    ],
    hdrs = [
        "console.h",
        "trainer.h",
    ],
    deps = [
        ":parts",
        "//comm",
        "//device:split_mix",
        "//fp8",
        "//fsdp/checkpoint",
        "//fsdp/checkpoint:format",
        "//io:json",
        "//models:export",
        "//models:llama",
        "//third_party:absl",
        "//third_party:json",
    ],
)

shard8_library(
    name = "parts",
    srcs = [
        "dataset.cc",
        "fp8_config.cc",
        "job.cc",
        "launcher.cc",
        "local_ranks.cc",
        "machine.cc",
        "options.cc",
        "pattern.cc",
        "pattern.h",
        "rank_model.cc",
        "rank_trainer.cc",
        "recipe_json.cc",
        "recipe_json.h",
        "records.cc",
        "rendezvous.cc",
        "run_folder.cc",
        "run_plan.cc",
        "run_record.cc",
        "token_shard.cc",
    ],
    hdrs = [
        "dataset.h",
        "fp8_config.h",
        "job.h",
        "launcher.h",
        "local_ranks.h",
        "machine.h",
        "options.h",
        "rank_model.h",
        "rank_trainer.h",
        "records.h",
        "rendezvous.h",
        "run_folder.h",
        "run_plan.h",
        "run_record.h",
        "token_shard.h",
    ],
    visibility = [
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//comm:wait_clock",
        "//comm/threads",
        "//device:split_mix",
        "//device:within",
        "//device/cpu",
        "//fp8",
        "//fsdp",
        "//fsdp/checkpoint",
        "//io:files",
        "//io:json",
        "//models:llama",
        "//models:safetensors",
        "//pipeline",
        "//third_party:absl",
        "//third_party:json",
        "//tools/program:installation",
    ],
)

shard8_library(
    name = "cuda_ranks",
    srcs = ["cuda_ranks.cc"],
    linkstatic = True,  # Only weak references reach it, so as a shared library it would be dropped.
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":parts",
        "//comm/nccl:unlinked",
        "//comm/threads",
        "//device/cuda:unlinked",
        "//third_party:absl",
    ],
    alwayslink = True,
)

shard8_library(
    name = "flags",
    srcs = [
        "flags.cc",
        "replay.cc",
        "replay.h",
    ],
    hdrs = ["flags.h"],
    visibility = ["//tools:__subpackages__"],
    deps = [
        ":parts",
        "//third_party:absl",
        "//tools/program",
    ],
)

# Apart from the others, since it changes with every doc and with most sources.
shard8_library(
    name = "built_in_text",
    srcs = ["built_in_text.cc"],
    hdrs = ["built_in_text.h"],
)

genrule(
    name = "built_in_text_source",
    srcs = [
        "//:text",
        "//comm:text",
        "//device:text",
        "//fp8:text",
        "//fsdp:text",
        "//models:text",
    ],
    outs = ["built_in_text.cc"],
    cmd = r"""{
      echo '#include "tools/train/built_in_text.h"'
      echo 'static constexpr char kText[] ='
      cat $(SRCS) | od -An -v -to1 | sed 's/ /\\/g; s/.*/"&"/'
      echo '; std::string_view shard8::train::BuiltInText() { return {kText, sizeof(kText) - 1}; }'
    } >$@""",
)
