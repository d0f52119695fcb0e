load("//config:defs.bzl", "if_cpu", "if_cuda")
load("//config:rules.bzl", "shard8_library", "sources_as_text")

shard8_library(
    name = "fp8",
    srcs = [
        "host_slot.h",
        "linear.cc",
        "recipe.cc",
        "scaler.cc",
        "scaler_state.cc",
        "tensor.cc",
    ],
    hdrs = [
        "cast_target.h",
        "exact_sum.h",
        "linear.h",
        "recipe.h",
        "rounding.h",
        "scaler.h",
        "slot.h",
        "slot_state.h",
        "tensor.h",
    ],
    deps = [
        ":kernels",
        "//comm",
        "//device",
        "//device:arena",
        "//device:split_mix",
        "//device:within",
        "//third_party:absl",
    ] + if_cpu(["//fp8/cpu"]) + if_cuda(["//fp8/cuda"]),
)

shard8_library(
    name = "sharded_weights",
    srcs = ["sharded_weights.cc"],
    hdrs = ["sharded_weights.h"],
    visibility = [
        "//fsdp:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [
        ":fp8",
        ":kernels",
        "//comm",
        "//device:arena",
        "//third_party:absl",
    ],
)

shard8_library(
    name = "kernels",
    hdrs = [
        "cast_target.h",
        "exact_sum.h",
        "fp4.h",
        "kernels.h",
        "rounding.h",
        "slot_state.h",
        "tensor.h",
    ],
    visibility = [
        "//fp8:__subpackages__",
        "//fsdp:__pkg__",
        "//models:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//device",
        "//device:back_ends",
        "//third_party:absl",
    ],
)

sources_as_text(name = "text")
