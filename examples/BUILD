load("//config:rules.bzl", "shard8_binary", "shard8_library")
load("//third_party:cuda.bzl", "cuda_kernels")

package(default_visibility = ["//tests:__subpackages__"])

[shard8_binary(
    name = name,
    srcs = [name + ".cc"],
    deps = [
        "//comm/threads:run_on_cpus",
        "//fsdp",
    ] + deps,
) for name, deps in {
    "custom_model": [],
    "experts": [],
    "tensor_parallel": ["//fp8"],
}.items()]

shard8_library(
    name = "mlp",
    srcs = ["mlp.cc"],
    hdrs = ["mlp.h"],
    deps = [
        "//comm",
        "//comm/threads:run_on_cpus",
        "//device",
        "//fsdp",
    ],
)

[shard8_binary(
    name = name,
    srcs = [name + ".cc"],
    deps = [
        ":mlp",
        "//fsdp",
    ] + deps,
) for name, deps in {
    "muon": [],
    "pipeline_stages": ["//pipeline"],
    "reduction_hook": [],
    "resumable_sgd": ["//fsdp/checkpoint"],
    "scheduler": [],
}.items()]

shard8_binary(
    name = "percentile_recipe",
    srcs = ["percentile_recipe.cc"],
    deps = [
        "//fp8",
        "//tools/train:command_line",
        "//tools/train:mpi",
    ],
)

shard8_library(
    name = "fused_cast_header",
    hdrs = ["fused_cast.h"],
    deps = ["//fp8"],
)

cuda_kernels(
    name = "fused_cast",
    srcs = ["fused_cast.cu"],
    deps = [
        ":fused_cast_header",
        "//device/cuda:unlinked",
        "//fp8/cuda:tile_writer",
    ],
)

# consumer/ is a workspace of its own. This lets our tests run its model on every back end.
shard8_library(
    name = "fp8_layer",
    srcs = ["consumer/fp8_layer.cc"],
    hdrs = ["consumer/fp8_layer.h"],
    deps = [
        "//comm",
        "//device",
        "//fp8",
        "//fsdp",
    ],
)

filegroup(
    name = "text",
    srcs = glob(["**"]) + ["//examples/libtorch:text"],
    visibility = ["//:__pkg__"],
)

exports_files(
    ["7b.json"],
    visibility = ["//tests:__subpackages__"],
)
