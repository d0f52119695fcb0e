load("//config:rules.bzl", "shard8_library", "sources_as_text")

shard8_library(
    name = "device",
    srcs = [
        "matmul.cc",
        "memory.cc",
        "stream.cc",
    ],
    hdrs = [
        "device.h",
        "dtype.h",
        "host_device.h",
        "id.h",
        "matmul.h",
        "memory.h",
        "scales.h",
        "stream.h",
        "view.h",
    ],
    deps = ["//third_party:absl"],
)

shard8_library(
    name = "trace",
    srcs = ["trace.cc"],
    hdrs = ["trace.h"],
    implementation_deps = ["//third_party:json"],
    deps = [
        ":device",
        "//third_party:absl",
    ],
)

shard8_library(
    name = "arena",
    hdrs = [
        "arena.h",
        "scratch.h",
    ],
    visibility = ["//:__subpackages__"],
    deps = [":device"],
)

shard8_library(
    name = "back_ends",
    hdrs = ["back_ends.h"],
    visibility = ["//:__subpackages__"],
    deps = [
        ":device",
        "//third_party:absl",
    ],
)

shard8_library(
    name = "split_mix",
    hdrs = ["split_mix.h"],
    visibility = ["//:__subpackages__"],
)

shard8_library(
    name = "within",
    hdrs = ["within.h"],
    visibility = ["//:__subpackages__"],
    deps = ["//third_party:absl"],
)

sources_as_text(name = "text")
