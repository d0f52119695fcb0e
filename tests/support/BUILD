load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tests:suite.bzl", "TEST_COPTS")

package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

cc_library(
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

cc_library(
    name = "reference",
    srcs = ["reference.cc"],
    hdrs = [
        "reference.h",
        "scale_places.h",
    ],
    deps = ["//device"],
)

cc_library(
    name = "cpu_back_end",
    srcs = ["cpu_back_end.cc"],
    deps = [
        ":support",
        "//comm/threads",
        "//device/cpu",
        "//device/cpu:kernel_support",
        "//third_party:catch2",
        "//third_party:highway",
    ],
    alwayslink = True,
)

cc_library(
    name = "mpi_back_end",
    srcs = ["mpi_back_end.cc"],
    copts = TEST_COPTS,
    deps = [
        ":support",
        "//comm/mpi",
        "//comm/mpi:transport",
        "//device/cpu",
        "//third_party:catch2",
    ],
    alwayslink = True,
)

exports_files(["mpirun.sh"])

cc_library(
    name = "cuda_back_end",
    srcs = ["cuda_back_end.cc"],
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

cc_library(
    name = "expect",
    srcs = ["expect.cc"],
    hdrs = ["expect.h"],
    visibility = [
        "//tests:__subpackages__",
        "//tools/gpu_check:__pkg__",
    ],
    deps = ["//third_party:absl"],
)
