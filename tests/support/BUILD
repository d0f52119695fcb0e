load("//config:rules.bzl", "shard8_library")

package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

shard8_library(
    name = "support",
    srcs = [
        "bench.cc",
    ],
    hdrs = [
        "back_end.h",
        "bench.h",
        "file_size_limit.h",
        "files.h",
        "mutate.h",
    ],
    deps = [
        ":expect",
        ":reference",
        "//comm",
        "//device",
        "//third_party:absl",
        "//third_party:catch2",
    ],
)

shard8_library(
    name = "reference",
    srcs = ["reference.cc"],
    hdrs = [
        "reference.h",
        "scale_places.h",
    ],
    kind = "kernels",
    deps = ["//device"],
)

shard8_library(
    name = "amx_model",
    srcs = ["amx_model.cc"],
    hdrs = ["amx_model.h"],
    kind = "kernels",
    deps = [
        "//device:arena",
        "//device/cpu:amx",
        "//third_party:absl",
    ],
)

shard8_library(
    name = "cpu_back_end",
    srcs = ["cpu_back_end.cc"],
    kind = "tests",
    deps = [
        ":amx_model",
        ":support",
        "//comm/threads",
        "//device/cpu",
        "//device/cpu:instruction_set",
        "//device/cpu:kernel_support",
        "//third_party:catch2",
        "//third_party:highway",
    ],
    alwayslink = True,
)

shard8_library(
    name = "mpi_back_end",
    srcs = ["mpi_back_end.cc"],
    kind = "tests",
    deps = [
        ":support",
        "//comm/mpi",
        "//comm/mpi:transport",
        "//device/cpu",
        "//third_party:catch2",
    ],
    alwayslink = True,
)

exports_files([
    "mpirun.sh",
    "run_python.sh",
])

shard8_library(
    name = "cuda_back_end",
    srcs = ["cuda_back_end.cc"],
    kind = "tests",
    visibility = [
        "//tests:__subpackages__",
        "//tools/gpu_check:__pkg__",
    ],
    deps = [
        ":support",
        "//comm/nccl:unlinked",
        "//comm/threads",
        "//device/cuda:unlinked",
    ],
    alwayslink = True,
)

shard8_library(
    name = "expect",
    srcs = ["expect.cc"],
    hdrs = ["expect.h"],
    visibility = [
        "//tests:__subpackages__",
        "//tools/gpu_check:__pkg__",
    ],
    deps = ["//third_party:absl"],
)
