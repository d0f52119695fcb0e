load("//config:rules.bzl", "shard8_binary")

shard8_binary(
    name = "plan",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//visibility:public"],
    deps = [
        "//io:json",
        "//third_party:absl",
        "//third_party:json",
        "//tools/program",
        "//tools/train:flags",
        "//tools/train:output",
        "//tools/train:step",
    ],
)
