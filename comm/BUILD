load("//config:rules.bzl", "shard8_library", "sources_as_text")

shard8_library(
    name = "comm",
    srcs = [
        "arguments.cc",
        "arguments.h",
        "communicator.cc",
        "comparer.cc",
        "comparer.h",
        "future.cc",
        "history.cc",
        "history.h",
        "mesh.cc",
        "run_ranks.cc",
    ],
    hdrs = [
        "communicator.h",
        "future.h",
        "mesh.h",
        "operation.h",
        "run_ranks.h",
        "types.h",
    ],
    deps = [
        ":transport",
        "//device",
        "//device:split_mix",
        "//device:within",
        "//third_party:absl",
    ],
)

shard8_library(
    name = "transport",
    srcs = [
        "operation.cc",
        "piece_size.cc",
        "transport.cc",
    ],
    hdrs = [
        "alarm.h",
        "operation.h",
        "piece_size.h",
        "start_thread.h",
        "transport.h",
        "types.h",
    ],
    visibility = ["//comm:__subpackages__"],
    deps = [
        ":wait_clock",
        "//device",
        "//device:split_mix",
        "//device:within",
        "//third_party:absl",
    ],
)

shard8_library(
    name = "wait_clock",
    hdrs = ["wait_clock.h"],
    visibility = ["//:__subpackages__"],
    deps = ["//third_party:absl"],
)

shard8_library(
    name = "kernels",
    hdrs = ["kernels.h"],
    visibility = [
        "//comm:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        ":transport",
        "//device:back_ends",
        "//third_party:absl",
    ],
)

sources_as_text(name = "text")
