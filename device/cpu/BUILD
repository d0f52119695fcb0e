load("@rules_cc//cc:defs.bzl", "cc_library")
load("//config:defs.bzl", "NEEDS_CPU", "if_onednn")
load("//config:rules.bzl", "KINDS", "shard8_library")

shard8_library(
    name = "cpu",
    srcs = [
        "copy.cc",
        "copy.h",
        "cpu_device.cc",
        "gemm.cc",
        "gemm.h",
        "gemm_steps.h",
        "matmul.cc",
        "matmul.h",
        "pairs.cc",
        "pairs.h",
        "prefetcher.h",
    ],
    hdrs = ["cpu_device.h"],
    join = False,
    kind = "kernels",
    target_compatible_with = NEEDS_CPU,
    textual_hdrs = ["pack-inl.h"],
    deps = [
        ":instruction_set",
        ":kernel_support",
        "//device",
        "//device:arena",
        "//third_party:absl",
    ],
)

shard8_library(
    name = "instruction_set",
    srcs = ["instruction_set.cc"],
    hdrs = ["instruction_set.h"],
    kind = "kernels",
    target_compatible_with = NEEDS_CPU,
    visibility = ["//:__subpackages__"],
    deps = [
        ":amx",
        ":kernel_support",
        "//third_party:absl",
        "//third_party:highway",
    ],
)

cc_library(
    name = "amx",
    srcs = if_onednn(
        ["onednn/amx.cc"],
        ["amx_absent.cc"],
    ),
    hdrs = ["amx.h"],
    copts = KINDS["library"],
    implementation_deps = if_onednn(["//third_party:onednn"]),
    target_compatible_with = NEEDS_CPU,
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//device:arena",
        "//third_party:absl",
    ],
)

# What the CPU kernels of every layer are written with.
shard8_library(
    name = "kernel_support",
    srcs = [
        "convert.cc",
        "workers.cc",
    ],
    hdrs = [
        "cache.h",
        "convert.h",
        "targets.h",
        "workers.h",
    ],
    join = False,
    kind = "kernels",
    target_compatible_with = NEEDS_CPU,
    textual_hdrs = [
        "simd-inl.h",
        "tile-inl.h",
    ],
    visibility = ["//:__subpackages__"],
    deps = [
        "//device",
        "//third_party:absl",
        "//third_party:highway",
    ],
)
