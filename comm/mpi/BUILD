load("//config:defs.bzl", "NEEDS_CPU")
load("//config:rules.bzl", "shard8_library")

shard8_library(
    name = "mpi",
    srcs = ["mpi_communicator.cc"],
    hdrs = ["mpi_communicator.h"],
    implementation_deps = [":transport"],
    target_compatible_with = NEEDS_CPU,
    deps = [
        "//comm",
        "//third_party:absl",
        "//third_party:mpi",
    ],
)

shard8_library(
    name = "transport",
    srcs = [
        "all_reducer.cc",
        "all_reducer.h",
        "block.h",
        "deputy.cc",
        "mpi_transport.cc",
        "session.cc",
        "session.h",
    ],
    hdrs = [
        "deputy.h",
        "mpi_transport.h",
    ],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//comm",
        "//comm:kernels",
        "//comm:transport",
        "//comm/cpu",
        "//device:within",
        "//device/cpu:kernel_support",
        "//third_party:absl",
        "//third_party:mpi",
    ],
)
