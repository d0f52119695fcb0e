load("//config:defs.bzl", "if_cpu", "if_cuda")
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
        "//fp8",
        "//fsdp",
        "//pipeline",
        "//third_party:absl",
    ] + if_cpu(["//models/cpu"]) + if_cuda(["//models/cuda"]),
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
        "//third_party:absl",
    ],
)

sources_as_text(name = "text")
