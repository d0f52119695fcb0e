load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")

# shard8's headers need it.
COPTS = ["-std=c++20"]

cc_library(
    name = "fp8_layer",
    srcs = ["fp8_layer.cc"],
    hdrs = ["fp8_layer.h"],
    copts = COPTS,
    deps = [
        "@shard8//comm",
        "@shard8//device",
        "@shard8//fp8",
        "@shard8//fsdp",
    ],
)

cc_binary(
    name = "on_cpus",
    srcs = ["on_cpus.cc"],
    copts = COPTS,
    deps = [
        ":fp8_layer",
        "@shard8//comm/threads:run_on_cpus",
    ],
)

# Bazel links a test's libraries dynamically.
cc_test(
    name = "on_cpus_test",
    srcs = ["on_cpus.cc"],
    copts = COPTS,
    deps = [
        ":fp8_layer",
        "@shard8//comm/threads:run_on_cpus",
    ],
)

cc_binary(
    name = "on_gpus",
    srcs = ["on_gpus.cc"],
    copts = COPTS,
    deps = [
        ":fp8_layer",
        "@shard8//comm/nccl",
        "@shard8//device/cuda",
    ],
)

cc_binary(
    name = "on_mpi",
    srcs = ["on_mpi.cc"],
    copts = COPTS,
    deps = [
        ":fp8_layer",
        "@shard8//comm/mpi",
        "@shard8//device/cpu",
    ],
)
