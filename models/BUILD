load("//config:defs.bzl", "if_cpu", "if_cuda")
load("//config:rules.bzl", "shard8_library")

# The workload of the tools. It is no part of the public API, so that it can change.
package(default_visibility = [
    "//tests:__subpackages__",
    "//tools:__subpackages__",
])

shard8_library(
    name = "llama",
    srcs = [
        "arena.h",
        "config_fields.cc",
        "config_fields.h",
        "linear.cc",
        "linear.h",
        "llama.cc",
        "llama_checks.cc",
        "llama_checks.h",
        "llama_config.cc",
        "llama_layers.cc",
        "llama_layers.h",
        "llama_pipeline.cc",
        "llama_spec.cc",
        "llama_stage.cc",
        "llama_stage.h",
        "rope.cc",
        "rope.h",
        "workspace.cc",
        "workspace.h",
    ],
    hdrs = [
        "llama.h",
        "llama_config.h",
        "llama_pipeline.h",
        "llama_spec.h",
    ],
    deps = [
        ":kernels",
        "//device",
        "//fp8",
        "//fsdp",
        "//io:files",
        "//io:json",
        "//pipeline",
        "//third_party:absl",
        "//third_party:json",
    ] + if_cpu(["//models/cpu"]) + if_cuda(["//models/cuda"]),
)

shard8_library(
    name = "safetensors",
    srcs = ["safetensors.cc"],
    hdrs = ["safetensors.h"],
    deps = [
        "//fsdp",
        "//io:files",
        "//io:json",
        "//io:safetensors",
        "//third_party:absl",
        "//third_party:json",
    ],
)

shard8_library(
    name = "export",
    srcs = [
        "export.cc",
        "model_files.cc",
    ],
    hdrs = [
        "export.h",
        "model_files.h",
    ],
    deps = [
        ":llama",
        "//fsdp",
        "//io:consensus",
        "//io:files",
        "//io:json",
        "//io:safetensors",
        "//third_party:absl",
        "//third_party:json",
    ],
)

shard8_library(
    name = "kernels",
    hdrs = ["kernels.h"],
    visibility = [
        "//models:__subpackages__",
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
