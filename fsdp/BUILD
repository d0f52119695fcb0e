load("//config:defs.bzl", "if_cpu", "if_cuda")
load("//config:rules.bzl", "shard8_library")

shard8_library(
    name = "fsdp",
    srcs = [
        "adamw.cc",
        "agreement.cc",
        "agreement.h",
        "fence.h",
        "gather_pool.cc",
        "gather_pool.h",
        "layout.cc",
        "layout.h",
        "options.cc",
        "pass.cc",
        "plan.cc",
        "reduce_hook.cc",
        "reducer.cc",
        "reducer.h",
        "runtime.cc",
        "runtime.h",
        "runtime_passes.cc",
        "shard_manager.cc",
        "shard_store.cc",
        "shard_store.h",
        "spec.cc",
        "step.cc",
        "step_summary.cc",
        "step_summary.h",
        "tracer.cc",
        "tracer.h",
        "trigger.cc",
        "trigger.h",
    ],
    hdrs = [
        "adamw.h",
        "options.h",
        "pass.h",
        "plan.h",
        "reduce_hook.h",
        "results.h",
        "shard_manager.h",
        "spec.h",
        "state_tensor.h",
        "step.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":kernels",
        "//comm",
        "//device",
        "//device:split_mix",
        "//device:trace",
        "//device:within",
        "//fp8",
        "//fp8:sharded_weights",
        "//third_party:absl",
    ] + if_cpu(["//fsdp/cpu"]) + if_cuda(["//fsdp/cuda"]),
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

filegroup(
    name = "text",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//tools/train:__pkg__"],
)
