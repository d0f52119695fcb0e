load("//config:rules.bzl", "shard8_library")

shard8_library(
    name = "program",
    srcs = ["program.cc"],
    hdrs = ["program.h"],
    visibility = ["//tools:__subpackages__"],
    deps = [
        ":installation",
        "//third_party:absl",
    ],
)

shard8_library(
    name = "installation",
    srcs = ["installation.cc"],
    hdrs = ["installation.h"],
    visibility = ["//tools:__subpackages__"],
    deps = ["//third_party:absl"],
)
