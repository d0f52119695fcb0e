load("//config:defs.bzl", "if_cpu", "if_cuda")
load("//config:rules.bzl", "shard8_library")

shard8_library(
    name = "threads",
    srcs = [
        "group.cc",
        "group.h",
        "meeting.cc",
        "meeting.h",
        "task.cc",
        "task.h",
        "threads.cc",
    ],
    hdrs = ["threads.h"],
    deps = [
        "//comm",
        "//comm:kernels",
        "//comm:transport",
        "//device:within",
        "//third_party:absl",
    ] + if_cpu(["//comm/cpu"]) + if_cuda(["//comm/cuda"]),
)

shard8_library(
    name = "run_on_cpus",
    srcs = ["run_on_cpus.cc"],
    hdrs = ["run_on_cpus.h"],
    deps = [
        ":threads",
        "//comm",
        "//device/cpu",
        "//third_party:absl",
    ],
)
