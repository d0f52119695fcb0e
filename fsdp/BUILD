load("//config:defs.bzl", "if_cpu", "if_cuda")
load("//config:rules.bzl", "shard8_library", "sources_as_text")

PUBLIC_HEADERS = [
    "adamw.h",
    "muon.h",
    "optimizer.h",
    "options.h",
    "pass.h",
    "plan.h",
    "reduce_hook.h",
    "results.h",
    "shard_manager.h",
    "shard_access.h",
    "spec.h",
    "state_tensor.h",
    "step.h",
]

shard8_library(
    name = "fsdp",
    srcs = glob(
        [
            "*.cc",
            "*.h",
            "optim/*.cc",
            "optim/*.h",
        ],
        exclude = PUBLIC_HEADERS + [
            "cut.h",
            "kernels.h",
            "optim/encoding.h",
            "optim/kernels.h",
            "optim/streamer.*",
        ],
    ),
    hdrs = PUBLIC_HEADERS,
    deps = [
        ":cut",
        ":kernels",
        ":optimizer_kernels",
        ":streamer",
        "//comm",
        "//device",
        "//device:arena",
        "//device:split_mix",
        "//device:trace",
        "//device:within",
        "//fp8",
        "//fp8:kernels",
        "//fp8:sharded_weights",
        "//third_party:absl",
    ] + if_cpu([
        "//fsdp/cpu",
        "//fsdp/optim/cpu",
    ]) + if_cuda([
        "//fsdp/cuda",
        "//fsdp/optim/cuda",
    ]),
)

shard8_library(
    name = "cut",
    hdrs = ["cut.h"],
    visibility = ["//fsdp:__subpackages__"],
    deps = ["//third_party:absl"],
)

shard8_library(
    name = "kernels",
    hdrs = ["kernels.h"],
    visibility = [
        "//fsdp:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//device",
        "//device:back_ends",
        "//third_party:absl",
    ],
)

shard8_library(
    name = "optimizer_kernels",
    hdrs = [
        "optim/encoding.h",
        "optim/kernels.h",
    ],
    visibility = [
        "//fsdp:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//device",
        "//device:back_ends",
        "//fp8:kernels",
        "//third_party:absl",
    ],
)

shard8_library(
    name = "streamer",
    srcs = ["optim/streamer.cc"],
    hdrs = ["optim/streamer.h"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":optimizer_kernels",
        "//device:arena",
        "//third_party:absl",
    ],
)

sources_as_text(name = "text")
