load("//config:rules.bzl", "shard8_library")

shard8_library(
    name = "schedule",
    srcs = [
        "csv.cc",
        "generators.cc",
        "lower.cc",
        "validate.cc",
    ],
    hdrs = [
        "csv.h",
        "generators.h",
        "schedule.h",
    ],
    implementation_deps = [":timeline"],
    deps = [
        "//device:within",
        "//io:files",
        "//io:json",
        "//third_party:absl",
    ],
)

shard8_library(
    name = "timeline",
    srcs = [
        "notation.cc",
        "timeline.cc",
    ],
    hdrs = [
        "notation.h",
        "schedule.h",
        "timeline.h",
    ],
    visibility = ["//tools/schedule:__pkg__"],
    deps = ["//third_party:absl"],
)

shard8_library(
    name = "pipeline",
    srcs = [
        "placement.cc",
        "residency.cc",
        "runner.cc",
        "tensor_counts.cc",
        "tensor_counts.h",
    ],
    hdrs = [
        "placement.h",
        "runner.h",
        "stage.h",
    ],
    deps = [
        ":schedule",
        "//comm",
        "//device",
        "//fsdp",
        "//third_party:absl",
    ],
)
