load("@shard8_build//:prefix.bzl", "PREFIX")
load("//config:rules.bzl", "shard8_binary")

sh_binary(
    name = "bench",
    srcs = ["bench.sh"],
    data = [
        ":micro",
        ":package",
        "//tools:env",
        "//tools:environments/compare.yml",
        "//tools:environments/pytorch.yml",
        "//tools/train",
        "@shard8_build//:prefix",
    ],
    visibility = ["//tests/bench:__pkg__"],
)

filegroup(
    name = "package",
    srcs = glob(["*.py"]),
    visibility = ["//tests/bench:__pkg__"],
)

shard8_binary(
    name = "micro",
    srcs = [
        "micro.cc",
        "micro.h",
        "micro_casts.cc",
        "micro_products.cc",
        "micro_runtime.cc",
    ],
    visibility = ["//tests/bench:__pkg__"],
    deps = [
        "//comm",
        "//comm/threads",
        "//device",
        "//device/cpu",
        "//fp8",
        "//fsdp",
        "//models:llama",
        "//third_party:absl",
        "//third_party:benchmark",
        "//third_party:onednn",
    ],
)

shard8_binary(
    name = "collectives",
    srcs = ["collectives.cc"],
    local_defines = ['SHARD8_MPIRUN=\\"%s/bin/mpirun\\"' % PREFIX],
    visibility = ["//tests/launch:__pkg__"],
    deps = [
        "//comm",
        "//comm/mpi",
        "//comm/threads",
        "//device/cpu",
        "//third_party:absl",
    ],
)
