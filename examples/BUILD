load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "percentile_recipe",
    srcs = ["percentile_recipe.cc"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//fp8",
        "//tools/train:command_line",
        "//tools/train:mpi",
    ],
)
