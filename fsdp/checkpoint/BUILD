load("//config:rules.bzl", "shard8_library")

shard8_library(
    name = "checkpoint",
    srcs = [
        "checkpointer.cc",
        "contents.cc",
        "contents.h",
        "fp8_state.cc",
        "fp8_state.h",
        "load.cc",
        "load.h",
        "narrow.cc",
        "narrow.h",
        "shared_state.cc",
        "shared_state.h",
    ],
    hdrs = ["checkpointer.h"],
    deps = [
        ":format",
        "//comm",
        "//device",
        "//device:within",
        "//fp8",
        "//fsdp",
        "//fsdp:cut",
        "//fsdp:optimizer_kernels",
        "//io:consensus",
        "//io:files",
        "//io:json",
        "//io:safetensors",
        "//third_party:absl",
    ],
)

shard8_library(
    name = "format",
    srcs = [
        "folder.cc",
        "manifest.cc",
        "rank_file.cc",
        "reader.cc",
    ],
    hdrs = [
        "folder.h",
        "manifest.h",
        "rank_file.h",
        "reader.h",
    ],
    visibility = [
        "//tests:__subpackages__",
        "//tools/train:__subpackages__",
    ],
    deps = [
        "//device",
        "//fsdp:cut",
        "//io:files",
        "//io:json",
        "//io:safetensors",
        "//third_party:absl",
        "//third_party:json",
    ],
)
