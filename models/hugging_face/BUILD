# Hugging Face's files: config.json, weights in safetensors, adapters, and a whole folder as the export.

load("//config:rules.bzl", "shard8_library")

shard8_library(
    name = "hugging_face",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//device:arena",
        "//device:within",
        "//device/cpu:kernel_support",
        "//fp8",
        "//fsdp",
        "//io:consensus",
        "//io:files",
        "//io:json",
        "//io:safetensors",
        "//models:llama",
        "//third_party:absl",
        "//third_party:json",
    ],
)
