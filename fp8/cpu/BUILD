load("//config:rules.bzl", "shard8_library")

shard8_library(
    name = "cpu",
    srcs = [
        "amax-inl.h",
        "blocks.cc",
        "blocks.h",
        "caster.cc",
        "caster.h",
        "fp4.cc",
        "kernels.cc",
        "tally-inl.h",
        "transpose-inl.h",
    ],
    implementation_deps = [
        ":rounding",
        "//device/cpu:kernel_support",
        "//fp8:kernels",
    ],
    join = False,
    kind = "kernels",
    linkstatic = True,  # Only weak references reach it, so as a shared library it would be dropped.
    visibility = ["//fp8:__pkg__"],
    alwayslink = True,
)

shard8_library(
    name = "rounding",
    textual_hdrs = ["rounding-inl.h"],
    visibility = ["//fsdp/optim/cpu:__pkg__"],
    deps = [
        "//device/cpu:kernel_support",
        "//fp8:kernels",
    ],
)
