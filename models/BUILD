load("//config:defs.bzl", "if_cpu", "if_cuda", "if_cudnn")
load("//config:rules.bzl", "shard8_library", "sources_as_text")

# The workload of the tools. It is no part of the public API, so that it can change.
package(default_visibility = [
    "//models:__subpackages__",
    "//tests:__subpackages__",
    "//tools:__subpackages__",
])

shard8_library(
    name = "llama",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    deps = [
        ":kernels",
        "//device:arena",
        "//device:split_mix",
        "//fp8",
        "//fsdp",
        "//models/cudnn:plan",
        "//pipeline",
        "//third_party:absl",
    ] + if_cpu(["//models/cpu"]) + if_cuda(["//models/cuda"]) + if_cudnn(["//models/cudnn"]),
)

shard8_library(
    name = "kernels",
    hdrs = [
        "kernels.h",
        "scratch.h",
    ],
    deps = [
        "//device",
        "//device:back_ends",
        "//fp8:kernels",
        "//third_party:absl",
    ],
)

sources_as_text(name = "text")
