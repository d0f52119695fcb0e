load("//config:defs.bzl", "if_cuda")
load("//config:rules.bzl", "shard8_binary", "shard8_library")

package(default_visibility = [
    "//tests:__subpackages__",
    "//tools:__subpackages__",
])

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
    srcs = ["launch/mpi_ranks.cc"],
    implementation_deps = [
        ":launch",
        "//comm/mpi",
    ],
    linkopts = ["-ldl"],
    linkstatic = True,  # Only weak references reach it, so as a shared library it would be dropped.
    alwayslink = True,
)

shard8_library(
    name = "command_line",
    srcs = ["command_line.cc"],
    hdrs = ["command_line.h"],
    deps = [
        ":back_ends",
        ":built_in_text",
        ":flags",
        ":loop",
        "//fp8",
        "//third_party:absl",
    ],
)

# The table of flags, and what follows from their values.
shard8_library(
    name = "options",
    srcs = glob(["options/*.cc"]),
    hdrs = glob([
        "options/*.h",
        "options/*.inc",
    ]),
    deps = [
        "//device/cpu",
        "//fsdp",
        "//models:llama",
    ],
)

# Text, token shards and conversations.
shard8_library(
    name = "data",
    srcs = glob(["data/*.cc"]),
    hdrs = glob(["data/*.h"]),
    deps = [
        "//device:split_mix",
        "//io:files",
        "//io:json",
        "//models:kernels",
    ],
)

# The checked inputs of a run: its model, recipes and data.
shard8_library(
    name = "job",
    srcs = glob(["job/*.cc"]),
    hdrs = glob(["job/*.h"]),
    deps = [
        ":data",
        ":options",
        "//device:within",
        "//models:llama",
        "//models/hugging_face",
        "//tools/program:installation",
    ],
)

# This process's ranks, and how they find the others.
shard8_library(
    name = "launch",
    srcs = glob(
        ["launch/*.cc"],
        exclude = [
            "launch/cuda_ranks.cc",
            "launch/mpi_ranks.cc",
        ],
    ),
    hdrs = glob(["launch/*.h"]),
    deps = [
        ":options",
        "//comm:wait_clock",
        "//comm/threads",
        "//io:files",
        "//tools/program:installation",
    ],
)

# The console, and the files in a run's folder.
shard8_library(
    name = "output",
    srcs = glob(["output/*.cc"]),
    hdrs = glob(["output/*.h"]),
    deps = [
        ":job",
        "//fsdp/checkpoint",
    ],
)

# One rank's training step, and the plan of its memory.
shard8_library(
    name = "step",
    srcs = glob(["step/*.cc"]),
    hdrs = glob(["step/*.h"]),
    deps = [
        ":job",
        ":output",
        "//io:consensus",
    ],
)

# A whole run: steps, checkpoints, divergence and the end.
shard8_library(
    name = "loop",
    srcs = glob(["loop/*.cc"]),
    hdrs = glob(["loop/*.h"]),
    deps = [
        ":launch",
        ":output",
        ":step",
        "//fsdp/checkpoint:format",
    ],
)

# Apart from the sources, so that switching CUDA on does not recompile them.
shard8_library(
    name = "back_ends",
    implementation_deps = if_cuda([
        ":cuda_ranks",
        "//comm/nccl",
    ]),
)

shard8_library(
    name = "cuda_ranks",
    srcs = ["launch/cuda_ranks.cc"],
    linkstatic = True,  # Only weak references reach it, so as a shared library it would be dropped.
    deps = [
        ":launch",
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
    deps = [
        ":output",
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
